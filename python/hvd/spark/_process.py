"""A rank's process, which ends with the task that started it, as does all that it starts."""

import contextlib
import os
import selectors
import subprocess
from collections.abc import Mapping, Sequence

# A whole pipe, at the largest size that Linux allows by default.
_READ_BYTES = 1 << 20
# Spark ends a task with SIGKILL, so the task cannot clean up. But its pipes close.
_WATCHDOG = ["/bin/sh", "-c", "read _; kill -s KILL 0"]

Lines = list[tuple[str, bytes]]  # "stdout" or "stderr", and a line with its end


class RankProcess:
    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._watchdog = subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, preexec_fn=os.setpgrp)
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                preexec_fn=lambda: os.setpgid(0, self._watchdog.pid),
            )
        except BaseException:
            self._watchdog.communicate()
            raise
        self._pipes = selectors.PollSelector()
        self._unfinished = {"stdout": b"", "stderr": b""}
        for stream in self._unfinished:
            self._pipes.register(getattr(self._process, stream), selectors.EVENT_READ, stream)

    def status(self) -> int | None:
        """None while it runs, and negative for a signal."""
        return self._process.poll()

    def read(self, seconds: float) -> Lines:
        """The lines that are complete, after waiting at most `seconds` for output."""
        if not self._pipes.get_map():  # it is ending, or has only closed them
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            return []
        found: Lines = []
        for pipe, _ in self._pipes.select(seconds):
            if not (data := os.read(pipe.fd, _READ_BYTES)):
                self._pipes.unregister(pipe.fd)
            lines = (self._unfinished[pipe.data] + data).splitlines(keepends=True)
            is_open = lines and not lines[-1].endswith((b"\n", b"\r"))  # progress bars use \r
            self._unfinished[pipe.data] = lines.pop() if is_open else b""
            found += [(pipe.data, line) for line in lines]
        return found

    def end(self) -> Lines:
        """Kill whatever still runs, and return the last of the output."""
        self._watchdog.communicate()
        with self._process:
            self._process.kill()  # it may have left the group
            lines = self.read(0)
        return lines + [(stream, rest + b"\n") for stream, rest in self._unfinished.items() if rest]
