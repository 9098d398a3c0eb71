"""An output file that is kept up to date during a sweep.

A job may be killed with no warning, or too soon after one to draw a plot.
"""

import contextlib
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from hvd._storage import replace_file

# Measuring goes on for this many times as long as the last save took, so that saves stay a fixed
# share of any sweep. More would lose more rows to a kill.
_WORK_PER_SAVE = 10


def is_replaceable(path: Path) -> bool:
    """Replacing /dev/stdout, a pipe or a link would destroy it."""
    return not os.path.islink(path) and (os.path.isfile(path) or not os.path.exists(path))


def suffix_of(path: str) -> str:
    """In lower case, as matplotlib names a format."""
    return path.rpartition(".")[2].lower()


class OutputFile:
    def __init__(self, path: str, content: Callable[[], bytes]) -> None:
        self.path, self._content = Path(path), content
        self._is_replaceable = is_replaceable(self.path)
        self._due = 0.0

    def refresh(self) -> None:
        """Save, unless it is too soon. The last `save` reports any trouble."""
        start = time.monotonic()
        if self._is_replaceable and start >= self._due:
            with contextlib.suppress(OSError):
                self.save()
            end = time.monotonic()
            self._due = end + (end - start) * _WORK_PER_SAVE

    def save_despite_a_kill(self) -> None:
        """In a process that outlives this one: Open MPI's mpiexec leaves a rank under a second."""
        with contextlib.suppress(OSError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # it needs nothing of our threads
            if (child := os.fork()) == 0:
                try:
                    os.setsid()
                    self.save()
                    os._exit(0)
                finally:
                    os._exit(1)
            if os.waitpid(child, 0)[1] == 0:
                return
        self.save()  # which raises what the child met

    def save(self) -> None:
        if self._is_replaceable:
            mode = self.path.stat().st_mode & 0o777 if self.path.exists() else 0o666
            replace_file(self.path, self._content(), mode)
        else:
            self.path.write_bytes(self._content())
