"""Timing and checking, shared by `tune`, `benchmark` and the fusedlinear-bench command."""
