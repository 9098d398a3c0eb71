"""Watching a rank's command, and passing on to horovodrun what it writes and how it fares."""

import contextlib
import fcntl
import math
import os
import select
import signal
import sys
import termios
import time

from hvd.launch._rank.endings import ENDING_SIGNALS, USER_SIGNALS
from hvd.launch._rank.frames import Event, Frame
from hvd.launch._rank.pmi import Detour

_BEATS_PER_SILENCE = 6  # so that no host counts as lost for a few late reports
_READ_BYTES = 64 << 10  # all that a pipe holds
_READING_SECONDS = 1.0  # ample on a busy host; longer would delay an abort that nobody reads
_LONGEST_WAIT_SECONDS = 86_400  # `poll` refuses a wait of a month


class Relay:
    """Blocks while horovodrun does not read, which in turn holds up the command."""

    def __init__(self, rank: int, silence_seconds: float) -> None:
        self._rank = rank
        self._beat_seconds = silence_seconds / _BEATS_PER_SILENCE
        self._outputs: dict[int, Event] = {}  # by descriptor, while they are open
        self._detour: Detour | None = None
        self._signals: set[int] = set()
        self._wakeups, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        # Launchers signal the whole process group, so the command gets each of these by itself.
        for number in (*ENDING_SIGNALS, *USER_SIGNALS, signal.SIGCHLD):
            signal.signal(number, lambda number, _: self._signals.add(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        self._poll = select.poll()
        self._poll.register(self._wakeups, select.POLLIN)
        self._poll.register(2, select.POLLERR | select.POLLHUP)

    def open(self) -> dict[int, int]:
        """Descriptors for the command, by the numbers that it must know them by."""
        given = {}
        for number, event in ((1, Event.STDOUT), (2, Event.STDERR)):
            reader, given[number] = _terminal_or_pipe() if number == 1 else os.pipe()
            self._outputs[reader] = event
            self._poll.register(reader, select.POLLIN)
        self._detour = detour = Detour.if_needed()
        if detour is not None:
            given[detour.launcher] = detour.for_command
            self._poll.register(detour.command, select.POLLIN)
            self._poll.register(detour.launcher, select.POLLIN)
        return given

    def send(self, event: Event, body: bytes = b"") -> None:
        with contextlib.suppress(OSError):  # the next wait finds out why
            rest = memoryview(Frame(event, self._rank, body).encode())
            while rest:
                try:
                    rest = rest[os.write(2, rest) :]
                except BlockingIOError:  # the command may share the descriptor, and its mode
                    select.select([], [2], [])

    def watch(self, child: int) -> int:
        """Relay until `child` ends. Returns its exit code, which is negative for a signal."""
        beat_at = time.monotonic() + self._beat_seconds
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            self._pass_on(beat_at - time.monotonic())
            if time.monotonic() >= beat_at:
                self.send(Event.ALIVE)
                beat_at = time.monotonic() + self._beat_seconds
        return os.waitstatus_to_exitcode(ended[1])

    def finish(self, code: int) -> None:
        """Report the command's end, and relay the rest of its output."""
        self._pass_on(0)
        fate = b"%d %b" % (code, os.fsencode(os.uname().nodename))
        if code == 0:
            self.send(Event.FINISHED, fate)
            while self._outputs:  # what the command left running, such as a `tee`, may say more
                self._pass_on(math.inf)
            return
        is_own_fault = self._signals.isdisjoint(ENDING_SIGNALS)
        self.send(Event.FAILED if is_own_fault else Event.INTERRUPTED, fate)
        _signal_group(signal.SIGTERM)  # what the command left running, such as data loaders
        while self._pass_on(0):
            pass

    def _pass_on(self, seconds: float) -> bool:
        """Wait up to `seconds` for something to relay, or for a signal. False if neither came."""
        ready = dict(self._poll.poll(1000 * min(max(seconds, 0), _LONGEST_WAIT_SECONDS)))
        if 2 in ready:
            # A launcher that is killed cannot end its ranks. But its end of this pipe closes.
            _signal_group(signal.SIGKILL)
            sys.exit(1)
        if self._wakeups in ready:
            os.read(self._wakeups, _READ_BYTES)
        # Looked at anew, so that nothing is missed that was written before a request in `ready`.
        for reader in select.select(list(self._outputs), [], [], 0)[0]:
            self._pass_on_output(reader)
        if self._detour is not None:
            for source in ready.keys() & {self._detour.command, self._detour.launcher}:
                _await_reading()
                if not self._detour.pass_on(source):
                    self._poll.unregister(source)
        return bool(ready)

    def _pass_on_output(self, reader: int) -> None:
        try:
            data = os.read(reader, _READ_BYTES)
        except OSError:  # which is how a terminal ends
            data = b""
        if data:
            self.send(self._outputs[reader], data)
        else:
            self._poll.unregister(reader)
            del self._outputs[reader]


def _await_reading() -> None:
    """Give mpiexec a moment to take the frames that we have sent."""
    deadline = time.monotonic() + _READING_SECONDS
    with contextlib.suppress(OSError):
        while any(fcntl.ioctl(2, termios.FIONREAD, bytes(4))) and time.monotonic() < deadline:
            time.sleep(0.001)


def _terminal_or_pipe() -> tuple[int, int]:
    """Open MPI gives a terminal, to which programs write a line at a time, and progress bars."""
    with contextlib.suppress(termios.error, OSError):  # we have none, or the host has no more
        modes = termios.tcgetattr(1)
        reader, writer = os.openpty()
        termios.tcsetattr(writer, termios.TCSANOW, modes)
        return reader, writer
    return os.pipe()


def _signal_group(number: int) -> None:
    if os.getpgrp() == os.getpid():  # or the group holds more than this rank
        os.killpg(0, number)
