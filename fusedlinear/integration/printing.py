"""How the reports of `explain` and `benchmark` reach the screen."""

from __future__ import annotations

import dis
import io
import shutil
from collections.abc import Collection, Iterable, Sequence
from types import FrameType

from fusedlinear.integration.preserve import preserved


def drops_result(frame: FrameType) -> bool:
    """Whether `frame` throws away the result of the call that it is making."""
    following = next(step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return following.opname == "POP_TOP"


@preserved(None)  # rich draws from Python's random module
def table(headings: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()) -> str:
    """Plain text as wide as the terminal. The columns whose headings are in `right` are set to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        grid.add_column(heading, overflow="fold", justify="right" if heading in right else "left")
    for row in rows:
        grid.add_row(*map(Text, row))
    text = io.StringIO()
    width = shutil.get_terminal_size((120, 0)).columns
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))
