"""Triton device code. Nothing here allocates, plans or launches."""
