"""Running one short command on each of some hosts, by the same route as a job's ranks."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hvd.launch import _shell
from hvd.launch._hosts import Host
from hvd.launch._job import Tree
from hvd.launch._mpi import Installation, mpiexec
from hvd.launch._spec import JobSpec

# Each probe is an ssh, and perhaps an mpiexec, with some descriptors of ours.
_AT_ONCE = 64


def unreached(
    names: Sequence[str],
    command: Sequence[str],
    job: JobSpec,
    mpi: Installation | None,
    seconds: float,
) -> list[str]:
    """Run `command` on each host. Returns those where it did not succeed within `seconds`."""
    batches = (names[start : start + _AT_ONCE] for start in range(0, len(names), _AT_ONCE))
    missed = []
    for batch in batches:
        deadline = time.monotonic() + seconds
        failed = list(_probe(batch, command, job, mpi, deadline))
        if time.monotonic() < deadline:  # one hiccup should not condemn a host
            failed = list(_probe(failed, command, job, mpi, deadline))
        missed += failed
    return missed


def _probe(
    names: Sequence[str],
    command: Sequence[str],
    job: JobSpec,
    mpi: Installation | None,
    deadline: float,
) -> Iterator[str]:
    with contextlib.ExitStack() as cleanup:
        tree, probes = Tree(), {}
        for name in names:
            if mpi is None:
                probes[name] = tree.start(_shell.through_ssh(job, name, command), os.environ)
            else:
                alone = replace(job, size=1, hosts=[Host(name, 1)], binding_arguments=())
                scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="horovodrun-"))
                call = mpiexec.invocation(alone, mpi, Path(scratch))
                probes[name] = tree.start([*call.arguments, *command], call.env)
            cleanup.enter_context(probes[name])
            cleanup.callback(probes[name].kill)
        if probes:
            cleanup.callback(tree.kill)
        for name, probe in probes.items():
            with contextlib.suppress(subprocess.TimeoutExpired):
                probe.communicate(timeout=max(deadline - time.monotonic(), 0))
            if probe.poll() != 0:
                yield name
