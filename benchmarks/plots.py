"""The plot in the README."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
from peers import Table, size_text

ON_TORCH = ("Horovod", "Gloo")  # each peer is set against hvd on the same kind of tensor


def draw_allreduce(sizes: Sequence[int], times: Table, path: Path) -> None:
    """Each peer's time over hvd's, which shows at every size what a plot of times would hide."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hvd"})
    figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    for name, row in times.items():
        if not name.startswith("hvd"):
            ours = times["hvd on torch" if name in ON_TORCH else "hvd"]
            axes.loglog(sizes, [row[size] / ours[size] for size in ours], ".-", label=name)
    axes.axhline(1, color="black", linewidth=2, label="hvd")
    ticks = [size for size in sizes if size.bit_count() == 1]
    axes.set_xticks(ticks, map(size_text, ticks))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.set(title="Allreduce from Python, 2 ranks on one host", ylabel="Time, relative to hvd")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})
