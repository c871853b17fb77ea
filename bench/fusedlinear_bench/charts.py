"""The two charts: speed-up against rows, and a heat map over width and rows."""

from __future__ import annotations

import io
import math
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from fusedlinear_bench.files import replace_file
from fusedlinear_bench.report import mark, row_count
from fusedlinear_bench.results import OK, Results, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHART_NAMES = ("speedup.png", "heatmap.png")
MOST_WORKLOADS, LINES_A_PANEL, MOST_COLUMNS = 48, 8, 14
MARKERS = "osD^vPX*"
TITLES = {"eager": "Speed-up over eager", "best": "Speed-up over the best peer"}

Series = dict[str, list[Row]]


def select(results: Results) -> tuple[Series, str]:
    """Rows by workload, narrowest first, and a caption. Of too many workloads, the worst are kept."""
    series: Series = {}
    for row in sorted(results.rows, key=lambda row: (max(row.case.widths, default=math.inf), row.case.rows)):
        series.setdefault(row.case.workload, []).append(row)
    worst = sorted(series, key=lambda name: min(row.speedup("best") or 0 for row in series[name]))
    caption = f"{results.machine}. Wall time"
    caption += (
        ", or device time where starred." if any(row.clock == "device" for row in results.rows) else "."
    )
    if len(series) > MOST_WORKLOADS:
        caption += f" The {MOST_WORKLOADS} worst of {len(series)} workloads."
    return {name: rows for name, rows in series.items() if name in worst[:MOST_WORKLOADS]}, caption


def _lines(figure: Figure, series: Series, rivals: list[str]) -> None:
    from matplotlib.ticker import FixedLocator, LogLocator, NullFormatter

    names = [name for name, rows in series.items() if any(row.status == OK for row in rows)]
    panels = [names[at : at + LINES_A_PANEL] for at in range(0, len(names), LINES_A_PANEL)]
    figure.set_size_inches(3.5 + 5.5 * len(rivals), 1 + 3.2 * len(panels))
    grid = figure.subplots(len(panels), len(rivals), squeeze=False)
    ratios = [
        1,
        *(ratio for name in names for row in series[name] for ratio in map(row.speedup, rivals) if ratio),
    ]
    low, high = min(ratios) / 1.25, max(ratios) * 1.25
    powers = [math.log2(row.case.rows) for name in names for row in series[name]]
    first, last = math.floor(min(powers)), math.ceil(max(powers))
    ticks = [2.0**power for power in range(first, last + 1, 1 + (last - first) // 10)]
    for panel, axes_row in zip(panels, grid, strict=True):
        for rival, axes in zip(rivals, axes_row, strict=True):
            for name, marker in zip(panel, MARKERS, strict=False):
                points = [(row.case.rows, row.speedup(rival) or math.nan) for row in series[name]]
                axes.plot(*zip(*points, strict=True), marker=marker, label=name)
                for row, point in zip(series[name], points, strict=True):
                    if row.clock == "device":
                        axes.annotate("*", point, (4, 0), textcoords="offset points")
            axes.axhline(1, color="black", linewidth=0.8)
            axes.axhspan(low, 1, color="tab:red", alpha=0.07)
            axes.text(0.01, 0.02, "slower", color="tab:red", transform=axes.transAxes)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_locator(FixedLocator(ticks))
            axes.set(yscale="log", ylim=(low, high), xlim=(2 ** (first - 0.5), 2 ** (last + 0.5)))
            axes.set(xlabel="rows", title=TITLES[rival])
            axes.xaxis.set_major_formatter(lambda rows, _: row_count(int(rows)))
            axes.yaxis.set_major_locator(
                LogLocator(subs=(1, 1.2, 1.5, 2, 3, 5, 7, 8.5) if high / low < 12 else (1, 2, 5))
            )
            axes.yaxis.set_major_formatter("{x:g}x")
            axes.yaxis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.3)
        axes_row[-1].legend(loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize="small")


def _heat_map(figure: Figure, series: Series, rivals: list[str]) -> None:
    counts = {row.case.rows for rows in series.values() for row in rows}
    binned = len(counts) > MOST_COLUMNS and any(count.bit_count() > 1 for count in counts)
    column_of = {count: 4 ** ((count.bit_length() - 1) // 2) if binned else count for count in counts}
    columns = sorted(set(column_of.values()))
    width = 2 + 0.085 * max(map(len, series)) + len(rivals) * max(2.8, 0.62 * len(columns))
    figure.set_size_inches(width, 2 + 0.33 * len(series))
    for rival, axes in zip(
        rivals, figure.subplots(1, len(rivals), squeeze=False, sharey=True)[0], strict=True
    ):
        shades = [[math.nan] * len(columns) for _ in series]
        for y, rows in enumerate(series.values()):
            worst_last = sorted(rows, key=lambda row: -(row.speedup(rival) or 0))
            for x, row in {columns.index(column_of[row.case.rows]): row for row in worst_last}.items():
                ratio = row.speedup(rival)
                shades[y][x] = math.log2(ratio) if ratio else math.nan
                text = f"{ratio:.2f}" + "*" * (row.clock == "device") if ratio else mark(row)
                colour = "white" if abs(shades[y][x]) > 1.2 else "black"
                axes.text(x, y, text, ha="center", va="center", fontsize="small", color=colour)
        image = axes.imshow(shades, cmap="RdBu", vmin=-2, vmax=2, aspect="auto")
        axes.set_xticks(
            range(len(columns)), [row_count(count) + "+" * binned for count in columns], size="small"
        )
        axes.set_yticks(range(len(series)), list(series), size="small")
        axes.set(title=TITLES[rival], xlabel="rows" + " (the worst in each range)" * binned)
    bar = figure.colorbar(image, ax=figure.axes, extend="both", ticks=range(-2, 3))
    bar.set_ticklabels(["0.25x", "0.5x", "1x", "2x", "4x"])


def write_charts(results: Results, folder: Path) -> None:
    """Draws nothing if no row was timed."""
    from matplotlib.figure import Figure  # slow to import

    series, caption = select(results)
    if not any(row.status == OK for rows in series.values() for row in rows):
        return
    alone = all(row.speedup("best") == row.speedup("eager") for row in results.rows)
    for name, draw in zip(CHART_NAMES, (_lines, _heat_map), strict=True):
        figure, image = Figure(layout="constrained"), io.BytesIO()
        draw(figure, series, ["eager"] if alone else ["eager", "best"])
        figure.supxlabel(fill(caption, int(13 * figure.get_figwidth())), fontsize="small")
        figure.savefig(image, format="png", dpi=110)
        replace_file(folder / name, image.getvalue())
