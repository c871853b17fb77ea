"""Find layers, chains and gated layers in a model or a graph, and run each as one fused call.

`install` puts fused methods on a model. They learn what to run from `capture`, which hands Dynamo's graphs
to `match`. `backend` applies the same matcher inside torch.compile, and `explain` reports the outcome.
"""

from fusedlinear.conversion.backend import compile_graph
from fusedlinear.conversion.explain.run import explain
from fusedlinear.conversion.install import fuse, unfuse

__all__ = ["compile_graph", "explain", "fuse", "unfuse"]
