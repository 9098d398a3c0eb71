"""The memory that a process set's members on one host share."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from hvd import _core
from hvd._runtime.world import World

Allgather = Callable[[Any], list[Any]]

_warned: set[str] = set()  # the tokens of worlds


def attach(
    world: World, ranks: Sequence[int], serial: int, allgather: Allgather
) -> tuple[list[int], _core.SharedMemory | None]:
    """Map this host's memory for the set of `ranks`. Collective over the whole world.

    Returns each member's host, and the memory if this rank has neighbours. If any member cannot
    have its memory, every member counts as a host of its own.
    """
    apart = list(ranks), None
    if world.settings.algorithm == "ring":
        return apart
    host = world.hosts[world.rank]
    neighbours = [rank for rank in ranks if world.hosts[rank] == host]
    path = os.path.join(world.settings.shared_memory_dir, f"hvd-{world.token}-{serial}-{host}")
    memory = identity = problem = None
    try:
        if world.rank in neighbours and len(neighbours) > 1:
            part = _core.shared_bytes_per_rank(len(ranks), world.settings.segment_bytes)
            try:
                memory, identity = _map(path, part, neighbours.index(world.rank), len(neighbours))
            except OSError as error:
                problem = f"{world.settings.shared_memory_dir}: {error.strerror}"
        reports = allgather((identity, problem))
    finally:
        # With no name left, the memory goes with its last process, however that one ends.
        with contextlib.suppress(OSError):
            os.unlink(path)

    identities: dict[int, object] = {}
    for rank in ranks:
        identity, problem = reports[rank]
        if identities.setdefault(world.hosts[rank], identity) != identity:
            problem = problem or "it does not see the files of the other ranks on its host"
        if problem:
            _warn_once(world, rank, problem)
            return apart
    return [world.hosts[rank] for rank in ranks], memory


def _warn_once(world: World, rank: int, problem: str) -> None:
    if world.rank == 0 and world.token not in _warned:
        _warned.add(world.token)
        world.core.warn(
            f"rank {rank} has no shared memory ({problem}), so data within a host goes through "
            "MPI, which is slower. Enlarge /dev/shm (docker run --shm-size), or set HVD_SHM_DIR "
            "to a tmpfs with room."
        )


def _map(
    path: str, part: int, index: int, count: int
) -> tuple[_core.SharedMemory, tuple[int, int]]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        # Reserving turns a shortage into an error now rather than a SIGBUS later. Each rank
        # reserves its own part, which places those pages on its NUMA node.
        os.posix_fallocate(descriptor, index * part, part)
        status = os.fstat(descriptor)
        return _core.SharedMemory(descriptor, count * part), (status.st_dev, status.st_ino)
    finally:
        os.close(descriptor)
