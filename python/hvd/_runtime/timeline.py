"""The timeline: a Chrome trace of rank 0's requests."""

import os

from hvd._common import explain
from hvd._runtime.current import require_world


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record to `file_path`, replacing it. `mark_cycles` also marks each matching round."""
    world = require_world("start_timeline")
    if world.rank == 0:
        try:
            world.core.start_timeline(os.fsencode(file_path), bool(mark_cycles))
        except OSError as error:
            problem = f"{error.strerror}. Choose a path that can be written"
            message = explain("start_timeline", problem)
            raise OSError(error.errno, message, os.fspath(file_path)) from None


def stop_timeline() -> None:
    """Stop recording and close the file."""
    require_world("stop_timeline").core.stop_timeline()
