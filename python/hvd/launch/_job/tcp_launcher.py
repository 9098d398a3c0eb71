"""A job's ranks without MPI: a process of ours for each, which on another host is behind an ssh."""

import contextlib
import os
import resource
import select
import shlex
import shutil
import signal
import subprocess
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from hvd.launch import _rank, _shell
from hvd.launch._hosts import Host
from hvd.launch._job.heartbeats import HeartbeatMonitor
from hvd.launch._job.outlet import Outlet
from hvd.launch._job.output import Output
from hvd.launch._job.processes import MARK, Tree
from hvd.launch._messages import say
from hvd.launch._rank import Event, Frame
from hvd.launch._spec import GLOO_TAG, JobSpec

_LOGINS_AT_ONCE = 8  # on one host: past 10, sshd drops some by default
_DESCRIPTORS_EACH = 8  # two pipes, its connections, and some to spare
_EXIT_SECONDS = 0.05  # from the end of a process's output to its own, of which no event tells
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGTSTP, *_rank.USER_SIGNALS)


@dataclass
class _Process:
    host: Host
    briefing: _rank.Briefing
    popen: "subprocess.Popen[bytes] | None" = None  # until its turn to log in
    line: Outlet | None = None
    pipe: int | None = None  # of its output, until that ends


class TcpLauncher:
    """A `Launcher`, to which processes can be added at any time. The first gets the input."""

    is_fragile = False

    def __init__(self, job: JobSpec) -> None:
        _shell.ssh_options(job)
        if job.verbose:
            say("using TCP")
        self.heartbeats = HeartbeatMonitor(job, is_heard=True)
        self.output = Output(job, GLOO_TAG, is_relayed=True)
        self.input = Outlet(None)
        self._job = job
        self._env = _shell.environment(job)
        self._env.pop(MARK, None)
        self._orders = _rank.Orders(
            job.command,
            os.environ.get("PATH", os.defpath),
            job.size,
            gloo_placement=(),
            torch_placement=(),
            silence_seconds=job.silence_seconds,
            relays_output=True,
            relays_input=True,
            carriers=[(number, number) for number in _SIGNALS],
        )
        self._tree = Tree()
        self._processes: dict[int, _Process] = {}
        self._has_reader = False

    @property
    def is_running(self) -> bool:
        return bool(self._processes)

    def has(self, number: int) -> bool:
        return number in self._processes

    def add(self, number: int, name: str, variables: Mapping[str, str]) -> None:
        """Start the command on the host `name`. Its frames will bear `number`."""
        host, env = Host(name, 1), self._env
        if not host.is_local:
            if not shutil.which("ssh"):
                raise RuntimeError(f"cannot reach {name}, since no ssh is on PATH. Install one.")
            env = {key: value for key, value in env.items() if not _shell.KEPT_BACK.fullmatch(key)}
        has_input, self._has_reader = not self._has_reader, True
        briefing = _rank.Briefing(
            self._orders, number, has_input, os.getcwd(), {**env, **variables}
        )
        self._processes[number] = process = _Process(host, briefing)
        _allow_descriptors(_DESCRIPTORS_EACH * len(self._processes))
        self.heartbeats.expect(number, name, is_timed=not host.is_local)
        if has_input or host.is_local:
            self._start(process)
        else:
            self._start_due()

    def remove(self, number: int) -> None:
        """Kill it, and hear no more of it. Behind an ssh, it dies once it finds its line closed."""
        if (process := self._processes.pop(number, None)) is None:
            return
        self.heartbeats.forget(number)
        if process.popen is not None and process.line is not None:
            with process.popen:
                process.line.close()
                if process.popen.poll() is None:
                    os.killpg(process.popen.pid, signal.SIGKILL)
            self.output.receive(Event.STDERR, b"", source=number)

    def awaited(self) -> dict[int, int]:
        events: dict[int, int] = {}
        for process in self._processes.values():
            if process.pipe is not None and process.line is not None:
                events |= {process.pipe: select.POLLIN, **process.line.awaited()}
        return events

    def advance(self, ready: Collection[int]) -> None:
        for number, process in list(self._processes.items()):
            if process.popen is None or process.line is None:
                continue
            process.line.send()
            if process.pipe in ready:
                self._read(process)
            # Its pipe may stay open, as in the hands of ssh's ControlPersist.
            if (code := process.popen.poll()) is not None and not self._read(process):
                self.output.reports.append(Frame(Event.GONE, number, b"%d" % code))
                self.output.receive(Event.STDERR, b"", source=number)
                with process.popen:
                    process.line.close()
                del self._processes[number]
        self._start_due()

    def carry(self, number: int) -> None:
        for process in self._processes.values():
            if process.line is not None:
                process.line.send(_rank.piece_for_signal(number))

    def end_by(self, number: int) -> None:
        for unstarted in self.heartbeats.unstarted:
            self.remove(unstarted)
        self.carry(number)

    def stop(self) -> None:
        self.end_by(signal.SIGTERM)

    def abort(self) -> None:
        for number in list(self._processes):
            self.remove(number)

    def kill(self) -> None:
        self._tree.kill()
        self.abort()

    def close(self) -> None:
        self.abort()

    def _start_due(self) -> None:
        unstarted = [self._processes[n] for n in self.heartbeats.unstarted if n in self._processes]
        logins = Counter(process.host for process in unstarted if process.popen is not None)
        for process in unstarted:
            if process.popen is None and logins[process.host] < _LOGINS_AT_ONCE:
                logins[process.host] += 1
                self._start(process)

    def _start(self, process: _Process) -> None:
        command = _rank.PROGRAM
        if not process.host.is_local:
            command = _shell.through_ssh(self._job, process.host.name, command)
        if self._job.verbose:
            say(shlex.join(command))
        process.popen = popen = self._tree.start(
            command, os.environ, subprocess.PIPE, subprocess.STDOUT, death_signal=signal.SIGKILL
        )
        assert popen.stdout
        process.line, process.pipe = Outlet(popen.stdin), popen.stdout.fileno()
        os.set_blocking(process.pipe, False)
        process.line.send(process.briefing.encode())
        if process.briefing.has_input:
            self.input = process.line

    def _read(self, process: _Process) -> bool:
        """Whether it had written anything."""
        if process.pipe is None or process.popen is None:
            return False
        try:
            data = os.read(process.pipe, 1 << 20)
        except BlockingIOError:
            return False
        if data:
            self.output.receive(Event.STDERR, data, source=process.briefing.number)
        else:
            process.pipe = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(_EXIT_SECONDS)
        return bool(data)


def _allow_descriptors(count: int) -> None:
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * count, most), most))
