"""Figures as a table shows them."""

from __future__ import annotations

ABSENT = "-"


def number(value: float | None) -> str:
    """Three digits, with no exponent for ordinary sizes."""
    return ABSENT if value is None else f"{value:.0f}" if value >= 999.5 else f"{value:.3g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    unit, scale = next(
        (pair for pair in (("s", 1), ("ms", 1e-3)) if seconds >= 0.9995 * pair[1]), ("us", 1e-6)
    )
    return f"{number(seconds / scale)} {unit}"


def size(count: int | None) -> str:
    from rich.filesize import decimal

    return ABSENT if count is None else f"{count} B" if count < 1000 else decimal(count)
