"""A pipe to a process that may be slow to read, and must not hold up horovodrun."""

import os
import select
from typing import IO


class Outlet:
    """Keeps what does not fit yet. With no pipe, or a broken one, it drops everything."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        self._pipe = pipe
        self._unsent = b""
        if pipe is not None:
            os.set_blocking(pipe.fileno(), False)

    @property
    def is_open(self) -> bool:
        return self._pipe is not None

    def awaited(self) -> dict[int, int]:
        """The descriptor and event after which `send` can go on, if it has to."""
        return {self._pipe.fileno(): select.POLLOUT} if self._pipe and self._unsent else {}

    def send(self, data: bytes = b"") -> None:
        if self._pipe is None or not (data or self._unsent):
            return
        self._unsent += data
        try:
            self._unsent = self._unsent[os.write(self._pipe.fileno(), self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self.close()

    def close(self) -> None:
        if self._pipe is not None:
            self._pipe.close()
            self._pipe = None
