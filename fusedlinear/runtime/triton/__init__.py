"""Allocates for and launches the kernels. Only this package imports Triton."""
