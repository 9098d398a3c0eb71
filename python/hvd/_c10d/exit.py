"""At exit: a daemon thread that is within torch as Python ends aborts the process."""

import threading

from hvd import _core
from hvd._runtime import worlds

_PATIENCE_SECONDS = 2.0  # for a program's own callback, which may never return


def quiet_threads() -> None:
    """Fail what is pending, and let our threads finish completing its futures."""
    worlds.stop_all()
    for thread in threading.enumerate():
        if thread.name == "hvd recv":
            thread.join(_PATIENCE_SECONDS)
    _core.await_callbacks(_PATIENCE_SECONDS)
