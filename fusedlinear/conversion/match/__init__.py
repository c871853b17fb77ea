"""The matcher: finds layers, chains and gated layers in a graph from Dynamo, and replaces them."""
