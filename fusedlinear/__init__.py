"""Linear layers and whole MLPs as fused Triton kernels, behind PyTorch autograd."""

from fusedlinear import accuracy
from fusedlinear.activations import Sine
from fusedlinear.benchmarking.run import benchmark
from fusedlinear.conversion import explain, fuse, unfuse
from fusedlinear.functional import gated_linear, linear, mlp
from fusedlinear.modules import FusedLinear, FusedMLP
from fusedlinear.runtime.settings import backend
from fusedlinear.tuning.search import tune

__version__ = "0.1.0"
__all__ = [
    "FusedLinear",
    "FusedMLP",
    "Sine",
    "accuracy",
    "backend",
    "benchmark",
    "explain",
    "fuse",
    "gated_linear",
    "linear",
    "mlp",
    "tune",
    "unfuse",
]
