"""The backend of `torch.compile(model, backend="fusedlinear")`: our matcher, then Inductor."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fusedlinear.conversion.match.rewrite import fuse_graph
from fusedlinear.conversion.private import compile_with_inductor


def compile_graph(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """`settings` are torch.compile's `mode` and `options`, which go on to Inductor."""
    fuse_graph(module)
    return compile_with_inductor(module, inputs, **settings)


# An installed package is known to Dynamo by its entry point. This serves a checkout that is only on the path.
if "torch._dynamo" in sys.modules and "fusedlinear" not in torch.compiler.list_backends():
    torch._dynamo.register_backend(compile_graph, "fusedlinear")
