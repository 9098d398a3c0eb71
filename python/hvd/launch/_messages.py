"""The launcher's own words, and writing to its console."""

import contextlib
import os
import select
import sys
import time
from collections.abc import Callable

_WAIT_MILLISECONDS = 250


def say(message: str) -> None:
    """Write to standard error, marked apart from what the ranks write."""
    with contextlib.suppress(OSError):  # no job ends for want of someone to tell
        write("stderr", f"horovodrun: {message}\n".encode(errors="backslashreplace"))


def write(name: str, data: bytes, keep_waiting: Callable[[float], bool] = lambda _: True) -> None:
    """Write all of `data` to "stdout" or "stderr", whether that blocks or not.

    While the reader lags, `keep_waiting` is given the seconds so far. False drops the rest.
    """
    console = getattr(sys, name)
    if console is None:
        return
    with contextlib.suppress(BlockingIOError):
        console.flush()
    if console is getattr(sys, f"__{name}__"):
        _write_to(console.fileno(), data, keep_waiting)
        return
    if hasattr(console, "buffer"):
        console.buffer.write(data)
    else:  # as in a notebook
        console.write(data.decode(errors="replace"))
    console.flush()


def _write_to(descriptor: int, data: bytes, keep_waiting: Callable[[float], bool]) -> None:
    room = select.poll()
    room.register(descriptor, select.POLLOUT)
    rest = memoryview(data)
    while rest:
        began = time.monotonic()
        while not room.poll(0):
            if not keep_waiting(time.monotonic() - began):
                return
            room.poll(_WAIT_MILLISECONDS)
        with contextlib.suppress(BlockingIOError):  # another writer took the room
            rest = rest[os.write(descriptor, rest[: select.PIPE_BUF]) :]  # more might block


def excerpt(text: str) -> str:
    """`text` quoted for a message, and cut short if it is long."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
