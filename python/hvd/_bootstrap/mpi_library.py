"""Finding and starting MPI through mpi4py, and handing it to the core."""

import sys
from collections.abc import Callable
from typing import Any

from hvd import _core
from hvd._bootstrap.abort import abort_on_failure
from hvd._common import launchers

_started = False


def load(single_threaded: bool, before_finalize: Callable[[], None]) -> Any:
    """The `mpi4py.MPI` module with MPI running, or None for a lone process with no MPI library."""
    global _started
    ours = "mpi4py.MPI" not in sys.modules
    if ours:
        import mpi4py

        # mpi4py would finalise whatever the exit status, and a failed rank would wait there.
        mpi4py.rc.finalize = False
        if single_threaded:
            mpi4py.rc.thread_level = "single"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        _refuse_if_launched(
            f"no MPI library could be loaded ({error}). Load your cluster's MPI, or run "
            "`pip install mpich`."
        )
        return None

    if MPI.Is_finalized():
        raise RuntimeError("init: MPI has been finalised. Leave MPI.Finalize() to the very end.")
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_SINGLE if single_threaded else MPI.THREAD_MULTIPLE)
        ours = True
    if not _started:
        _started = True
        _bind(MPI)
        _guard_exit(MPI, finalize=ours)
        # MPI_Finalize deletes this attribute first, so a script that finalises stops us in time.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: before_finalize())
        MPI.COMM_SELF.Set_attr(key, True)
    if MPI.COMM_WORLD.size == 1:
        _refuse_if_launched(
            f"{MPI.get_vendor()[0]} sees this process alone, so the launcher belongs to another "
            "MPI. Start the job with horovodrun, or with that library's own mpiexec."
        )
    return MPI


def _refuse_if_launched(problem: str) -> None:
    if job := launchers.announced_job():
        variable, size = job
        raise RuntimeError(f"init: the launcher started {size} ranks ({variable}), but {problem}")


def _bind(mpi: Any) -> None:
    _core.mpi.bind(
        extension=mpi.__file__,
        world=mpi.COMM_WORLD.handle,
        byte=mpi.BYTE.handle,
        any_source=mpi.ANY_SOURCE,
        highest_tag=mpi.COMM_WORLD.Get_attr(mpi.TAG_UB),
        thread_safe=mpi.Query_thread() == mpi.THREAD_MULTIPLE,
    )


def _guard_exit(mpi: Any, *, finalize: bool) -> None:
    everyone = mpi.COMM_WORLD
    if finalize:
        _core.mpi.finalize_at_exit()
    else:
        _core.await_departures_as_python_ends()  # mpi4py finalises in a like hook, which runs later
    _core.guard_exit(_core.mpi.transport(everyone.handle, everyone.rank, everyone.size))
    if everyone.size > 1:
        abort_on_failure(watch_sys_exit=not finalize)
