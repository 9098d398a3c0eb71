"""The results as a picture."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from hvd.bench._links import text
from hvd.bench._links.matrix import block_size, figure, matrix
from hvd.bench._links.survey import Survey
from hvd.bench._links.verdict import Measure, latency_limit

_MOST_CELLS, _MOST_IN_FIGURES, _MOST_LABELS = 64, 10, 32  # along an axis; more are illegible
_MOST_FINDINGS, _LONGEST_NAME = 4, 24
_TITLES: dict[Measure, str] = {
    "bandwidth": "Bandwidth (Gbit/s)",
    "latency": "Latency (µs): half a round trip",
}
_ALARM = "#b2182b"
_WORST_TO_BEST = ["#67001f", _ALARM, "#e8845f", "#fbe3d0", "#d5e6f1", "#92c0dc"]


def draw(title: str, survey: Survey, suffix: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    # A `$` in a host's name starts no formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        is_small = len(survey.names) <= _MOST_IN_FIGURES
        picture = Figure(figsize=(11, 5.2) if is_small else (15, 7.5), layout="constrained")
        lines = [line for line in text.findings(survey) if line.startswith(("Slow", "No"))]
        if len(lines) > _MOST_FINDINGS:
            lines[_MOST_FINDINGS - 1 :] = ["The printed verdict has more."]
        picture.suptitle("\n".join(textwrap.fill(line, 125) for line in lines), fontsize=11)
        block = block_size(survey, _MOST_CELLS)
        if block > 1:
            title += f". A cell is the worst link between two blocks of {block} hosts"
        if survey.is_sampled:
            title += ". A sample: white was not measured"
        picture.supxlabel(title, fontsize=9, color="0.35")
        for panel, measure in zip(picture.subplots(1, 2), _TITLES, strict=True):
            _draw_cells(panel, survey, measure, block)
            _label(panel, survey, block)
        content = io.BytesIO()
        picture.savefig(content, format=suffix)
    return content.getvalue()


def _draw_cells(panel: Any, survey: Survey, measure: Measure, block: int) -> None:
    """The scale is set by the median, so that only what counts as slow looks red."""
    from matplotlib.colors import LinearSegmentedColormap

    cells = matrix(survey, measure, block)
    median = survey.verdict.median
    colours = LinearSegmentedColormap.from_list("links", _WORST_TO_BEST)
    if measure == "bandwidth":
        top = median.bandwidth * 1.1
    else:
        colours, top = colours.reversed(), latency_limit(median) * 2.5
    image = panel.pcolormesh(
        cells,
        cmap=colours,
        vmin=0,
        vmax=top,
        edgecolors="white",
        linewidth=1.5 if len(cells) <= _MOST_IN_FIGURES else 0,
    )
    beyond = "max" if np.nanmax(cells) > top else "neither"
    panel.figure.colorbar(image, ax=panel, shrink=0.75, extend=beyond).outline.set_visible(False)
    panel.set(title=_TITLES[measure], xlabel="to", ylabel="from", aspect="equal", frame_on=False)
    panel.invert_yaxis()
    if len(cells) <= _MOST_IN_FIGURES:
        for (row, column), value in np.ndenumerate(cells):
            if not math.isnan(value):
                is_dark = sum(colours(value / top)[:3]) < 1.6
                style = {"color": "white" if is_dark else "black", "size": 10 - len(cells) // 4}
                panel.text(
                    column + 0.5, row + 0.5, figure(value), ha="center", va="center", **style
                )


def _label(panel: Any, survey: Survey, block: int) -> None:
    """Slow hosts in red, and as many of the others as fit."""
    cells = math.ceil(len(survey.names) / block)
    gap = math.ceil(cells / _MOST_LABELS)
    slow = survey.verdict.slow_hosts
    labelled: dict[int, int] = {}  # a host for each cell
    for host in [*slow, *range(0, len(survey.names), block * gap)]:
        if all(abs(host // block - cell) >= gap for cell in labelled):
            labelled[host // block] = host
    short = _short_names(survey.names)
    names = [short[host] for host in labelled.values()]
    places = [cell + 0.5 for cell in labelled]
    is_flat = len(names) * max(map(len, names)) <= 40
    panel.set_xticks(places, names, rotation=0 if is_flat else 90)
    panel.set_yticks(places, names)
    panel.tick_params(length=0, labelsize=10 if cells <= _MOST_IN_FIGURES else 8)
    for labels in (panel.get_xticklabels(), panel.get_yticklabels()):
        for label, host in zip(labels, labelled.values(), strict=True):
            if host in slow:
                label.set(color=_ALARM, weight="bold")


def _short_names(names: Sequence[str]) -> list[str]:
    """Without a domain that all share, and then without the middle of a long one."""
    if len({name.partition(".")[2] for name in names}) == 1:
        names = [name.partition(".")[0] for name in names]
    half = _LONGEST_NAME // 2
    return [x if len(x) <= _LONGEST_NAME else f"{x[:half]}…{x[1 - half :]}" for x in names]
