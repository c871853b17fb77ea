"""Errors as the user reads them."""

from __future__ import annotations

import difflib
import platform
import re
from collections.abc import Collection

ABSOLUTE_PATH = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][\w.@+~-]+)+[/\\](?=[\w.])")
NOTE_LENGTH = 300


class UsageError(Exception):
    """Bad input. The command prints the message with no traceback."""


def choose(word: str, known: Collection[str], what: str) -> str:
    """`word` if it is known; otherwise an error that names it and the nearest known word."""
    if word in known:
        return word
    near = difflib.get_close_matches(word, known, 1)
    hint = f" (did you mean {near[0]}?)" if near else ""
    raise UsageError(f"unknown {what} {word!r}{hint}; expected one of {', '.join(known)}")


def describe(error: BaseException) -> str:
    """One line that is fit to publish: no folder or host name."""
    text = ABSOLUTE_PATH.sub("", " ".join(str(error).split()))
    if host := platform.node():
        text = re.sub(rf"\b{re.escape(host)}\b", "HOST", text)
    return f"{type(error).__name__}: {text}"[:NOTE_LENGTH]
