"""Starting the launcher, and making sure that nothing of it outlives us."""

import contextlib
import ctypes
import os
import secrets
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

_PR_SET_PDEATHSIG = 1
# A launcher that dies unasked leaves orphans, such as an ssh. This shows whose they were.
_MARK = "HVD_LAUNCH_ID"


class Tree:
    """A process and its descendants on this host."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], share_stdin: bool) -> None:
        prctl = ctypes.CDLL(None).prctl
        self._mark = secrets.token_hex(16)
        self.root = subprocess.Popen(
            command,
            env={**env, _MARK: self._mark},
            stdin=None if share_stdin and _may_read_stdin() else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Or it would get each Ctrl-C twice, from the terminal and from us, and skip the grace
            # that it gives the ranks.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        self._members: set[tuple[int, bytes]] = set()  # ids get reused, so with the start time

    def note_members(self) -> None:
        """Remember the descendants: once their parent has died, nothing leads to them."""
        children: dict[int, list[tuple[int, bytes]]] = {}
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            if status := _status(pid):
                children.setdefault(status[0], []).append((pid, status[1]))
                if f"{_MARK}={self._mark}".encode() in _environment(pid):
                    self._members.add((pid, status[1]))
        parents = [pid for pid, _ in self._living()]
        if self.root.poll() is None:
            parents.append(self.root.pid)
        while parents:
            found = children.pop(parents.pop(), [])
            self._members.update(found)
            parents += [pid for pid, _ in found]

    def kill(self) -> None:
        """End them all. On other hosts, the launcher's daemons notice and do the same."""
        self.note_members()
        self.root.kill()
        killed: set[tuple[int, bytes]] = set()
        while members := set(self._living()) - killed:
            for pid, _ in members:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            killed |= members
            self.note_members()  # one may have forked since we looked
        self.root.wait()

    def _living(self) -> list[tuple[int, bytes]]:
        return [(pid, born) for pid, born in self._members if born in _status(pid)]


def _status(pid: int) -> tuple[int, bytes] | tuple[()]:
    """A process's parent and its start time; nothing if it is gone."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return int(fields[1]), fields[19]
    except (OSError, IndexError):
        return ()


def _environment(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        return []


def _may_read_stdin() -> bool:
    """False in the background of a terminal, where reading would take the shell's input."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True
