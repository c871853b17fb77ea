"""The matcher: finds networks in a graph from Dynamo, and puts one call in the place of each."""
