"""The memory that a process set's members on one host share.

It is a file with no name, so it goes with its last process, however that one ends. The lowest of
those members makes it, and passes the descriptor to the others over a Unix socket.
"""

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from hvd import _core
from hvd._common import Settings

Allgather = Callable[[Any], list[Any]]
Ranks = tuple[int, ...]
_Identity = tuple[int, int]  # of a file: its device and inode


class HostMemory:
    """`tokens` has a random text from each rank, which names its socket."""

    def __init__(
        self,
        core: _core.World,
        settings: Settings,
        rank: int,
        hosts: Sequence[int],
        tokens: Sequence[str],
    ) -> None:
        self._core, self._settings, self._rank = core, settings, rank
        self._hosts, self._tokens = hosts, tokens
        self._has_warned = False
        self._inbox = _new_socket()
        with contextlib.suppress(OSError):  # whoever sends to it will report that
            self._inbox.bind(self._address(rank))

    def close(self) -> None:
        self._inbox.close()

    def attach(
        self, sets: Sequence[Ranks], allgather: Allgather
    ) -> list[tuple[list[int], _core.SharedMemory | None]]:
        """Map this host's memory for each set. Collective over `allgather`, in two exchanges.

        Returns each member's host, and the memory if this rank has neighbours. If any member cannot
        have its memory, every member counts as a host of its own. That is also the fate of sets
        beyond the ten descriptors that a rank's socket may hold.
        """
        if self._settings.algorithm == "ring":
            return [(list(ranks), None) for ranks in sets]
        memories, problems = self._try_to_map(sets, allgather)
        reports = dict(allgather((self._rank, problems)))
        attached: list[tuple[list[int], _core.SharedMemory | None]] = []
        for index, ranks in enumerate(sets):
            lacking = next((rank for rank in ranks if index in reports[rank]), None)
            if lacking is None:
                attached.append(([self._hosts[rank] for rank in ranks], memories.get(index)))
                continue
            if self._rank == min(reports):
                self._warn_once(lacking, reports[lacking][index])
            attached.append((list(ranks), None))
        return attached

    def _try_to_map(
        self, sets: Sequence[Ranks], allgather: Allgather
    ) -> tuple[dict[int, _core.SharedMemory], dict[int, str]]:
        """This rank's memory, and what kept it from having some, each by the set's index."""
        shared = {i: near for i, ranks in enumerate(sets) if len(near := self._near(ranks)) > 1}
        made: dict[int, _Identity] = {}
        memories: dict[int, _core.SharedMemory] = {}
        problems: dict[int, str] = {}
        folder = self._settings.shared_memory_dir
        with ExitStack() as closing:
            files = {}
            for index, (first, *others) in shared.items():
                if first == self._rank:
                    with _noting(problems, index, folder):
                        file = closing.enter_context(tempfile.TemporaryFile(dir=folder)).fileno()
                        with _noting(problems, index, "passing it over a Unix socket"):
                            self._send(file, others)
                            made[index] = _identity(file)
                            files[made[index]] = file
            made_by = dict(allgather((self._rank, made)))
            files |= {_identity(file): file for file in self._receive(closing)}
            for index, near in shared.items():
                # Anyone may write to the socket, so a file is known by what its maker has said.
                identity = made_by[near[0]].get(index)
                if identity not in files:
                    problems.setdefault(index, f"none came from rank {near[0]}")
                    continue
                part = _core.shared_bytes_per_rank(len(sets[index]), self._settings.segment_bytes)
                with _noting(problems, index, folder):
                    memories[index] = _map(files[identity], part, near.index(self._rank), len(near))
        return memories, problems

    def _near(self, ranks: Ranks) -> list[int]:
        """The members on this rank's host, if it is a member itself."""
        host = self._hosts[self._rank]
        return [rank for rank in ranks if self._hosts[rank] == host] if self._rank in ranks else []

    def _address(self, rank: int) -> str:
        return f"\0hvd-{self._tokens[rank]}"  # abstract, so it is no file either

    def _send(self, file: int, ranks: Sequence[int]) -> None:
        for rank in ranks:
            with _new_socket() as sender:  # one for all would run out of buffer on a large host
                sender.connect(self._address(rank))
                socket.send_fds(sender, [b"."], [file])

    def _receive(self, closing: ExitStack) -> list[int]:
        files = []
        with contextlib.suppress(OSError):  # as when the socket is empty
            while True:
                for file in socket.recv_fds(self._inbox, 1, 1)[1]:
                    closing.callback(os.close, file)
                    files.append(file)
        return files

    def _warn_once(self, rank: int, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._core.warn(
                f"rank {rank} has no shared memory ({problem}), so data within a host goes through "
                "MPI, which is slower. Enlarge /dev/shm (docker run --shm-size), or set "
                "HVD_SHM_DIR to a tmpfs with room."
            )


def _new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    made.setblocking(False)
    return made


@contextlib.contextmanager
def _noting(problems: dict[int, str], index: int, subject: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problems[index] = f"{subject}: {error.strerror}"


def _identity(file: int) -> _Identity:
    status = os.fstat(file)
    return status.st_dev, status.st_ino


def _map(file: int, part: int, index: int, count: int) -> _core.SharedMemory:
    # Reserving turns a shortage into an error now rather than a SIGBUS later. Each rank reserves
    # its own part, which places those pages on its NUMA node.
    os.posix_fallocate(file, index * part, part)
    return _core.SharedMemory(file, count * part)
