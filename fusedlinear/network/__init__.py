"""What a call computes: a small graph of stages over rows, and its twin in torch ops. No kernels here."""
