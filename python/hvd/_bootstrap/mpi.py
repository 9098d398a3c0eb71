"""Ranks that an MPI launcher started."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Hashable
from typing import Any

from hvd import _core
from hvd._common import Settings
from hvd.exceptions import StallError


class MpiBootstrap:
    """`comm` is for hvd's messages alone, and `mpi` is the running `mpi4py.MPI`."""

    def __init__(self, mpi: Any, comm: Any, settings: Settings) -> None:
        self._mpi, self._comm, self._settings = mpi, comm, settings
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.is_thread_safe: bool = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        neighbours = comm.Split_type(mpi.COMM_TYPE_SHARED)
        self.host: Hashable = neighbours.allreduce(comm.rank, mpi.MIN)
        neighbours.Free()
        if comm.size == mpi.COMM_WORLD.size:
            _unlink_mpich_memory()

    @classmethod
    def within(cls, mpi: Any, comm: Any, settings: Settings) -> "MpiBootstrap":
        return cls(mpi, _duplicate(comm, settings), settings)

    @classmethod
    def among(cls, mpi: Any, ranks: list[int], settings: Settings) -> "MpiBootstrap":
        everyone = mpi.COMM_WORLD
        if everyone.rank not in ranks:
            warnings.warn(
                f"init: rank {everyone.rank} is not in comm={ranks}, so it is a job of its own.",
                stacklevel=6,
            )
            ranks = [everyone.rank]
        return cls(mpi, everyone.Create_group(everyone.group.Incl(ranks)), settings)

    def allgather(self, value: object) -> list[Any]:
        return list(self._comm.allgather(value))

    def transport(self) -> _core.Transport:
        return _core.mpi.transport(self._comm.handle, self.rank, self.size)

    def again(self) -> "MpiBootstrap":
        return self.within(self._mpi, self._comm, self._settings)

    def close(self) -> None:
        self._comm.Free()

    def ranks_of(self, comm: Any) -> tuple[int, ...]:
        """The members of a communicator of the program's, by their ranks here."""
        return tuple(sorted(comm.group.Translate_ranks(None, self._comm.group)))

    def library(self) -> str:
        vendor, version = self._mpi.get_vendor()
        return f"{vendor} {'.'.join(map(str, version))}"


def _duplicate(comm: Any, settings: Settings) -> Any:
    """`comm.Dup()`, but the wait for the other ranks obeys Ctrl-C and the stall settings."""
    arrivals, start, warned = comm.Ibarrier(), time.monotonic(), 0
    while not arrivals.Test():
        waited = time.monotonic() - start
        stalled = f"Stalled for {waited:.0f} s in init, which some rank has not called."
        if waited >= settings.stall_shutdown_seconds:
            raise StallError(f"init on rank {comm.rank}: {stalled} Call it on all ranks.")
        if settings.warnings and waited >= (warned + 1) * max(settings.stall_warning_seconds, 1):
            warned += 1
            print(f"[hvd] rank {comm.rank}: {stalled}", file=sys.stderr, flush=True)
        time.sleep(min(waited / 16, 0.01))
    return comm.Dup()


def _unlink_mpich_memory() -> None:
    """Remove the names of MPICH's own segments, which it leaves behind after a kill or an abort.

    Every rank on this host must have finished MPI_Init.
    """
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for path in {line.split()[-1] for line in maps}:
            if path.startswith(b"/dev/shm/mpich_shm_"):
                with contextlib.suppress(OSError):
                    os.unlink(path)
