"""What the system lets this process use: cores and file descriptors."""

import contextlib
import functools
import operator
import os
import resource
from collections.abc import Sequence


def allowed_cores() -> int:
    """A bit for each core on which this process may run."""
    return sum(1 << core for core in os.sched_getaffinity(0))


def spare_cores(own: int, on_host: Sequence[int]) -> int:
    """The cores left when each rank of a host has one, given the ranks' `allowed_cores`."""
    spare = functools.reduce(operator.or_, on_host).bit_count() - len(on_host)
    return spare if own.bit_count() > 1 else min(spare, 0)  # a bound rank cannot move to one


def raise_descriptor_limit() -> None:
    """MPI may keep a socket for each peer, and launchers often leave a soft limit of 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
