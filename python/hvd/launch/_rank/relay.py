"""Watching a rank's command, and passing on to horovodrun what it writes and how it fares."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import termios
import time
from collections.abc import Callable

from hvd.launch._rank.command import Command
from hvd.launch._rank.endings import GRACE_SECONDS
from hvd.launch._rank.feed import Feed, unread_bytes
from hvd.launch._rank.frames import Event, Frame
from hvd.launch._rank.pmi import Detour

_BEATS_PER_SILENCE = 6  # so that no host counts as lost for a few late reports
_READ_BYTES = 64 << 10  # all that a pipe holds
_READING_SECONDS = 1.0  # ample on a busy host; longer would delay an abort that nobody reads
_LONGEST_WAIT_SECONDS = 86_400  # `poll` refuses a wait of a month
# For what the command leaves running. Shorter would cut off a `tee`; a server costs all of it.
_LEFTOVER_SECONDS = 2.0
_POLL_SECONDS = 0.05  # no signal tells of the end of a process that is not our child


class Relay:
    """Blocks while horovodrun does not read, which in turn holds up the command."""

    def __init__(self, rank: int, silence_seconds: float, lingers: bool) -> None:
        """It `lingers` where its exit would end the other ranks."""
        self._rank = rank
        self._beat_seconds = silence_seconds / _BEATS_PER_SILENCE
        self._lingers = lingers
        self._outputs: dict[int, Event] = {}  # by descriptor, while they are open
        self._requests: set[int] = set()  # the detour's, likewise
        self._detour: Detour | None = None
        self._feed: Feed | None = None  # until the input ends
        self._wakeups, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)

    def open(self, relays_output: bool, relays_input: bool, has_input: bool) -> dict[int, int]:
        """Descriptors for the command, by the numbers that it must know them by."""
        given = {}
        if relays_input and has_input:
            self._feed = Feed()
            given[0] = self._feed.for_command
        elif relays_input:  # MPICH gives a pipe that never ends
            given[0] = os.open(os.devnull, os.O_RDONLY)
        if relays_output:
            for number, event in ((1, Event.STDOUT), (2, Event.STDERR)):
                reader, given[number] = _terminal_or_pipe() if number == 1 else os.pipe()
                self._outputs[reader] = event
            self._detour = detour = Detour.if_needed()
            if detour is not None:
                given[detour.launcher] = detour.for_command
                self._requests = {detour.command, detour.launcher}
        return given

    def send(self, event: Event, body: bytes = b"") -> None:
        with contextlib.suppress(OSError):  # the next wait finds out why
            rest = memoryview(Frame(event, self._rank, body).encode())
            while rest:
                try:
                    rest = rest[os.write(2, rest) :]
                except BlockingIOError:  # the command may share the descriptor, and its mode
                    select.select([], [2], [])

    def send_end(self, event: Event, code: int) -> None:
        self.send(event, b"%d %b" % (code, os.fsencode(os.uname().nodename)))

    def await_end_of_input(self, seconds: float = _LEFTOVER_SECONDS) -> None:
        """MPICH fails a job if input comes for a rank that has left. Our last report ends it."""
        self._pass_on_while(lambda: self._feed, seconds)

    def watch(self, command: Command) -> int:
        """Relay until `command` ends. Returns its exit code, which is negative for a signal."""
        beat_at, toggles = time.monotonic() + self._beat_seconds, 0
        while (code := command.poll()) is None:
            self._pass_on(_POLL_SECONDS if command.is_interrupted else beat_at - time.monotonic())
            if toggles < command.signals.count(signal.SIGTSTP):
                toggles += 1
                self.send(Event.TOGGLED)
            if time.monotonic() >= beat_at:
                self.send(Event.ALIVE)
                beat_at = time.monotonic() + self._beat_seconds
        self._pass_on(0)
        if self._feed is not None:
            self._send_taken(self._feed.close())
        if code == 0:
            self.send_end(Event.FINISHED, code)
        else:
            self.send_end(Event.INTERRUPTED if command.is_interrupted else Event.FAILED, code)
        self._finish(command, code)
        return code

    def _finish(self, command: Command, code: int) -> None:
        if code != 0 or command.is_interrupted or command.is_restarting:
            command.signal_group(signal.SIGTERM)  # what it left running, such as data loaders
            self._pass_on_while(lambda: self._outputs or command.members(), _LEFTOVER_SECONDS)
        else:
            command.disown()
            self._pass_on_while(lambda: self._outputs, _LEFTOVER_SECONDS)
            if self._outputs:
                self.send(Event.STDERR, b"what this rank left running goes on, but is not shown\n")
            for reader in self._outputs:
                _keep_reading(reader)
        self.await_end_of_input(GRACE_SECONDS if code == 0 else _LEFTOVER_SECONDS)
        if code != 0 and self._lingers and command.is_terminated:
            # At our exit, mpiexec would kill the ranks that caught the signal to save their work.
            since = len(command.signals)
            self.send(Event.WAITING)
            self._pass_on_while(
                lambda: signal.SIGUSR1 not in command.signals[since:], GRACE_SECONDS
            )

    def _pass_on_while(self, condition: Callable[[], object], seconds: float) -> None:
        """Time in which we are held up does not count, so no last words are lost to that."""
        while seconds > 0 and condition():
            began = time.monotonic()
            self._pass_on(_POLL_SECONDS)
            seconds -= min(time.monotonic() - began, _POLL_SECONDS)

    def _pass_on(self, seconds: float) -> None:
        """Wait up to `seconds` for something to relay, or for a signal."""
        feeding: dict[int, int] = {}
        if self._feed is not None:
            feeding, seconds = self._feed.awaited(), min(seconds, self._feed.wait_seconds())
        readers = dict.fromkeys([self._wakeups, *self._outputs, *self._requests], select.POLLIN)
        poll = select.poll()
        for descriptor, events in {2: 0, **readers, **feeding}.items():
            poll.register(descriptor, events)
        ready = dict(poll.poll(1000 * min(max(seconds, 0), _LONGEST_WAIT_SECONDS)))
        if 2 in ready:
            # A launcher that is killed cannot end its ranks. But its end of this pipe closes.
            sys.exit(1)
        if self._wakeups in ready:
            os.read(self._wakeups, _READ_BYTES)
        # Looked at anew, so that nothing is missed that was written before a request in `ready`.
        for reader in select.select(list(self._outputs), [], [], 0)[0]:
            self._pass_on_output(reader)
        for source in ready.keys() & self._requests:
            self._pass_on_request(source)
        if self._feed is None or (count := self._feed.advance(0 in ready)) is None:
            self._feed = None
        else:
            self._send_taken(count)

    def _pass_on_request(self, source: int) -> None:
        assert self._detour
        _await_reading()
        was_used = self._detour.is_used
        if not self._detour.pass_on(source):
            self._requests.remove(source)
        if self._detour.is_used and not was_used:
            self.send(Event.IN_INIT)

    def _send_taken(self, count: int) -> None:
        if count:
            self.send(Event.TAKEN, b"%d" % count)

    def _pass_on_output(self, reader: int) -> None:
        try:
            data = os.read(reader, _READ_BYTES)
        except OSError:  # which is how a terminal ends
            data = b""
        if data:
            self.send(self._outputs[reader], data)
        else:
            del self._outputs[reader]


def _await_reading() -> None:
    """Give mpiexec a moment to take the frames that we have sent."""
    deadline = time.monotonic() + _READING_SECONDS
    with contextlib.suppress(OSError):
        while unread_bytes(2) and time.monotonic() < deadline:
            time.sleep(0.001)


def _terminal_or_pipe() -> tuple[int, int]:
    """Open MPI gives a terminal, to which programs write a line at a time, and progress bars."""
    with contextlib.suppress(termios.error, OSError):  # we have none, or the host has no more
        modes = termios.tcgetattr(1)
        reader, writer = os.openpty()
        termios.tcsetattr(writer, termios.TCSANOW, modes)
        return reader, writer
    return os.pipe()


def _keep_reading(reader: int) -> None:
    """Have it read to its end after we have gone, or its writers would die of a broken pipe."""
    with contextlib.suppress(OSError):
        nowhere = subprocess.DEVNULL
        subprocess.Popen(
            "cat", stdin=reader, stdout=nowhere, stderr=nowhere, start_new_session=True
        )
