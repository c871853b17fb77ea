"""The kinds of stage. Each file holds one kind's shape rule, torch form, cost, device formula and spellings.

Its derivative is the one that autograd takes of its torch form.
"""

from fusedlinear.network.stages import elementwise, linear, reduce, wiring
from fusedlinear.network.stages.base import PARAM, READ, Op
from fusedlinear.network.stages.elementwise import Elementwise
from fusedlinear.network.stages.linear import Linear
from fusedlinear.network.stages.reduce import Reduce
from fusedlinear.network.stages.wiring import Join, Outer, Slice

KINDS: dict[str, type[Op]] = {
    kind.__name__: kind for kind in (Linear, Elementwise, Reduce, Join, Slice, Outer)
}
# By the name of a function or a method. "F.name" and "Tensor.name" are for a signature that only they have.
SPELLINGS = linear.SPELLINGS | elementwise.SPELLINGS | reduce.SPELLINGS | wiring.SPELLINGS

__all__ = [
    "KINDS",
    "PARAM",
    "READ",
    "SPELLINGS",
    "Elementwise",
    "Join",
    "Linear",
    "Op",
    "Outer",
    "Reduce",
    "Slice",
]
