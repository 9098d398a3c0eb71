"""The results as text. nccl-tests' columns come first, where scripts look for them."""

import argparse
from collections import defaultdict
from collections.abc import Sequence

from hvd.bench import _calls, _results
from hvd.bench._results import Row, Timing

_CASE = "{:>12} {:>11} {:>8} {:>6} {:>4}"
_TIMING = " {:>10} {:>7} {:>7} {:>6}"
_MPI = " {:>10} {:>7} {:>7}"
_OLD = " {:>10} {:>7}"
_SPREAD = " {:>10} {:>10} {:>7} {:<12}"
_TIMESTAMP = " {:>19}"
_COMPARED = "# {:<13} {:<9} {:>12} {:>8} {:>6}"


def heading(collective: str, method: str, options: argparse.Namespace) -> str:
    time = "cputime" if options.report_cputime else "time"
    timing = (time, "algbw", "busbw", "#wrong"), ("(us)", "(GB/s)", "(GB/s)", "")
    best = "in-place" if _calls.has_in_place(collective) else "out-of-place"
    groups = [
        (True, "out-of-place", _TIMING, *timing),
        (True, "in-place", _TIMING, *timing),
        (options.mpi, "MPI", _MPI, ("time", "busbw", "/ hvd"), ("(us)", "(GB/s)", "")),
        (options.compare, best, _OLD, ("old time", "new/old"), ("(us)", "")),
        (
            options.percentiles,
            best,
            _SPREAD,
            ("median", "p99", "slowest", "on"),
            ("(us)", "(us)", "(rank)", "(host)"),
        ),
        (options.report_timestamps, "", _TIMESTAMP, ("timestamp",), ("",)),
    ]
    names = _CASE.format("size", "count", "type", "redop", "root")
    units = _CASE.format("(B)", "(elements)", "", "", "")
    titles = f" {collective}, algorithm {method}".ljust(len(names))
    for is_shown, title, cells, own_names, own_units in groups:
        if is_shown:
            titles += title.center(len(cells.format(*own_names)))
            names += cells.format(*own_names)
            units += cells.format(*own_units)
    return "#\n" + "\n".join(f"#{text.rstrip()}" for text in (titles, names, units))


def line(row: Row, options: argparse.Namespace) -> str:
    root = -1 if row.root is None else row.root
    text = " " + _CASE.format(row.size, row.count, row.dtype, row.op or "none", root)
    text += _cells(row.out_of_place) + _cells(row.in_place)
    if row.mpi is not None:
        ratio = row.mpi.time_us / row.best.time_us
        text += _MPI.format(f"{row.mpi.time_us:.1f}", f"{row.mpi.busbw:.3f}", f"{ratio:.2f}x")
    elif options.mpi:
        text += _MPI.format(*["N/A"] * 3)
    if row.time_over_old is not None:
        text += _OLD.format(f"{row.old_time_us:.1f}", f"{row.time_over_old:.2f}x")
    elif options.compare:
        text += _OLD.format("N/A", "N/A")
    if spread := row.best.spread:
        times = f"{spread.median_us:.1f}", f"{spread.p99_us:.1f}"
        text += _SPREAD.format(*times, spread.slowest_rank, spread.slowest_host)
    if row.timestamp:
        text += _TIMESTAMP.format(row.timestamp)
    return text.rstrip()


def ending(rows: Sequence[Row], stopped_by: str | None, options: argparse.Namespace) -> str:
    lines = _gpu_settings(rows) if len({row.gpu for row in rows}) > 1 else []
    lines += ["#", *_against_old(rows)]
    if stopped_by:
        lines.append(f"# INCOMPLETE: stopped by {stopped_by}")
    if options.check and rows:
        wrong = _results.count_wrong(rows)
        lines.append(f"# Wrong elements: {wrong} {'FAILED' if wrong else 'OK'}")
    lines.append(f"# Avg bus bandwidth    : {_results.average_busbw(rows):g}")
    return "\n".join(lines)


def _against_old(rows: Sequence[Row]) -> list[str]:
    matched = [row for row in rows if row.time_over_old]
    if not matched:
        return []
    matched.sort(key=lambda row: row.time_over_old or 0)
    mean = _results.mean_over_old(matched)
    lines = [
        f"# Time, new/old: {mean:.2f}x, the geometric mean of {len(matched)} of {len(rows)} rows"
    ]
    for word, row in [("best", matched[0]), ("worst", matched[-1])]:
        case = " ".join(filter(None, [_results.size_text(row.size), row.dtype, row.op]))
        lines.append(
            f"#   {word} {row.time_over_old:.2f}x: {row.collective} ({row.method}), {case}"
        )
    return lines


def _gpu_settings(rows: Sequence[Row]) -> list[str]:
    """Each case's time under each GPU setting, and as a multiple of that under the first."""
    first, *others = dict.fromkeys(row.gpu for row in rows)
    cases: dict[str, dict[str | None, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        case = row.collective, row.algorithm, row.size, row.dtype, row.op or "none"
        cases[_COMPARED.format(*case)][row.gpu].append(row.best)
    lines = [
        "#",
        _COMPARED.format("collective", "algorithm", "size (B)", "type", "redop")
        + f" {f'{first} (us)':>12}"
        + "".join(f" {f'{gpu} (us)':>12} {f'/ {first}':>8}" for gpu in others),
    ]
    for text, timings in cases.items():
        times = {gpu: _results.median(own).time_us for gpu, own in timings.items()}
        text += f" {times[first]:>12.1f}"
        for gpu in filter(times.__contains__, others):  # the last may have failed part of the way
            text += f" {times[gpu]:>12.1f} {times[gpu] / times[first]:>7.2f}x"
        lines.append(text)
    return lines


def _cells(timing: Timing | None) -> str:
    if timing is None:
        return _TIMING.format(*["N/A"] * 4)
    time = timing.time_us if timing.cpu_time_us is None else timing.cpu_time_us
    wrong = "N/A" if timing.wrong is None else timing.wrong
    return _TIMING.format(f"{time:.1f}", f"{timing.algbw:.3f}", f"{timing.busbw:.3f}", wrong)
