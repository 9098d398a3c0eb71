"""The memory that a process set's members on one host share."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hvd import _core
from hvd._common import Settings

Allgather = Callable[[Any], list[Any]]


@dataclass
class HostMemory:
    core: _core.World
    settings: Settings
    rank: int
    hosts: Sequence[int]
    token: str
    has_warned: bool = False

    def attach(
        self, ranks: Sequence[int], context_id: int, allgather: Allgather
    ) -> tuple[list[int], _core.SharedMemory | None]:
        """Map this host's memory for the set of `ranks`. Collective over `allgather`.

        Returns each member's host, and the memory if this rank has neighbours. If any member cannot
        have its memory, every member counts as a host of its own.
        """
        apart = list(ranks), None
        if self.settings.algorithm == "ring":
            return apart
        folder = self.settings.shared_memory_dir
        neighbours = [rank for rank in ranks if self.hosts[rank] == self.hosts[self.rank]]
        memory = identity = problem = None
        with contextlib.ExitStack() as cleanup:
            if self.rank in neighbours and len(neighbours) > 1:
                # Sets that share no member may have one context id.
                path = os.path.join(folder, f"hvd-{self.token}-{context_id}-{neighbours[0]}")
                # With no name left, the memory goes with its last process, however that one ends.
                cleanup.callback(_unlink, path)
                part = _core.shared_bytes_per_rank(len(ranks), self.settings.segment_bytes)
                try:
                    memory, identity = _map(
                        path, part, neighbours.index(self.rank), len(neighbours)
                    )
                except OSError as error:
                    problem = f"{folder}: {error.strerror}"
            reports = dict(allgather((self.rank, (identity, problem))))

        identities: dict[int, object] = {}
        for rank in ranks:
            identity, problem = reports[rank]
            if identities.setdefault(self.hosts[rank], identity) != identity:
                problem = problem or "it does not see the files of the other ranks on its host"
            if problem:
                if self.rank == min(reports):
                    self._warn_once(rank, problem)
                return apart
        return [self.hosts[rank] for rank in ranks], memory

    def _warn_once(self, rank: int, problem: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            self.core.warn(
                f"rank {rank} has no shared memory ({problem}), so data within a host goes through "
                "MPI, which is slower. Enlarge /dev/shm (docker run --shm-size), or set "
                "HVD_SHM_DIR to a tmpfs with room."
            )


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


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
