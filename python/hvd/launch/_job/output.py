"""The ranks' output: in whole, tagged lines on the console, and in a file for each rank."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from hvd.launch import _messages
from hvd.launch._rank import Decoder, Event, Frame
from hvd.launch._spec import JobSpec

# How long an unfinished line waits for its end. Shorter would let another rank's line cut into
# one `print`; longer would delay progress bars and prompts.
LINE_WAIT_SECONDS = 0.25


class Output:
    """Takes all that a launcher writes. Shows the text in it, and collects the `reports`."""

    def __init__(self, job: JobSpec, tag: str, is_relayed: bool) -> None:
        self.reports: list[Frame] = []
        # It takes "stdout" or "stderr", and what the console is to show there.
        self.write: Callable[[str, bytes], None] = _messages.write
        self._is_relayed = is_relayed
        self._streams = {
            event: _Stream(event.name.lower(), job, tag, lambda name, data: self.write(name, data))
            for event in (Event.STDOUT, Event.STDERR)
        }
        self._decoders: dict[tuple[Event, int | None], Decoder] = {}
        self._ranks: dict[int, int] = {}  # where frames bear another number

    @property
    def is_complete(self) -> bool:
        """Whether all could be written. As with `tee`, a full disk does not stop the job."""
        return all(stream.is_complete for stream in self._streams.values())

    def renumber(self, ranks: Mapping[int, int]) -> None:
        """From now on, frames that bear these numbers are of these ranks."""
        self._ranks |= ranks
        for stream in self._streams.values():
            stream.end()
            stream.make_files(max(ranks.values()) + 1, is_running=True)

    def receive(self, pipe: Event, data: bytes, source: int | None = None) -> None:
        """Take the next bytes of the STDOUT or STDERR of `source`; none, at its end."""
        decoder = self._decoders.pop((pipe, source), None) or Decoder(self._is_relayed)
        if data:
            self._decoders[pipe, source] = decoder
        texts: dict[tuple[Event, int | None], list[bytes]] = {}  # so that each is written once
        for piece in decoder.decode(data):
            if isinstance(piece, bytes):
                texts.setdefault((pipe, None), []).append(piece)
            elif piece.event in self._streams:
                writer = self._ranks.get(piece.rank, piece.rank)
                texts.setdefault((piece.event, writer), []).append(piece.body)
            else:
                self.reports.append(piece)
        for (stream, rank), pieces in texts.items():
            self._streams[stream].receive(rank, b"".join(pieces))

    def show_overdue(self) -> None:
        for stream in self._streams.values():
            stream.show_overdue()

    def end(self) -> None:
        for pipe, source in list(self._decoders):
            self.receive(pipe, b"", source)
        for stream in self._streams.values():
            stream.end()


class _Stream:
    """The job's "stdout" or its "stderr". In place of a rank, None stands for mpiexec or ssh."""

    def __init__(
        self, name: str, job: JobSpec, tag: str, write: Callable[[str, bytes], None]
    ) -> None:
        self.is_complete = True
        self._write_to_console = write
        self._name = name
        self._job = job
        self._tag = tag
        self._unfinished: dict[int | None, tuple[bytes, float]] = {}  # with the time it began
        self._open_on_console: set[int | None] = set()  # who is mid-line: at most one rank
        self._open_in_file: set[int | None] = set()
        self._files = 0
        self.make_files(job.size, is_running=job.is_restart)

    def make_files(self, size: int, is_running: bool) -> None:
        while self._job.output_folder is not None and self._files < size:
            file, self._files = self._file(self._files), self._files + 1
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.open("ab" if self._job.is_restart else "wb").close()
            except OSError as error:
                if not is_running:
                    raise
                self._note_loss(str(file), error)

    def receive(self, rank: int | None, text: bytes) -> None:
        now = time.monotonic()
        held, since = self._unfinished.pop(rank, (b"", now))
        lines, newline, rest = (held + text).rpartition(b"\n")
        if rest:
            self._unfinished[rank] = rest, now if newline else since
        self._show(rank, lines + newline)

    def show_overdue(self) -> None:
        """Show the unfinished lines that have waited long enough."""
        for rank, (text, since) in list(self._unfinished.items()):
            if time.monotonic() - since >= LINE_WAIT_SECONDS:
                del self._unfinished[rank]
                self._show(rank, text)

    def end(self) -> None:
        """Show all that is still held."""
        for rank, (text, _) in self._unfinished.items():
            self._show(rank, text)
        self._unfinished.clear()
        self._finish_line()

    def _finish_line(self) -> None:
        """Make sure that whatever reaches the console next starts a line."""
        if self._open_on_console:
            self._open_on_console.clear()
            self._write(b"\n")

    def _show(self, rank: int | None, text: bytes) -> None:
        if not text:
            return
        if rank not in self._open_on_console:
            self._finish_line()
        stamp = time.ctime() if self._job.timestamps and rank is not None else ""
        tag = "" if rank is None else self._tag.format(rank=rank, stream=self._name)
        self._write(_prefixed(text, stamp + tag, rank, self._open_on_console))
        if rank is not None and rank < self._files:
            # Opened each time, since a large job has more files than a process may keep open.
            try:
                with self._file(rank).open("ab") as file:
                    file.write(_prefixed(text, stamp and f"{stamp} ", rank, self._open_in_file))
            except OSError as error:
                self._note_loss(str(self._file(rank)), error)

    def _file(self, rank: int) -> Path:
        digits = len(str((self._job.first_size or self._job.size) - 1))
        folder = os.path.expanduser(self._job.output_folder or "")
        return Path(folder, f"rank.{rank:0{digits}}", self._name)

    def _write(self, data: bytes) -> None:
        try:
            self._write_to_console(self._name, data)
        except BrokenPipeError:
            raise
        except OSError as error:
            self._note_loss(self._name, error)

    def _note_loss(self, place: str, error: OSError) -> None:
        if self.is_complete:
            self.is_complete = False
            _messages.say(f"cannot write to {place}: {error.strerror}. The job goes on.")


def _prefixed(text: bytes, prefix: str, rank: int | None, mid_line: set[int | None]) -> bytes:
    """`text` with `prefix` wherever a line starts. Keeps `mid_line` up to date."""
    start = b"" if rank in mid_line else prefix.encode()
    if text.endswith(b"\n"):
        mid_line.discard(rank)
    else:
        mid_line.add(rank)
    return start + text[:-1].replace(b"\n", b"\n" + prefix.encode()) + text[-1:]
