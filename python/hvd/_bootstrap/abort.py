"""How a rank ends: a failure takes the whole job with it, and at once."""

import builtins
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from hvd import _core

# After an uncaught exception, the time that `atexit` handlers and open files get. Shorter would
# lose their work; longer would let a thread that never ends keep a failed job alive.
_GRACE_SECONDS = 3.0
_GRACE_AFTER_CTRL_C = 1.0  # someone is waiting
_CTRL_C_STATUS = 130


@functools.cache
def guard_exit_without_mpi(leave: Callable[[], None]) -> None:
    """A failed rank just ends, and the others find it lost. A successful one waits for them."""
    import multiprocessing.util

    _core.guard_exit(None)
    abort_on_failure(watch_sys_exit=False)

    def leave_unless_failing() -> None:
        if sys.exc_info()[1] is None:
            leave()

    # A forked `multiprocessing.Process` ends by `os._exit`, and runs no exit handlers but these.
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        multiprocessing.util.Finalize(None, leave_unless_failing, exitpriority=0)


def abort_on_failure(*, watch_sys_exit: bool) -> None:
    """Abort the job if this process fails, even if it then never reaches its exit."""
    report, process = sys.excepthook, os.getpid()

    def abort(status: int) -> None:
        if os.getpid() == process and not sys.flags.inspect and not hasattr(sys, "ps1"):
            grace = _GRACE_AFTER_CTRL_C if status == _CTRL_C_STATUS else _GRACE_SECONDS
            _core.abort_after(grace, status)

    def report_and_abort(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        report(kind, error, trace)
        abort(_CTRL_C_STATUS if isinstance(error, KeyboardInterrupt) else 1)

    sys.excepthook = report_and_abort
    if watch_sys_exit:
        _watch_exit_functions(abort)


def _watch_exit_functions(abort: Callable[[int], None]) -> None:
    """Have `sys.exit(3)` reach `abort`.

    Where mpi4py finalises MPI, it waits for the other ranks before the core can see the status.
    """

    class Exit(SystemExit):
        def __del__(self) -> None:
            # With no frame below this one, it is the interpreter that has caught the exception.
            if sys.is_finalizing() or sys._getframe().f_back or self.code in (None, 0):
                return
            if threading.current_thread() is threading.main_thread():
                abort(self.code if isinstance(self.code, int) else 1)

    def exit_watched(code: object = None) -> NoReturn:
        raise Exit(code)

    sys.exit = builtins.exit = builtins.quit = exit_watched  # type: ignore[assignment]
