"""Standard input on its way to rank 0, of which the job takes only what that rank reads.

mpiexec would read all that there is, which robs a `while read` loop, and MPICH then fails a rank
that lags. So it gets one piece at a time. The piece stays in our input until rank 0 has read it.
"""

import contextlib
import ctypes
import errno
import os
import re
import select
import stat
from collections.abc import Collection

from hvd.launch._job.outlet import Outlet
from hvd.launch._mpi import Family
from hvd.launch._rank import piece_of_input
from hvd.launch._spec import JobSpec

_PIECE_BYTES = 32 << 10  # MPICH needs room for all of it in a pipe, however it splits it
_SMALL_PIECE_BYTES = 4000  # Open MPI 5 loses larger ones on the way to another host
_REPLAY_BYTES = 64 << 20  # a longer stream is data to train on, and goes on after a restart
_SPLICE_F_NONBLOCK = 2
_DIVERSION = re.compile(r"--?stdin(=.*)?|-s")


def is_diverted(job: JobSpec) -> bool:
    """Whether the user has told mpiexec which ranks get the input."""
    return any(map(_DIVERSION.fullmatch, job.mpi_arguments))


def piece_bytes(job: JobSpec, family: Family) -> int:
    is_small = family is Family.OPEN_MPI and not job.placement[0].is_local
    return _SMALL_PIECE_BYTES if is_small else _PIECE_BYTES


class Source:
    """Our standard input. Files and pipes can be looked into; the rest must be read ahead."""

    def __init__(self, may_rewind: bool) -> None:
        mode = os.fstat(0).st_mode
        self._start = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
        self._is_pipe = stat.S_ISFIFO(mode)
        self._is_terminal = os.isatty(0)
        self.ahead = bytearray()  # read by us, and not yet by rank 0
        is_kept = may_rewind and self._start is None and not self._is_terminal
        self._taken = bytearray() if is_kept else None

    @property
    def is_ours(self) -> bool:
        """False in the background of a terminal, where the input is the shell's."""
        with contextlib.suppress(OSError):
            return not self._is_terminal or os.tcgetpgrp(0) == os.getpgrp()
        return True

    def peek(self) -> bytes:
        """The next piece, which is empty at the end. May raise BlockingIOError."""
        try:
            if self._start is not None:
                return os.pread(0, _PIECE_BYTES, os.lseek(0, 0, os.SEEK_CUR))
            if not self.ahead:
                if self._is_pipe and (piece := _peek_into_pipe()):
                    return piece
                self.ahead += _read(_PIECE_BYTES)
        except OSError as error:
            # nohup leaves an input that cannot be read, and so does a terminal that has hung up.
            if error.errno not in (errno.EBADF, errno.EISDIR) and not (
                self._is_terminal and error.errno == errno.EIO
            ):
                raise
        return bytes(self.ahead[:_PIECE_BYTES])

    def take(self, count: int) -> None:
        if self._start is not None:
            os.lseek(0, count, os.SEEK_CUR)
            return
        if not self.ahead:
            with contextlib.suppress(BlockingIOError):  # another reader was faster
                self.ahead += _read(count)
        if self._taken is not None:
            self._taken += self.ahead[:count]
            self._taken = self._taken if len(self._taken) <= _REPLAY_BYTES else None
        del self.ahead[:count]

    def rewind(self) -> None:
        """An elastic job's script starts again from its top, and so does its input."""
        if self._start is not None:
            os.lseek(0, self._start, os.SEEK_SET)
        elif self._taken is not None:
            self.ahead[:0], self._taken = self._taken, bytearray()


class Pump:
    """Moves `source` into `outlet`, for the process whose frames bear the number `reader`."""

    def __init__(
        self, source: Source | None, outlet: Outlet, reader: int, piece_bytes: int = _PIECE_BYTES
    ) -> None:
        self._source = source
        self._outlet = outlet
        self._reader = reader
        self._piece_bytes = piece_bytes
        self._has_reader = self._has_ended = False
        self._unread = 0  # by the reader, of the last piece

    def awaited(self) -> dict[int, int]:
        """The descriptor and event after which `advance` has something to do, if there is one."""
        return {0: select.POLLIN} if self._wants_piece() else {}

    def advance(self, ready: Collection[int]) -> None:
        if self._source is None or not (0 in ready or self._source.ahead):
            return
        if self._wants_piece():
            with contextlib.suppress(BlockingIOError):
                piece = self._source.peek()[: self._piece_bytes]
                self._unread, self._has_ended = len(piece), not piece
                self._outlet.send(piece_of_input(piece))

    def note_started(self, number: int) -> None:
        if number == self._reader:
            self._has_reader = True
            if self._source is None:
                self.note_ended(number)

    def note_taken(self, count: int) -> None:
        if self._source is not None:
            self._source.take(count)
            self._unread -= count

    def note_ended(self, number: int) -> None:
        if number == self._reader and not self._has_ended:
            self._has_ended = True
            self._outlet.send(piece_of_input(b""))

    def _wants_piece(self) -> bool:
        is_due = self._has_reader and self._outlet.is_open and not (self._has_ended or self._unread)
        return is_due and self._source is not None and self._source.is_ours


def _read(count: int) -> bytes:
    """Never blocks, and leaves the descriptor's mode alone, which others share."""
    if not select.select([0], [], [], 0)[0]:
        raise BlockingIOError
    return os.read(0, count)


def _peek_into_pipe() -> bytes:
    """What tee(2) can copy; nothing at the end, or where a sandbox lacks that call."""
    reader, writer = os.pipe()
    with open(reader, "rb") as copy:
        ctypes.CDLL(None).tee(0, writer, ctypes.c_size_t(_PIECE_BYTES), _SPLICE_F_NONBLOCK)
        os.close(writer)
        return copy.read()
