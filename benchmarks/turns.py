"""Timing libraries in turns, case by case, with all of them launched at once.

A shared machine changes speed within seconds, which is sooner than a launch ends. A job that is not
being timed sleeps on a socket, so this suits only libraries that are idle between calls.
"""

import socket
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from peers import Launch, Table, invocation


@contextmanager
def job(library: str, launch: Launch, command: Sequence[str]) -> Iterator[Callable[[str], float]]:
    """Gives a function that has the job time one case."""
    with ExitStack() as stack:
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/turns"
        server = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        server.settimeout(120)
        words, env = invocation(library, launch, [*command, f"--turns={path}"])
        stack.enter_context(subprocess.Popen(words, env=env, stdin=subprocess.DEVNULL))
        ranks = []
        for _ in range(launch.ranks):
            with server.accept()[0] as connection:
                ranks.append(stack.enter_context(connection.makefile("rw")))

        def time(case: str) -> float:
            for rank in ranks:
                print(case, file=rank, flush=True)
            return max(float(rank.readline()) for rank in ranks)

        yield time


def medians(
    libraries: Sequence[str], launch: Launch, command: Sequence[str], cases: Sequence[str]
) -> Table:
    found: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in libraries}
    for number in range(launch.runs):
        print(f"run {number + 1} of {launch.runs}", file=sys.stderr)
        with ExitStack() as stack:
            jobs = {name: stack.enter_context(job(name, launch, command)) for name in libraries}
            for case in cases:
                for name, time in jobs.items():
                    found[name][case].append(time(case))
    return {name: {case: statistics.median(found[name][case]) for case in cases} for name in found}
