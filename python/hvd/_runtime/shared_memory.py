"""The memory that a process set's members on one host share.

The lowest of them makes a file with no name, since a name would outlive a SIGKILL, and the others
open it through /proc. Containers close /proc to each other, so there it has a name until all have
opened it. Either way the kernel keeps other users out. A descriptor sent over an abstract socket
would neither do that nor cross network namespaces.
"""

import errno
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from hvd import _core
from hvd._common import Settings

Allgather = Callable[[Any], list[Any]]
Ranks = tuple[int, ...]


class _File(NamedTuple):
    path: str  # absolute, or within the folder, which containers may mount in different places
    device: int
    inode: int


@dataclass
class HostMemory:
    core: _core.World
    settings: Settings
    rank: int
    hosts: Sequence[int]
    has_warned: bool = False

    def attach(
        self, sets: Sequence[Ranks], allgather: Allgather
    ) -> list[tuple[list[int], _core.SharedMemory | None]]:
        """Map this host's memory for each set. Collective over `allgather`.

        Returns each member's host, and the memory if this rank has neighbours. If any member cannot
        have its memory, every member counts as a host of its own, so that all derive the same
        schedule. Cost: two exchanges, and two more if files need names.
        """
        if self.settings.algorithm == "ring":
            return [(list(ranks), None) for ranks in sets]
        memories, lacking = self._share(dict(enumerate(sets)), allgather, named=False)
        if lacking:
            more, lacking = self._share({i: sets[i] for i in lacking}, allgather, named=True)
            memories |= more
        return [
            (list(ranks) if i in lacking else [self.hosts[rank] for rank in ranks], memories.get(i))
            for i, ranks in enumerate(sets)
        ]

    def _share(
        self, sets: dict[int, Ranks], allgather: Allgather, *, named: bool
    ) -> tuple[dict[int, _core.SharedMemory], set[int]]:
        """This rank's memory for the sets whose members all have theirs, and the other sets."""
        shared = {i: near for i, ranks in sets.items() if len(near := self._near(ranks)) > 1}
        folder = self.settings.shared_memory_dir
        made, memories, problems = {}, {}, {}
        with ExitStack() as closing:
            for index, near in shared.items():
                try:
                    if near[0] == self.rank:
                        made[index] = _make(folder, closing, named=named)
                except OSError as error:
                    problems[index] = error.strerror
            made_by = dict(allgather((self.rank, made)))
            for index, near in shared.items():
                part = _core.shared_bytes_per_rank(len(sets[index]), self.settings.segment_bytes)
                try:
                    if file := made_by[near[0]].get(index):
                        memories[index] = _map(folder, file, part, near.index(self.rank), len(near))
                except OSError as error:
                    problems[index] = error.strerror
            reports = dict(allgather((self.rank, problems)))
        failures = [(rank, i, why) for rank, own in reports.items() for i, why in own.items()]
        if failures and named and self.rank == min(reports):
            rank, _, why = failures[0]
            self._warn_once(rank, f"{folder}: {why}")
        lacking = {index for _, index, _ in failures}
        return {i: memory for i, memory in memories.items() if i not in lacking}, lacking

    def _near(self, ranks: Ranks) -> list[int]:
        """The members on this rank's host, if it is a member itself."""
        host = self.hosts[self.rank]
        return [rank for rank in ranks if self.hosts[rank] == host] if self.rank in ranks else []

    def _warn_once(self, rank: int, problem: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            self.core.warn(
                f"rank {rank} has no shared memory ({problem}), so data within a host goes through "
                "the network, which is slower. Enlarge /dev/shm (docker run --shm-size), or set "
                "HVD_SHM_DIR to a tmpfs that has room and that the host's ranks share."
            )


def _make(folder: str, closing: ExitStack, *, named: bool) -> _File:
    make: Any = tempfile.NamedTemporaryFile if named else tempfile.TemporaryFile
    file = closing.enter_context(make(prefix="hvd-", dir=folder))
    path = os.path.basename(file.name) if named else f"/proc/{os.getpid()}/fd/{file.fileno()}"
    status = os.fstat(file.fileno())
    return _File(path, status.st_dev, status.st_ino)


def _map(folder: str, file: _File, part: int, index: int, count: int) -> _core.SharedMemory:
    with ExitStack() as closing:
        # In another container that path may lead to any file, which O_PATH leaves untouched.
        found = os.open(os.path.join(folder, file.path), os.O_PATH)
        closing.callback(os.close, found)
        status = os.fstat(found)
        if (status.st_dev, status.st_ino) != (file.device, file.inode):
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        descriptor = os.open(f"/proc/self/fd/{found}", os.O_RDWR)
        closing.callback(os.close, descriptor)
        # Reserving turns a shortage into an error now rather than a SIGBUS later. Each rank
        # reserves its own part, which places those pages on its NUMA node.
        os.posix_fallocate(descriptor, index * part, part)
        return _core.SharedMemory(descriptor, count * part)
