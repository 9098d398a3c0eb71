"""What rank 0 says for the whole job."""

import contextlib
import os
import sys

from hvd import _collectives, _runtime
from hvd._bootstrap import MpiBootstrap
from hvd._common import launchers
from hvd.exceptions import HorovodInternalError


def show(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # Python would fail again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def say(text: str) -> None:
    if _runtime.rank() == 0:
        show(text)


def complain(problem: str) -> None:
    print(f"hvd-bench: error: {problem}", file=sys.stderr, flush=True)


def transport_name(world: _runtime.World) -> str:
    if isinstance(world.bootstrap, MpiBootstrap):
        return world.bootstrap.library()
    return "TCP" if _runtime.gloo_enabled() else "no MPI"


def refuse(problem: str, rank: int) -> int:
    """For all ranks together. Returns their exit status."""
    if rank == 0:
        complain(problem)
    if _runtime.is_initialized():
        with contextlib.suppress(HorovodInternalError):
            _collectives.barrier()  # the first rank to exit ends the job
    return 2


def refuse_command_line(problem: str) -> int:
    """The same, before `init`."""
    if launchers.announced_job():  # so that one rank speaks, and the others let it finish
        _runtime.init()
    return refuse(problem, _runtime.rank() if _runtime.is_initialized() else 0)
