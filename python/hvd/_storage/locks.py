"""Locks that the kernel holds, so that none outlives a killed process.

A file system without locks, such as Lustre mounted with noflock, grants every one.
"""

import contextlib
import errno
import fcntl
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from hvd._storage.errors import Busy

_RETRY_SECONDS = 0.02  # more delays a save that had to wait, and less loads a file server
_REPORT_SECONDS = 60


@contextlib.contextmanager
def lock(file: Path, *, wait: bool) -> Iterator[None]:
    """Exclude other processes. `file` exists only meanwhile, or after a kill.

    It is a record lock, which a forked child, such as a loader's worker, does not inherit.
    """
    start, reports = time.monotonic(), 0
    while (stream := _locked(file)) is None:
        if not wait:
            raise Busy(f"another process has locked {file}.")
        if (waited := time.monotonic() - start) > (reports + 1) * _REPORT_SECONDS:
            reports += 1
            message = f"hvd has waited {waited:.0f} s for another job that has locked {file}."
            warnings.warn(message, stacklevel=1)
        time.sleep(_RETRY_SECONDS)
    with stream:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                file.unlink()


@contextlib.contextmanager
def pin(file: Path) -> Iterator[None]:
    """Mark `file` as being read, if it is there. This needs no right to write."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            fcntl.flock(stack.enter_context(file.open("rb")), fcntl.LOCK_SH)
        yield


def is_pinned(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("r+b") as stream:
        return not _try(fcntl.flock, stream)
    return False


def _locked(file: Path) -> IO[bytes] | None:
    """`file`, open and locked, or None if another process has it."""
    while True:
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(file.open("ab"))
            if not _try(fcntl.lockf, stream):
                return None
            # The last holder may have removed it since it was opened.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(stream.fileno()), file.stat()):
                    stack.pop_all()
                    return stream


def _try(take: Callable[[IO[bytes], int], object], stream: IO[bytes]) -> bool:
    try:
        take(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True
