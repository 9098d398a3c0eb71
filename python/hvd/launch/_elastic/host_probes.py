"""Running one short command on each of some hosts, by the same route as a job's ranks."""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hvd.launch._hosts import Host
from hvd.launch._job import Tree
from hvd.launch._mpi import Installation, mpiexec
from hvd.launch._spec import JobSpec

# Each probe is an mpiexec and an ssh, with some descriptors of ours.
_AT_ONCE = 64


def unreached(
    names: Sequence[str], command: Sequence[str], job: JobSpec, mpi: Installation, seconds: float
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
    names: Sequence[str], command: Sequence[str], job: JobSpec, mpi: Installation, deadline: float
) -> Iterator[str]:
    with contextlib.ExitStack() as cleanup:
        probes = {}
        for name in names:
            alone = replace(job, size=1, hosts=[Host(name, 1)], binding_arguments=())
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="horovodrun-"))
            call = mpiexec.invocation(alone, mpi, Path(scratch))
            probes[name] = tree = Tree([*call.arguments, *command], call.env, share_stdin=False)
            cleanup.enter_context(tree.root)
            cleanup.callback(tree.kill)
        for name, tree in probes.items():
            with contextlib.suppress(subprocess.TimeoutExpired):
                tree.root.communicate(timeout=max(deadline - time.monotonic(), 0))
            if tree.root.poll() != 0:
                yield name
