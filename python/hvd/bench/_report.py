"""The results as a table, as JSON and as a plot."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from hvd.bench._measure import Row, Timing

_CASE = "{:>12} {:>11} {:>8} {:>5} {:>4}"
_TIMING = " {:>10} {:>7} {:>7} {:>6}"
_MPI = " {:>10} {:>7} {:>7}"
_COMPARED = "# {:<13} {:<9} {:>12} {:>8} {:>5}"


def heading(collective: str, algorithm: str, gpu: str | None, with_mpi: bool) -> str:
    title = f" {collective}, algorithm {_method(algorithm, gpu)}"
    lines = [
        f"{title:<44}{'out-of-place':^34}{'in-place':^34}" + f"{'MPI':^27}" * with_mpi,
        _CASE.format("size", "count", "type", "redop", "root")
        + _TIMING.format("time", "algbw", "busbw", "#wrong") * 2
        + _MPI.format("time", "busbw", "/ hvd") * with_mpi,
        _CASE.format("(B)", "(elements)", "", "", "")
        + _TIMING.format("(us)", "(GB/s)", "(GB/s)", "") * 2
        + _MPI.format("(us)", "(GB/s)", "") * with_mpi,
    ]
    return "#\n" + "\n".join(f"#{text.rstrip()}" for text in lines)


def line(row: Row) -> str:
    root = -1 if row.root is None else row.root
    text = " " + _CASE.format(row.size, row.count, row.dtype, row.op or "none", root)
    text += _cells(row.out_of_place) + _cells(row.in_place)
    if row.mpi is not None:
        ratio = row.mpi.time_us / row.best.time_us
        text += _MPI.format(f"{row.mpi.time_us:.1f}", f"{row.mpi.busbw:.3f}", f"{ratio:.2f}x")
    return text


def comparison(rows: Sequence[Row]) -> str:
    """Each case's time under each GPU setting, and as a multiple of that under the first."""
    first, *others = dict.fromkeys(row.gpu for row in rows)
    cases: dict[str, dict[str | None, float]] = defaultdict(dict)
    for row in rows:
        case = row.collective, row.algorithm, row.size, row.dtype, row.op or "none"
        cases[_COMPARED.format(*case)][row.gpu] = row.best.time_us
    lines = [
        "#",
        _COMPARED.format("collective", "algorithm", "size (B)", "type", "redop")
        + f" {f'{first} (us)':>12}"
        + "".join(f" {f'{gpu} (us)':>12} {f'/ {first}':>8}" for gpu in others),
    ]
    for text, times in cases.items():
        text += f" {times[first]:>12.1f}"
        for gpu in filter(times.__contains__, others):  # the last may have failed part of the way
            text += f" {times[gpu]:>12.1f} {times[gpu] / times[first]:>7.2f}x"
        lines.append(text)
    return "\n".join(lines)


def _method(algorithm: str, gpu: str | None) -> str:
    return f"{algorithm}, gpu {gpu}" if gpu else algorithm


def _cells(timing: Timing | None) -> str:
    if timing is None:
        return _TIMING.format(*["N/A"] * 4)
    wrong = "N/A" if timing.wrong is None else timing.wrong
    return _TIMING.format(
        f"{timing.time_us:.1f}", f"{timing.algbw:.3f}", f"{timing.busbw:.3f}", wrong
    )


def write_json(path: str, setup: dict[str, Any], rows: Sequence[Row]) -> None:
    with open(path, "w", encoding="utf-8") as file:
        json.dump({**setup, "results": [asdict(row) for row in rows]}, file, indent=2)
        file.write("\n")


def plot(path: str, title: str, rows: Sequence[Row]) -> None:
    """Time and bus bandwidth against size, with a row of panels for each collective."""
    from matplotlib.figure import Figure

    curves: dict[str, dict[str, dict[int, Timing]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        case = " ".join(filter(None, [row.dtype, row.op]))
        label = f"hvd {_method(row.algorithm, row.gpu)}, {case}"
        curves[row.collective][label][row.size] = row.best
        if row.mpi is not None:
            curves[row.collective][f"MPI, {case}"][row.size] = row.mpi

    figure = Figure(figsize=(11, 4 * len(curves)), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(len(curves), 2, squeeze=False)
    for (times, rates), (collective, by_label) in zip(panels, curves.items(), strict=True):
        for label, timings in by_label.items():
            times.plot(list(timings), [t.time_us for t in timings.values()], ".-", label=label)
            rates.plot(list(timings), [t.busbw for t in timings.values()], ".-")
        times.set(yscale="log", ylabel="time (µs)")
        rates.set(ylabel="bus bandwidth (GB/s)")
        times.legend()
        for panel in (times, rates):
            panel.set_xscale("log", base=2)
            panel.set(title=collective, xlabel="size (bytes)")
            panel.grid(alpha=0.3)
    figure.savefig(path)
