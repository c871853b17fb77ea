"""`benchmark`: time a user's model as written, fused and compiled."""
