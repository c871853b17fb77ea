"""Find layers, chains and gated layers in a model or a graph, and run each as one fused call.

`tracer` turns a forward into an fx graph and `guards` records what it assumed. `groups` is the matcher,
`programs` and `codegen` write the fused forward, and `install` puts it in place. `dynamo` applies the same
matcher to torch.compile's graphs.
"""

from fusedlinear.conversion.install import fuse, unfuse
from fusedlinear.conversion.private import announce_backend
from fusedlinear.conversion.report import explain

__all__ = ["explain", "fuse", "unfuse"]

announce_backend("fusedlinear", "fusedlinear.conversion.dynamo:compile_graph")
