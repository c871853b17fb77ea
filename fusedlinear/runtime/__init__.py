"""The ways to run a call: torch ops, torch ops arranged for the CPU, and Triton kernels."""
