"""What is printed: the matrices, and the verdict in words."""

import math
import statistics
import textwrap
from collections.abc import Iterator, Sequence

from hvd.bench._links.matrix import UNITS, block_size, figure, matrix
from hvd.bench._links.survey import RECHECKS, Survey
from hvd.bench._links.verdict import Findings, Measure, Side, latency_limit, suspects

_MOST_IN_FIGURES, _MOST_IN_MAP = 16, 64  # columns; more would not fit a terminal
_MOST_LISTED = 10
_TITLES: dict[Measure, str] = {
    "bandwidth": "Bandwidth in Gbit/s, from the row's host to the column's",
    "latency": "Latency in us: half a round trip, begun by the row's host",
}


def matrices(survey: Survey) -> str:
    draw = _figures if len(survey.names) <= _MOST_IN_FIGURES else _map
    lines = []
    for measure, title in _TITLES.items():
        values = [getattr(reading, measure) for reading in survey.readings.values()]
        lines += ["", f"{title} ({figure(min(values))} to {figure(max(values))})"]
        lines += draw(survey, measure)
    return "\n".join(line.rstrip() for line in lines)


def verdict(survey: Survey) -> str:
    return "\n".join([*findings(survey), *(textwrap.fill(note, 100) for note in _notes(survey))])


def findings(survey: Survey) -> list[str]:
    if not survey.verdict.findings:
        return ["No verdict: with 2 hosts there is no median to judge by. Run on 3 or more."]
    lines = []
    for measure, found in survey.verdict.findings.items():
        lines += _shortened(list(_hosts(survey, measure, found)), "hosts")
        if found.groups:
            lines += _groups(survey, measure, found)
        else:
            lines += _shortened(list(_links(survey, measure, found)), "links")
    return lines or ["No host or link is slow."]


def _figures(survey: Survey, measure: Measure) -> Iterator[str]:
    numbers = [str(host) for host in range(len(survey.names))]
    is_short = max(map(len, survey.names)) <= 7
    columns = survey.names if is_short else numbers
    rows = survey.names if is_short else [f"{i:>2} {name}" for i, name in enumerate(survey.names)]
    cells = [["-" if math.isnan(x) else figure(x) for x in row] for row in matrix(survey, measure)]
    width = max(len(cell) for row in [columns, *cells] for cell in row) + 2
    for label, row in zip(["", *rows], [columns, *cells], strict=True):
        yield label.ljust(max(map(len, rows))) + "".join(cell.rjust(width) for cell in row)


def _map(survey: Survey, measure: Measure) -> Iterator[str]:
    """A character for each link, or for the worst between two blocks of hosts."""
    block = block_size(survey, _MOST_IN_MAP)
    median = getattr(survey.verdict.median, measure)
    cells = matrix(survey, measure, block) / median

    def mark(ratio: float) -> str:
        if math.isnan(ratio):
            return " "
        if measure == "bandwidth":
            return "." if ratio >= survey.threshold else str(int(ratio * 10))
        return (
            "."
            if ratio * median <= latency_limit(survey.verdict.median)
            else str(int(min(ratio, 9)))
        )

    key = "tenths of the median" if measure == "bandwidth" else "times the median, up to 9"
    yield f"A digit is {key}, a dot is normal, and a blank was not measured."
    if block > 1:
        yield f"A row or column is {block} hosts from the one named, and shows their worst link."
    labels = survey.names[::block]
    for label, row in zip(labels, cells, strict=True):
        yield f"{label:<{max(map(len, labels))}} |{''.join(map(mark, row))}|"


def _against_median(survey: Survey, measure: Measure, value: float) -> str:
    ratio = value / getattr(survey.verdict.median, measure)
    if measure == "bandwidth":
        return f"at {figure(value)} Gbit/s ({ratio:.0%} of the median)"
    return f"a latency of {figure(value)} us ({ratio:.1f} times the median)"


def _hosts(survey: Survey, measure: Measure, found: Findings) -> Iterator[str]:
    verbs = ("sends", "receives") if measure == "bandwidth" else ("has",)
    for host in sorted({side.host for side in found.sides}):
        faults = [
            f"{verb} {_against_median(survey, measure, found.sides[Side(host, end)])}"
            for end, verb in enumerate(verbs)
            if Side(host, end) in found.sides
        ]
        yield f"Slow host: {survey.names[host]} {' and '.join(faults)}."


def _links(survey: Survey, measure: Measure, found: Findings) -> Iterator[str]:
    """The worst first, and a pair's two directions together."""
    told = set()
    for link in sorted(
        sorted(found.links), key=found.links.__getitem__, reverse=measure == "latency"
    ):
        if link[::-1] in told:
            continue
        told.add(link)
        sender, receiver = (survey.names[host] for host in link)
        value = _against_median(survey, measure, found.links[link])
        back = survey.readings[link[::-1]].bandwidth
        if measure == "latency":
            yield f"Slow link: {sender} <-> {receiver} has {value}."
        elif back >= survey.threshold * survey.verdict.median.bandwidth:
            yield f"Slow link: {sender} -> {receiver} runs {value}, in that direction only."
        else:
            other = _against_median(survey, measure, back)
            yield f"Slow link: {sender} -> {receiver} runs {value}, and back {other}."


def _groups(survey: Survey, measure: Measure, found: Findings) -> list[str]:
    value = _against_median(survey, measure, statistics.median(found.links.values()))
    verb = "run" if measure == "bandwidth" else "have"
    heading = (
        f"Slow links: {len(found.links)} between {len(found.groups)} groups of hosts {verb} "
        f"{value}. Look at what joins the groups."
    )
    members = [
        f"  Group {number}: {_some([survey.names[host] for host in group])}"
        for number, group in enumerate(found.groups, 1)
    ]
    return [heading, *_shortened(members, "groups")]


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _shortened(lines: list[str], what: str) -> list[str]:
    if len(lines) <= _MOST_LISTED + 1:
        return lines
    return [*lines[:_MOST_LISTED], f"And {len(lines) - _MOST_LISTED} more {what}; --json has all."]


def _notes(survey: Survey) -> Iterator[str]:
    if not survey.verdict.findings:
        return
    medians = [f"{figure(getattr(survey.verdict.median, m))} {unit}" for m, unit in UNITS.items()]
    note = f"The median of the healthy links is {' and '.join(medians)}."
    if suspects(survey.verdict, survey.readings):
        note += f" Each finding held in {RECHECKS} more passes."
    yield note
    if survey.cleared:
        yield (
            f"{len(survey.cleared)} of the {len(survey.readings)} links seemed slow at first, and "
            "not when measured again. That is noise, or links that share a trunk or a CPU."
        )
    if survey.is_sampled:
        yield (
            "This was a sample: it finds any slow host, but can miss a slow link. Another --seed "
            "takes other links, and --rounds takes more."
        )
