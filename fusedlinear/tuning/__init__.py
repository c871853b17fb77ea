"""`tune`: time candidate plans, and keep the winners."""
