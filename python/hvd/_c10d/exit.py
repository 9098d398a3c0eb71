"""At exit: a daemon thread that is within torch as Python ends aborts the process."""

import threading

from hvd._bootstrap import SingleBootstrap
from hvd._runtime import worlds

_PATIENCE_SECONDS = 2.0  # for a program's own callback, which may never return


def quiet_threads() -> None:
    """Fail what is pending, and let our threads finish completing its futures."""
    worlds.stop_all()
    for thread in threading.enumerate():
        if thread.name == "hvd recv":
            thread.join(_PATIENCE_SECONDS)
    if any(thread.name == "hvd callbacks" for thread in threading.enumerate()):
        _await_callbacks()


def _await_callbacks() -> None:
    """They run in order, so add a last one. Only a world of one still takes a request for it."""
    lone = worlds.start(SingleBootstrap(), worlds.apply_settings())
    engine = lone.add_set([0], lone.bootstrap.allgather).engine
    assert engine is not None
    has_run, last = threading.Event(), engine.submit("barrier", [])
    last.wait()
    last.then(lambda *_: has_run.set())
    has_run.wait(_PATIENCE_SECONDS)
    worlds.stop(lone)
