"""The kinds of stage. Each file holds one kind's shape rule, torch form, cost and device formula.

Its derivative is the one that autograd takes of its torch form.
"""

from fusedlinear.network.stages.base import PARAM, READ, Op
from fusedlinear.network.stages.elementwise import Elementwise
from fusedlinear.network.stages.linear import Linear
from fusedlinear.network.stages.reduce import Reduce
from fusedlinear.network.stages.wiring import Join, Outer, Slice

KINDS: dict[str, type[Op]] = {
    kind.__name__: kind for kind in (Linear, Elementwise, Reduce, Join, Slice, Outer)
}

__all__ = ["KINDS", "PARAM", "READ", "Elementwise", "Join", "Linear", "Op", "Outer", "Reduce", "Slice"]
