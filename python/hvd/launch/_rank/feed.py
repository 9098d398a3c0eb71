"""Standard input on its last leg: from mpiexec to rank 0's command.

It comes in pieces, each behind its length. An empty one is the end, since Open MPI 5 may never pass
on that a pipe has closed.
"""

import fcntl
import math
import os
import select
import sys
import termios
import time

_READ_BYTES = 64 << 10
LENGTH_BYTES = 4
# No event says that a pipe has become empty. We look again after this share of the wait so far.
_WAIT_SHARE = 1 / 8
_LONGEST_WAIT_SECONDS = 0.25


def piece_of_input(data: bytes) -> bytes:
    return len(data).to_bytes(LENGTH_BYTES, "big") + data


class Feed:
    """Counts what the command really reads, so that horovodrun takes no more of its own input."""

    def __init__(self) -> None:
        self.for_command, writer = os.pipe()
        self._writer: int | None = writer
        os.set_blocking(writer, False)
        self._arrived = self._waiting = b""  # an unfinished piece; the rest of a whole one
        self._written = 0  # and not yet counted
        self._written_at = 0.0

    def awaited(self) -> dict[int, int]:
        """The descriptors and events after which `advance` has something to do."""
        if self._writer is not None and self._waiting:
            return {self._writer: select.POLLOUT}
        return {0: select.POLLIN}

    def wait_seconds(self) -> float:
        """When to call `advance` if there is no event."""
        if not self._written:
            return math.inf
        return min((time.monotonic() - self._written_at) * _WAIT_SHARE, _LONGEST_WAIT_SECONDS)

    def advance(self, has_arrived: bool) -> int | None:
        """Returns the bytes that the command has newly read, or None at the end of the input."""
        if has_arrived and not self._receive():
            self.close()
            return None
        if self._writer is None:
            return 0
        if self._waiting:
            try:
                length = os.write(self._writer, self._waiting)
            except BlockingIOError:
                return 0
            except BrokenPipeError:
                return self.close()
            self._written, self._waiting = self._written + length, self._waiting[length:]
            self._written_at = time.monotonic()
        if unread_bytes(self._writer):
            return 0
        count, self._written = self._written, 0
        return count

    def _receive(self) -> bool:
        """False at the end."""
        data = os.read(0, _READ_BYTES)
        self._arrived += data
        while len(self._arrived) >= LENGTH_BYTES:
            end = LENGTH_BYTES + int.from_bytes(self._arrived[:LENGTH_BYTES], "big")
            if end == LENGTH_BYTES:
                return False
            if end > len(self._arrived):
                break
            self._waiting, self._arrived = self._arrived[LENGTH_BYTES:end], self._arrived[end:]
        return bool(data)

    def close(self) -> int:
        """Returns the last count. What arrives from now on is dropped."""
        if self._writer is None:
            return 0
        count = max(self._written - unread_bytes(self._writer), 0)
        os.close(self._writer)
        self._writer, self._written = None, 0
        return count


def unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
