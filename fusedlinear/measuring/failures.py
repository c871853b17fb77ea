"""Go on when one contender fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_failure(mark: Callable[[Exception], None]) -> Iterator[None]:
    """Hand the block's exception to `mark`. Ctrl-C still stops the program."""
    try:
        yield
    except Exception as error:
        cause = error.__context__
        while cause and not isinstance(cause, KeyboardInterrupt):
            cause = cause.__context__
        if cause:  # an interrupted capture or compile fails in its clean-up, through no fault of its own
            raise cause from None
        mark(error)
