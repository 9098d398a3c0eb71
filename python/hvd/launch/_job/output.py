"""The ranks' output: in whole, tagged lines on the console, and in a file for each rank."""

import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from hvd.launch._mpi import Splitter, Tags
from hvd.launch._rank import REPORT
from hvd.launch._spec import Job

# How long an unfinished line waits for its end. Shorter would let another rank's line cut into
# one `print`; longer would delay progress bars and prompts.
PATIENCE_SECONDS = 0.25

_GLOO_TAG = "[{rank}]<{stream}>:"
_REPORT_START = REPORT.encode()
_REPORT = re.compile(re.escape(_REPORT_START) + rb"(\w+) (-?\d+) (.*)\n")

OnReport = Callable[[int, str, int, str], None]  # the rank, then what `_rank.py` reported


class Stream:
    """The job's "stdout" or its "stderr"."""

    def __init__(self, name: str, job: Job, tags: Tags, on_report: OnReport) -> None:
        self._name = name
        self._job = job
        self._tag = _GLOO_TAG if job.as_gloo else tags.shown
        self._splitter = Splitter(tags)
        self._on_report = on_report
        self._unfinished: dict[int | None, tuple[bytes, float]] = {}  # with the time it began
        self._open_on_console: set[int | None] = set()  # who is mid-line: at most one rank
        self._open_in_file: set[int | None] = set()
        if job.output_folder is not None:
            for rank in range(job.size):
                self._file(rank).parent.mkdir(parents=True, exist_ok=True)
                self._file(rank).open("ab" if job.is_restart else "wb").close()

    def receive(self, data: bytes) -> None:
        """Take the launcher's next bytes; none, at the end."""
        now = time.monotonic()
        pieces: dict[int | None, list[bytes]] = {}
        for rank, piece in self._splitter.split(data):
            pieces.setdefault(rank, []).append(piece)
        for rank, fresh in pieces.items():
            held, since = self._unfinished.pop(rank, (b"", now))
            lines, newline, rest = b"".join([held, *fresh]).rpartition(b"\n")
            if rest:
                self._unfinished[rank] = rest, now if newline else since
            self._show(rank, _REPORT.sub(b"", lines + newline))
            for event, number, host in _REPORT.findall(lines + newline):
                self._on_report(rank or 0, event.decode(), int(number), host.decode())
        if not data:
            self._end()

    def show_overdue(self) -> None:
        """Show the unfinished lines that have waited long enough."""
        for rank, (text, since) in list(self._unfinished.items()):
            if time.monotonic() - since >= PATIENCE_SECONDS and _REPORT_START not in text:
                del self._unfinished[rank]
                self._show(rank, text)

    def _finish_line(self) -> None:
        """Make sure that whatever reaches the console next starts a line."""
        if self._open_on_console:
            self._open_on_console.clear()
            self._write(b"\n")

    def _end(self) -> None:
        for rank, (text, _) in self._unfinished.items():
            self._show(rank, text)
        self._unfinished.clear()
        self._finish_line()

    def _show(self, rank: int | None, text: bytes) -> None:
        if not text:
            return
        if rank not in self._open_on_console:
            self._finish_line()
        stamp = time.ctime() if self._job.timestamps and rank is not None else ""
        tag = "" if rank is None else self._tag.format(rank=rank, stream=self._name)
        self._write(_prefixed(text, stamp + tag, rank, self._open_on_console))
        if self._job.output_folder is not None and rank is not None and rank < self._job.size:
            # Opened each time, since a large job has more files than a process may keep open.
            with self._file(rank).open("ab") as file:
                file.write(_prefixed(text, stamp and f"{stamp} ", rank, self._open_in_file))

    def _file(self, rank: int) -> Path:
        digits = len(str((self._job.first_size or self._job.size) - 1))
        return Path(self._job.output_folder or "", f"rank.{rank:0{digits}}", self._name)

    def _write(self, data: bytes) -> None:
        console = getattr(sys, self._name)
        if console is None:
            return
        console.flush()
        if hasattr(console, "buffer"):
            console.buffer.write(data)
        else:  # as in a notebook
            console.write(data.decode(errors="replace"))
        console.flush()


def _prefixed(text: bytes, prefix: str, rank: int | None, mid_line: set[int | None]) -> bytes:
    """`text` with `prefix` wherever a line starts. Keeps `mid_line` up to date."""
    start = b"" if rank in mid_line else prefix.encode()
    if text.endswith(b"\n"):
        mid_line.discard(rank)
    else:
        mid_line.add(rank)
    return start + text[:-1].replace(b"\n", b"\n" + prefix.encode()) + text[-1:]
