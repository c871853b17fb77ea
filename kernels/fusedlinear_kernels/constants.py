"""Nested tuples as compile-time constants. Triton 3.6 cannot pass them between device functions."""

from typing import Any

import triton.language as tl

from fusedlinear_kernels.portable import INTERPRETED


class _Constants:
    """A tuple, named or not, whose every item is a `tl.constexpr`."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self._items = [tl.constexpr(constant(value)) for value in values]
        self.__dict__.update(zip(getattr(values, "_fields", ()), self._items, strict=False))
        # Triton's caches know a constant by its text, which must change when a device function does.
        self._text = (
            f"({','.join(str(getattr(item.value, 'cache_key', item.value)) for item in self._items)})"
        )

    def __getitem__(self, index: int) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constants) and other._text == self._text

    def __hash__(self) -> int:
        return hash(self._text)


def constant(value: Any) -> Any:
    """What to pass for a `tl.constexpr` parameter."""
    return _Constants(value) if isinstance(value, tuple) and not INTERPRETED else value
