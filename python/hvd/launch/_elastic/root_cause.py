"""Telling the root cause of a failure from the secondary failures that it brought on."""

import signal
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hvd._bootstrap import Message
from hvd.launch._job import Outcome
from hvd.launch._spec import JobSpec

# The statuses of a rank that something else ended: a scheduler, a shutdown or a lack of memory.
_ENDED_FROM_OUTSIDE = {128 + number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)}


class RootCause(NamedTuple):
    description: str
    hosts: Sequence[str] = ()  # to exclude
    is_error: bool = False  # whether the program itself failed, as it may well do again
    is_everywhere: bool = False  # whether no host did any better


def find(
    job: JobSpec,
    outcome: Outcome,
    reports: Mapping[int, Message],
    unreached: Callable[[Sequence[str]], list[str]],
) -> RootCause:
    """`reports` holds what ranks said as they left, in order. `unreached` tries hosts.

    One failure brings on others, so the kinds of evidence are taken from the surest down.
    """
    names = [host.name for host in job.placement]
    if 0 < len(outcome.silent_hosts) < len(names):
        return RootCause(outcome.cause, outcome.silent_hosts)
    if lost := unreached([host.name for host in job.placement if not host.is_local]):
        return RootCause(
            f"{', '.join(lost)} cannot be reached.",
            lost,
            is_everywhere=lost == names and not outcome.has_started,
        )

    hosts = job.host_of_each_rank
    failed = [f for f in outcome.failures if reports.get(f.rank) is not Message.SECONDARY_FAILURE]
    for failure in failed:
        if failure.status in _ENDED_FROM_OUTSIDE:
            return RootCause(failure.cause, [hosts[failure.rank]])
    causes = {r: f"rank {r} on {hosts[r]} failed." for r in reports if reports[r] is Message.FAULT}
    causes |= {failure.rank: failure.cause for failure in failed}
    if causes:
        rank, cause = next(iter(causes.items()))
        everywhere = {hosts[rank] for rank in causes} == set(names)
        return RootCause(cause, [hosts[rank]], is_error=True, is_everywhere=everywhere)
    if reports:
        return RootCause(f"a collective failed on rank {next(iter(reports))}.", is_error=True)
    return RootCause(
        outcome.cause or f"mpiexec exited with status {outcome.status}.", is_error=True
    )
