"""Standard input on its last leg: from mpiexec to rank 0's command."""

import contextlib
import fcntl
import os
import select
import sys
import termios

_READ_BYTES = 64 << 10


class Feed:
    """Counts what the command really reads, so that horovodrun takes no more of its own input."""

    def __init__(self) -> None:
        self.for_command, writer = os.pipe()
        self._writer: int | None = writer
        os.set_blocking(writer, False)
        # A pipe of one page is writable only when it is empty.
        with contextlib.suppress(OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1)
        self._waiting = b""
        self._written = 0  # since the last count

    def awaited(self) -> dict[int, int]:
        """The descriptor and event after which `advance` has something to do."""
        if self._writer is not None and (self._waiting or self._written):
            return {self._writer: select.POLLOUT}
        return {0: select.POLLIN}

    def advance(self, events: int) -> int | None:
        """Returns the bytes that the command has newly read, or None at the end of the input."""
        if 0 in self.awaited():
            self._waiting = os.read(0, _READ_BYTES)
            if not self._waiting:
                self.close()
                return None
        elif events & select.POLLERR:  # the command has closed its end
            return self.close()
        elif self._writer is not None:
            if not self._waiting:
                count, self._written = self._written, 0
                return count
            try:
                length = os.write(self._writer, self._waiting)
            except BrokenPipeError:
                return self.close()
            self._written, self._waiting = self._written + length, self._waiting[length:]
        return 0

    def close(self) -> int:
        """Returns the last count. What arrives from now on is dropped."""
        if self._writer is None:
            return 0
        count = max(self._written - unread_bytes(self._writer), 0)
        os.close(self._writer)
        self._writer = None
        return count


def unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
