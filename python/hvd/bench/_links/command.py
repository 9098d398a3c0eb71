"""The entry point: all ranks measure and judge alike, and rank 0 reports."""

import argparse
from collections.abc import Sequence
from typing import Any

from hvd import _collectives, _runtime
from hvd._core import __version__
from hvd.bench._arguments import output_problem
from hvd.bench._console import complain, refuse, refuse_command_line, say, transport_name
from hvd.bench._files import OutputFile, suffix_of
from hvd.bench._links import text
from hvd.bench._links.document import as_json
from hvd.bench._links.heat_map import draw
from hvd.bench._links.measuring import Meter
from hvd.bench._links.options import parse
from hvd.bench._links.schedule import rounds_for_all_pairs, tournament
from hvd.bench._links.survey import Survey, survey
from hvd.bench._parser import UsageError
from hvd.exceptions import PeerLostError

_TITLE = "hvd {version}, {ranks} ranks on {count} hosts, {transport}"


def main(argv: Sequence[str]) -> int:
    """Returns the exit status: 1 for a lost rank or for --fail-if-slow, and 2 for a refusal."""
    try:
        options = parse(argv)
    except UsageError as error:
        return refuse_command_line(str(error))
    _runtime.init()
    world = _runtime.require_world("hvd-bench links")
    try:
        return _run(options, world)
    except PeerLostError as error:  # as at Ctrl-C, when another rank is the first to leave
        if world.rank == 0:
            complain(str(error))
        return 1


def _run(options: argparse.Namespace, world: _runtime.World) -> int:
    is_first = world.rank == 0
    if problem := _collectives.broadcast_object(_problem(options, world) if is_first else None):
        return refuse(problem, world.rank)

    ranks = sorted(world.host_names)
    setup = {"version": __version__, "ranks": world.size, "transport": transport_name(world)}
    title = _TITLE.format(count=len(ranks), **setup)
    say(f"# {title}")
    steps = tournament(len(ranks), options.rounds, options.seed)
    say(_plan(len(ranks), sum(map(len, steps)), options))
    names = [world.host_names[rank] for rank in ranks]
    result = survey(names, steps, options.threshold, Meter(ranks).measure, say)

    problem = _report(options, setup, title, result) if is_first else None
    # No rank may exit before the files are whole, since a failing status ends the job.
    if problem := _collectives.broadcast_object(problem):
        return refuse(problem, world.rank)
    _collectives.barrier()
    is_slow = result.verdict.slow_hosts or result.verdict.slow_links
    return 1 if options.fail_if_slow and is_slow else 0


def _problem(options: argparse.Namespace, world: _runtime.World) -> str | None:
    if problem := output_problem(options.json, options.plot):
        return problem
    if len(world.host_names) == 1:
        return (
            f"links are between hosts, and this job has only {world.host_names[0]}. Start a rank "
            "on each host, as in: horovodrun -np 3 -H a:1,b:1,c:1 hvd-bench links"
        )
    return None


def _plan(hosts: int, links: int, options: argparse.Namespace) -> str:
    rounds = rounds_for_all_pairs(hosts)
    if rounds <= options.rounds:
        return f"# Measuring all {links} links, in {rounds} round{'s' * (rounds > 1)}"
    return (
        f"# Measuring a sample of {links} of the {hosts * (hosts - 1)} links, in {options.rounds} "
        f"of {rounds} rounds (seed {options.seed})"
    )


def _report(
    options: argparse.Namespace, setup: dict[str, Any], title: str, result: Survey
) -> str | None:
    """Returns why a file could not be written."""
    say(f"{text.matrices(result)}\n\n{text.verdict(result)}")
    try:
        if options.json:
            OutputFile(options.json, lambda: as_json(setup, result)).save()
        if options.plot:
            OutputFile(options.plot, lambda: draw(title, result, suffix_of(options.plot))).save()
    except OSError as error:
        return f"cannot write the results: {error}"
    return None
