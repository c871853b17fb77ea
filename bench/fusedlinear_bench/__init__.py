"""The benchmark harness behind `fusedlinear-bench`."""
