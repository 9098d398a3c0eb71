"""Waiting in `init` for the other ranks, before there is an engine to watch the wait."""

import contextlib
import itertools
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from hvd._common import Settings, launchers
from hvd.exceptions import StallError

_SLOW_START_SECONDS = 10  # sooner, a report would come while a large job is starting well
_MOST_POLLS_A_SECOND = 2000

Late = Callable[[], str]  # who is awaited, in the singular


def duplicate(comm: Any, settings: Settings) -> Any:
    """`comm.Dup()`, but the wait for the other ranks obeys Ctrl-C and the stall settings."""
    wait(comm.Ibarrier().Test, comm.rank, lambda: "some rank", settings)
    return comm.Dup()


def create_group(mpi: Any, ranks: list[int], settings: Settings) -> Any:
    """A communicator of these ranks of the world, with a wait like that of `duplicate`.

    MPI cannot make one without blocking, and the program's own receives could take a message in
    the world. So the members meet first in mpiexec's name service, up a tree of log2(n) levels.
    """
    world = mpi.COMM_WORLD
    index, meeting = ranks.index(world.rank), f"hvd-{zlib.crc32(repr(ranks).encode()):x}"

    def has_arrived(member: int) -> bool:
        with contextlib.suppress(mpi.Exception):
            return bool(mpi.Lookup_name(f"{meeting}-{member}"))
        return False

    with contextlib.ExitStack() as undo:
        if len(ranks) > 1 and launchers.is_under_mpiexec():  # srun may have no name service
            for comm in world, mpi.COMM_SELF:  # a name that is not yet there is an error to MPI
                handler = comm.Get_errhandler()
                undo.callback(handler.Free)
                undo.callback(comm.Set_errhandler, handler)
                comm.Set_errhandler(mpi.ERRORS_RETURN)
            children = range(len(ranks))[2 * index + 1 : 2 * index + 3]
            late = f"some rank of comm={ranks}"
            wait(lambda: all(map(has_arrived, children)), world.rank, lambda: late, settings)
            mpi.Publish_name(f"{meeting}-{index}", meeting)
            undo.callback(mpi.Unpublish_name, f"{meeting}-{index}", meeting)
            wait(lambda: has_arrived(0), world.rank, lambda: late, settings)
        with reported(settings):
            return world.Create_group(world.group.Incl(ranks))


@contextlib.contextmanager
def reported(settings: Settings, rank: int | None = None) -> Iterator[None]:
    """For a call that waits for other ranks and cannot be left. It must release the GIL."""
    period = max(settings.stall_warning_seconds, _SLOW_START_SECONDS)
    if rank is None:
        rank, _ = launchers.rank_and_size(*launchers.MPIEXEC, launchers.SLURM) or (0, 1)
    done = threading.Event()

    def report() -> None:
        for count in itertools.count(1):
            if done.wait(min(period, threading.TIMEOUT_MAX)):
                return
            _report(rank, _stalled(count * period, "some rank"), settings)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


def wait(
    is_over: Callable[[], object], rank: int, late: Late, settings: Settings, ranks: int = 1
) -> None:
    """Poll `is_over`. The more `ranks` ask the same server, the less often each does."""
    start, reports = time.monotonic(), 0
    while not is_over():
        waited = time.monotonic() - start
        if waited >= settings.stall_shutdown_seconds:
            problem = _stalled(waited, late())
            raise StallError(f"init on rank {rank}: {problem} Call it on all ranks.")
        if waited >= (reports + 1) * max(settings.stall_warning_seconds, 1):
            reports += 1
            _report(rank, _stalled(waited, late()), settings)
        time.sleep(min(waited / 16, max(0.01, ranks / _MOST_POLLS_A_SECOND)))


def _stalled(seconds: float, late: str) -> str:
    return f"Stalled for {seconds:.0f} s in init, which {late} has not called."


def _report(rank: int, message: str, settings: Settings) -> None:
    if settings.warnings:
        print(f"[hvd] rank {rank}: {message}", file=sys.stderr, flush=True)
