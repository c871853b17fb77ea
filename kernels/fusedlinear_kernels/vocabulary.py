"""The names that generated source may use."""

import triton.language as tl  # noqa: F401

from fusedlinear_kernels.activations import *  # noqa: F403
from fusedlinear_kernels.pointwise import *  # noqa: F403
from fusedlinear_kernels.portable import *  # noqa: F403
from fusedlinear_kernels.reductions import *  # noqa: F403
from fusedlinear_kernels.tiles import *  # noqa: F403
