"""Starting processes, and making sure that nothing of them outlives us."""

import contextlib
import ctypes
import secrets
import signal
import subprocess
from collections.abc import Mapping, Sequence

import psutil

_PR_SET_PDEATHSIG = 1
# A launcher that dies unasked leaves orphans, such as an ssh. This shows whose they were.
MARK = "HVD_LAUNCH_ID"


class Tree:
    """Some processes, and their descendants on this host."""

    def __init__(self) -> None:
        self._mark = secrets.token_hex(16)
        self._roots: list[subprocess.Popen[bytes]] = []
        self._members: set[psutil.Process] = set()  # which tells a reused id from the original

    def start(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        stdin: int | None = subprocess.DEVNULL,
        stderr: int = subprocess.PIPE,
        death_signal: int = signal.SIGTERM,
    ) -> "subprocess.Popen[bytes]":
        """Its output is a pipe. If we die, it gets `death_signal`."""
        prctl = ctypes.CDLL(None).prctl
        root = subprocess.Popen(
            command,
            env={**env, MARK: self._mark},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr,
            # Or it would get each Ctrl-C twice, from the terminal and from us, and skip the grace
            # that it gives the ranks.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, death_signal),
        )
        self._roots = [*(other for other in self._roots if other.returncode is None), root]
        return root

    def note_members(self) -> None:
        """Remember the descendants: once their parent has died, nothing leads to them."""
        children: dict[int, list[psutil.Process]] = {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):  # gone, or another user's
                process = psutil.Process(pid)
                children.setdefault(process.ppid(), []).append(process)
                if process.environ().get(MARK) == self._mark:
                    self._members.add(process)
        parents = [member.pid for member in self._living()]
        parents += [root.pid for root in self._roots if root.poll() is None]
        while parents:
            found = children.pop(parents.pop(), [])
            self._members.update(found)
            parents += [child.pid for child in found]

    def kill(self) -> None:
        """End them all. On other hosts, the launcher's daemons notice and do the same."""
        self.note_members()
        for root in self._roots:
            root.kill()
        killed: set[psutil.Process] = set()
        while members := self._living() - killed:
            for member in members:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            killed |= members
            self.note_members()  # one may have forked since we looked
        for root in self._roots:
            root.wait()

    def _living(self) -> set[psutil.Process]:
        return {member for member in self._members if member.is_running()}
