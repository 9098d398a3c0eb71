"""A rank's line to the horovodrun that supervises its job."""

import contextlib
import os
import signal
import sys
from types import TracebackType

from hvd._bootstrap import ELASTIC_VARIABLE, Caller, Message, this_worker
from hvd._runtime import recovery
from hvd.exceptions import HorovodInternalError

# The time that a rank on its way to a restart has for its `finally` blocks and exit handlers.
# Longer would let a thread that never ends hold up the next job.
_LEAVING_SECONDS = 10

_process = os.getpid()

# None in a job that is not elastic.
caller = Caller(secret) if (secret := os.environ.get(ELASTIC_VARIABLE)) else None


def tell(kind: Message) -> None:
    """Say why this rank is about to end. Without a launcher to hear it, it ends all the same."""
    if caller is not None and os.getpid() == _process:
        with contextlib.suppress(OSError):
            caller.ask(kind)


def limit_time_to_leave() -> None:
    """The kernel keeps this deadline, so it holds even once the interpreter has finalised."""
    with contextlib.suppress(ValueError):  # outside the main thread
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LEAVING_SECONDS)
    # Have what we leave running ended, such as a TensorBoard: the restart will start it again.
    with contextlib.suppress(KeyError, OSError):
        os.kill(int(os.environ["HVD_WATCHER_PID"]), signal.SIGURG)


def is_tensorflows(error: BaseException, text: str, kind: str) -> bool:
    """Whether one of its ops has raised this, with `text` in the message."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(error, getattr(tf.errors, kind)) and text in str(error)


def _report_faults() -> None:
    """A failed rank aborts the job, after which nothing shows whose host is to blame."""
    show = sys.excepthook

    def show_and_tell(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        # A session runs no Python, so only its error shows that it has come to a collective.
        if is_tensorflows(error, "not a member of process set", "OpError"):
            recovery.before_collective()
        show(kind, error, trace)
        is_collectives = isinstance(error, HorovodInternalError)
        if this_worker() and (is_collectives or is_tensorflows(error, "Horovod", "UnknownError")):
            tell(Message.SECONDARY_FAILURE)
        elif isinstance(error, Exception):
            tell(Message.FAULT)

    sys.excepthook = show_and_tell


if caller is not None:
    _report_faults()
