"""Ranks that an MPI launcher started."""

import contextlib
import os
from collections.abc import Hashable
from typing import Any

from hvd import _core
from hvd._bootstrap import arrivals
from hvd._common import Settings


class MpiBootstrap:
    """`comm` is for hvd's messages alone, and `mpi` is the running `mpi4py.MPI`."""

    outlives_peers = False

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
        return cls(mpi, arrivals.duplicate(comm, settings), settings)

    @classmethod
    def among(cls, mpi: Any, ranks: list[int], settings: Settings) -> "MpiBootstrap":
        return cls(mpi, arrivals.create_group(mpi, ranks, settings), settings)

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


def _unlink_mpich_memory() -> None:
    """Remove the names of MPICH's own segments, which it leaves behind after a kill or an abort.

    Every rank on this host must have finished MPI_Init.
    """
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for path in {line.split()[-1] for line in maps}:
            if path.startswith(b"/dev/shm/mpich_shm_"):
                with contextlib.suppress(OSError):
                    os.unlink(path)
