"""Attending a running job: its output, its input, its reports, and the signals that we get."""

import contextlib
import select
import signal
import time
from collections.abc import Callable, Iterator

from hvd.launch import _messages
from hvd.launch._job import signals
from hvd.launch._job.launcher import STOP_SECONDS, Launcher
from hvd.launch._job.outcome import Ending, Outcome
from hvd.launch._job.output import LINE_WAIT_SECONDS
from hvd.launch._job.standard_input import Pump
from hvd.launch._job.steering import Steering
from hvd.launch._rank import GRACE_SECONDS, Event, Frame
from hvd.launch._spec import JobSpec

# After a failure, the time for other ranks to print their own errors.
ERROR_SECONDS = 1.0
# After the user's signal, the wait for a reader of our output that takes nothing, such as a pager.
_READER_SECONDS = 2.0
# Shorter than a scheduler's, which leaves time to remove the spare commits.
_ELASTIC_GRACE_SECONDS = 10.0


class Watch:
    """Does all but judge what the end of a rank means for the job.

    Signals go to the ranks. One that ends the job then goes to `on_ending`, while they may still
    run. Afterwards the caller must die of `Outcome.signal`.
    """

    def __init__(
        self,
        job: JobSpec,
        launcher: Launcher,
        owns_process: bool,
        on_ending: Callable[[int], None],
    ) -> None:
        self.outcome = Outcome(ranks={rank: rank for rank in range(job.size)})
        self.steering = Steering(launcher)
        self._launcher = launcher
        self._heartbeats = launcher.heartbeats
        self._owns_process = owns_process
        self._on_ending: Callable[[int], None] | None = on_ending
        self._grace_seconds = _ELASTIC_GRACE_SECONDS if job.first_size else GRACE_SECONDS
        self._waits_for_reader = True
        launcher.output.write = self._write

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        """If anything is raised within this, nothing is left running."""
        relay = signals.handled(self._on_signal, signals.for_job(self._owns_process))
        with contextlib.closing(self._launcher), relay:
            try:
                yield
                self._launcher.output.end()
            except BaseException:
                self._wind_up()
                raise
            if self.outcome.status:
                self._launcher.kill()
        self.outcome.has_started = self._heartbeats.has_started
        self.outcome.has_lost_output = not self._launcher.output.is_complete

    def advance(self, pump: Pump, alarm: int | None = None) -> list[Ending]:
        """Wait a moment at most, or until `alarm` can be read. Returns who has ended."""
        awaited = self._launcher.awaited() | ({} if alarm is None else {alarm: select.POLLIN})
        ready = self._listen(awaited | pump.awaited())
        self._launcher.advance(ready)
        output = self._launcher.output
        reports, output.reports = output.reports, []
        endings = [ending for report in reports if (ending := self._note(report, pump))]
        pump.advance(ready)
        output.show_overdue()
        self.steering.advance()
        if self.outcome.signal is not None and self._on_ending is not None:
            on_ending, self._on_ending = self._on_ending, None
            on_ending(self.outcome.signal)
        return endings

    def fail(self, status: int, cause: str, delay: float = 0) -> None:
        """End the job after `delay`, unless it is ending already."""
        if self.outcome.status == 0:
            self.outcome.status, self.outcome.cause = status, cause
            self.steering.stop_within(delay)

    def _listen(self, awaited: dict[int, int]) -> set[int]:
        began, poll = time.monotonic(), select.poll()
        for descriptor, events in awaited.items():
            poll.register(descriptor, events)
        ready = {descriptor for descriptor, _ in poll.poll(1000 * LINE_WAIT_SECONDS)}
        self._heartbeats.advance(min(time.monotonic() - began, 2 * LINE_WAIT_SECONDS))
        return ready

    def _note(self, report: Frame, pump: Pump) -> Ending | None:
        event, number, body = report
        if event is Event.STARTED:
            self._heartbeats.note_started(number, int(body) if body else None)
            pump.note_started(number)
        elif event is Event.ALIVE:
            self._heartbeats.note_alive(number)
        elif event is Event.IN_INIT:
            self._heartbeats.note_in_init(number)
        elif event is Event.TOGGLED:
            self.steering.pause.note_toggled(number)
        elif event is Event.TAKEN:
            pump.note_taken(int(body))
        elif event is Event.WAITING:
            self._heartbeats.note_lingering()
            if self.outcome.signal is None:  # then the others have had none
                self.steering.stop_within(ERROR_SECONDS)
        elif event is not Event.GONE or self._heartbeats.is_awaited(number):
            self._heartbeats.note_ended(number, succeeded=event is Event.FINISHED)
            pump.note_ended(number)
            if event is Event.INTERRUPTED and (self.outcome.signal or self._launcher.is_fragile):
                self.steering.abort_within(self._grace_seconds)  # the others may wait for it
            code, _, host = body.decode(errors="replace").partition(" ")
            return Ending(number, event, int(code), host or self._heartbeats.hosts[number])
        return None

    def _wind_up(self) -> None:
        self._launcher.output.write = lambda *_: None
        deadline = time.monotonic() + STOP_SECONDS
        with contextlib.suppress(KeyboardInterrupt):
            self._launcher.stop()
            while self._launcher.is_running and time.monotonic() < deadline:
                self._launcher.advance(self._listen(self._launcher.awaited()))
        self._launcher.kill()

    def _write(self, name: str, data: bytes) -> None:
        try:
            _messages.write(name, data, self._keep_waiting)
        except BrokenPipeError:
            if self.outcome.signal is None and not self._owns_process:
                raise
            if self.outcome.signal is None:  # else Ctrl-C ended the reader too, and ranks may save
                self._on_signal(signal.SIGPIPE, None)

    def _keep_waiting(self, seconds: float) -> bool:
        if seconds > LINE_WAIT_SECONDS:
            self.steering.advance(is_listening=False)
        if self.outcome.signal is not None and seconds > _READER_SECONDS:
            self._waits_for_reader = False
        return self._waits_for_reader

    def _on_signal(self, number: int, _: object) -> None:
        self.steering.on_signal(number)
        if (ending := self.steering.ending_signal) is not None:
            self.outcome.status, self.outcome.signal = self.outcome.status or 128 + ending, ending
