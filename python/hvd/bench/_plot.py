"""The results as a picture. Importing this loads matplotlib."""

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter

from hvd.bench._baseline import Baseline
from hvd.bench._results import Row, Timing, median, size_text


class _Curve(NamedTuple):
    label: str
    line: str
    pair: str  # shared by a new curve and the old one, which get one color


# A size has a timing for each cycle and root.
Curves = dict[_Curve, dict[int, list[Timing]]]

_OWN, _MPI, _OLD = "-", ":", "--"
_MOST_TICKS = 7  # more labels like `512 KiB` would touch
_MOST_NAMED = 14  # a longer legend would not fit in its panel


def draw(rows: Sequence[Row], title: str, baseline: Baseline | None, suffix: str) -> bytes:
    """Time and bus bandwidth against size, with a row of panels for each collective."""
    sections: dict[str, Curves] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for row in rows:
        curves = sections[f"{row.collective}, {row.form}"]
        case = " ".join(filter(None, [row.dtype, row.op]))
        label = f"hvd {row.method}, {case}"
        curves[_Curve(label, _OWN, label)][row.size].append(row.best)
        if baseline and (old := baseline.counterpart(row)):
            old_label = f"old: hvd {baseline.only_method or row.method}, {case}"
            curves[_Curve(old_label, _OLD, label)][row.size].append(old)
        if row.mpi is not None:
            curves[_Curve(f"MPI, {case}", _MPI, case)][row.size].append(row.mpi)

    figure = Figure(figsize=(11, 4 * len(sections) or 1), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    for index, (name, curves) in enumerate(sections.items()):
        times, rates = (figure.add_subplot(len(sections), 2, 2 * index + n) for n in (1, 2))
        _draw_curves(times, rates, curves)
        sizes = [size for by_size in curves.values() for size in by_size if size]
        rates.set_visible(bool(sizes))
        for panel in (times, rates):
            _label_sizes(panel, sizes)
            panel.set_title(name)
            panel.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format=suffix)
    return picture.getvalue()


def _draw_curves(times: Axes, rates: Axes, curves: Curves) -> None:
    colors: dict[str, str] = {}
    for (label, line, pair), by_size in curves.items():
        color = colors.setdefault(pair, f"C{len(colors)}")
        points = {size: median(timings) for size, timings in by_size.items() if size}
        if not points:  # a barrier, or no bytes, has no place on a logarithmic axis
            times.axhline(median(by_size[0]).time_us, linestyle=line, color=color, label=label)
            continue
        style = f".{line}"
        times.plot(list(points), [t.time_us for t in points.values()], style, c=color, label=label)
        rates.plot(list(points), [t.busbw for t in points.values()], style, c=color)
    times.set(yscale="log", ylabel="time (µs)")
    rates.set(ylabel="bus bandwidth (GB/s)", ylim=(0, None))
    note = f"{_MOST_NAMED} of {len(curves)} curves" if len(curves) > _MOST_NAMED else None
    times.legend(handles=times.lines[:_MOST_NAMED], title=note, fontsize="small")


def _label_sizes(panel: Axes, sizes: Sequence[int]) -> None:
    if not sizes:
        panel.set_xticks([])
        return
    low, high = math.floor(math.log2(min(sizes))), math.ceil(math.log2(max(sizes)))
    step = -(-(high - low + 1) // _MOST_TICKS)
    panel.set_xscale("log", base=2)
    panel.set(xlabel="size", xlim=(2 ** (low - 0.5), 2 ** (high + 0.5)))
    panel.xaxis.set_major_locator(FixedLocator([2**n for n in range(high, low - 1, -step)]))
    panel.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_text(size)))
