"""Counts operations: each launch of ours, and each torch op that is no view and no allocation."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.autograd.profiler_legacy import profile

from fusedlinear.runtime.settings import LAUNCH

_VIEWS = """
    alias as_strided chunk detach detach_ diagonal expand expand_as mT movedim narrow numpy_T permute select
    slice split split_with_sizes squeeze squeeze_ t transpose unbind unflatten unsqueeze unsqueeze_ view
    view_as _reshape_alias _unsafe_view
"""
_NO_WORK = "empty empty_like empty_strided item lift_fresh new_empty result_type _local_scalar_dense"
# Whatever work these do is done by the ops that they call, which count.
_WRAPPERS = "contiguous dropout einsum flatten linear matmul reshape resolve_conj resolve_neg to"
_FREE = frozenset(f"aten::{name}" for name in f"{_VIEWS} {_NO_WORK} {_WRAPPERS}".split())


def _works(event: Any) -> bool:
    return event.name == LAUNCH or (event.name.startswith("aten::") and event.name not in _FREE)


def _is_inside_another(event: Any) -> bool:
    parent = event.cpu_parent
    return parent is not None and (_works(parent) or _is_inside_another(parent))


def count(call: Callable[[], object]) -> Counter[str]:
    """The operations that `call` runs, by name. A dispatch mode would keep a model from being fused."""
    # Its successor writes to stderr at each start and stop, and takes over the GPU's one tracing interface.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        recorded = profile()
    with recorded:
        call()
    events = (each for each in recorded.function_events if _works(each) and not _is_inside_another(each))
    return Counter(each.name.removeprefix("aten::") for each in events)
