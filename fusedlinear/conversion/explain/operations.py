"""Counts operations: each launch of ours, and each torch op that is no view and no allocation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from fusedlinear.conversion.private import profiler_events
from fusedlinear.runtime.settings import LAUNCH, SETUP

_VIEWS = """
    alias as_strided chunk detach detach_ diagonal expand expand_as mT movedim narrow numpy_T permute select
    slice split split_with_sizes squeeze squeeze_ t transpose unbind unflatten unsqueeze unsqueeze_ view
    view_as _reshape_alias _unsafe_view
"""
_NO_WORK = "empty empty_like empty_strided item lift_fresh new_empty result_type _local_scalar_dense"
# Whatever work these do is done by the ops that they call, which count.
_WRAPPERS = "contiguous dropout einsum flatten linear matmul reshape resolve_conj resolve_neg to"
_FREE = frozenset(f"aten::{name}" for name in f"{_VIEWS} {_NO_WORK} {_WRAPPERS}".split())


def count(call: Callable[[], object]) -> Counter[str]:
    """The operations that `call` runs, by name. A dispatch mode would keep a model from being fused."""
    found: Counter[str] = Counter()
    for events in profiler_events(call):
        running = None  # the operation that was counted last, until it ends; what it calls is a part of it
        for handle, name in events:
            if name is None and handle == running:
                running = None
            elif running is None and name == SETUP:
                running = handle
            elif running is None and name and name.startswith(("aten::", LAUNCH)) and name not in _FREE:
                found[name.removeprefix("aten::")] += 1
                running = handle
    return found
