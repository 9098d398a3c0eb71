"""How a rank's output and reports reach horovodrun: in frames, through its standard error.

That route is open wherever MPI works, whereas a port of horovodrun's may be behind a firewall. It
also keeps a rank's last words ahead of the report of its end.

A frame is a line of 512 bytes: a mark, an event, a rank, a body in base64, and padding. So nothing
that a command prints can pass for a report, and mpiexec has no odd bytes to alter. The size is
fixed because mpiexec mixes the ranks' streams wherever its reads happen to end. Each MPI reads
some multiple of 512 bytes, and so stops only between frames.
"""

import binascii
import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

FRAME_BYTES = 512

_MARK = b"\x1ehvd"
_HEADER_BYTES = len(_MARK) + 1 + 8
_BODY_BYTES = (FRAME_BYTES - _HEADER_BYTES - 1) // 4 * 3
_FRAME = re.compile(_MARK + rb"([OESAMPTWFXI])(\d{8})([A-Za-z0-9+/=]*) *\r?\n")


class Event(enum.Enum):
    STDOUT = b"O"
    STDERR = b"E"
    STARTED = b"S"  # under mpiexec, the body is the job's size
    ALIVE = b"A"
    IN_INIT = b"M"  # the command has called MPI_Init; under Open MPI that cannot be seen
    TOGGLED = b"P"  # the command has been paused, or resumed
    TAKEN = b"T"  # the body is how many more bytes of standard input the command has read
    WAITING = b"W"  # its command died of SIGTERM, and it leaves at SIGUSR1
    # The body is the exit code, a space and the host's name:
    FINISHED = b"F"
    FAILED = b"X"
    INTERRUPTED = b"I"  # it failed after a signal, so the fault lies elsewhere
    GONE = b"G"  # never sent: we have seen the rank's process end, and the body is its code


class Frame(NamedTuple):
    event: Event
    rank: int
    body: bytes

    def encode(self) -> bytes:
        """One frame, or several in a row if the body is long."""
        header = b"%b%b%08d" % (_MARK, self.event.value, self.rank)
        starts = range(0, len(self.body) or 1, _BODY_BYTES)
        pieces = (
            binascii.b2a_base64(self.body[n : n + _BODY_BYTES], newline=False) for n in starts
        )
        return b"".join((header + piece).ljust(FRAME_BYTES - 1) + b"\n" for piece in pieces)


class Decoder:
    """Parts one of mpiexec's streams into frames and other text, wherever our reads end."""

    def __init__(self, relays_output: bool) -> None:
        self._relays_output = relays_output
        self._held = b""

    def decode(self, data: bytes) -> Iterator[Frame | bytes]:
        """Take the stream's next bytes; none, at its end."""
        text, self._held = self._held + data, b""
        if data:
            cut = self._unfinished_from(text)
            text, self._held = text[:cut], text[cut:]
        position = 0
        for match in _FRAME.finditer(text):
            try:
                body = binascii.a2b_base64(match[3])
            except binascii.Error:
                continue
            end = match.start()
            if self._relays_output:  # then only a tag of mpiexec's can share a frame's line
                end = text.rfind(b"\n", position, end) + 1
            if end > position:
                yield text[position:end]
            yield Frame(Event(match[1]), int(match[2]), body)
            position = match.end()
        if position < len(text):
            yield text[position:]

    def _unfinished_from(self, text: bytes) -> int:
        """Where what may yet turn out to belong to a frame begins; or else the end."""
        line = text.rfind(b"\n") + 1
        if self._relays_output:
            return line
        mark = text.rfind(_MARK[:1], max(line, len(text) - FRAME_BYTES))
        is_frame = mark >= 0 and _MARK.startswith(text[mark : mark + len(_MARK)])
        return mark if is_frame else len(text)
