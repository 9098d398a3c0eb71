"""A rank's command: starting it, signalling it as a shell's job would be, and ending it."""

import contextlib
import fcntl
import os
import shutil
import signal
from collections.abc import Mapping, Sequence

from hvd.launch._rank.endings import ENDING_SIGNALS, USER_SIGNALS

# Holds our id. An elastic rank sends us SIGURG to say that it is leaving for a restart.
_WATCHER = "HVD_WATCHER_PID"
_SHELLS = frozenset(["sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "tcsh", "zsh"])


class Command:
    """It has a process group of its own, since mpiexec signals the whole of ours.

    Signals are passed on in their handlers, so they arrive while the relay is blocked.
    """

    def __init__(
        self, words: Sequence[str], given: Mapping[int, int], carriers: Sequence[tuple[int, int]]
    ) -> None:
        """`given` has our descriptors by the command's numbers for them. Raises OSError."""
        self.signals: list[int] = []  # as they were meant, in order
        self.is_restarting = False
        self.is_terminated = False  # by horovodrun, as far as one can tell
        self._terminator = dict(carriers)[signal.SIGTERM]
        self._meanings: dict[int, int] = {n: n for n in (*ENDING_SIGNALS, *USER_SIGNALS)}
        self._meanings |= {carrier: meant for meant, carrier in carriers if meant != signal.SIGKILL}
        self._code: int | None = None
        self._told_to_end: set[int] = set()
        caught = [*self._meanings, signal.SIGURG, signal.SIGCHLD]
        signal.pthread_sigmask(signal.SIG_BLOCK, caught)
        for number in caught:
            signal.signal(number, self._on_signal)
        _withhold_descriptors()
        self._pid = os.posix_spawn(
            # Like mpiexec, fall back on a program in the working directory.
            shutil.which(words[0]) or words[0],
            list(words),
            {**os.environ, _WATCHER: str(os.getpid())},
            file_actions=[(os.POSIX_SPAWN_DUP2, ours, number) for number, ours in given.items()],
            setpgroup=0,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTSTP),  # Python ignores two
        )
        self._tether = _tether(self._pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, caught)

    @property
    def is_interrupted(self) -> bool:
        return any(number in ENDING_SIGNALS for number in self.signals)

    def poll(self) -> int | None:
        """The exit code, negative for a signal, once it has ended.

        A shell dies of a signal at once. The program in it may be saving its work, and counts too.
        """
        if self._code is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        if self._code is None or (self._told_to_end and self._told_to_end & self.members().keys()):
            return None
        return self._code

    def members(self) -> dict[int, int]:
        """The living processes of its group, each with its parent. Reads all of /proc."""
        found = {}
        for name in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
                state, parent, group = file.read().rpartition(b")")[2].split()[:3]
                if int(group) == self._pid and state != b"Z":
                    found[int(name)] = int(parent)
        return found

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._pid, number)

    def disown(self) -> None:
        """Let what is left of its group outlive this process."""
        for end in self._tether:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)

    def _on_signal(self, received: int, _: object) -> None:
        self.is_restarting |= received == signal.SIGURG
        self.is_terminated |= received == self._terminator
        if (number := self._meanings.get(received)) is None:
            return
        self.signals.append(number)
        if number == signal.SIGTSTP:  # one carrier has to serve for both
            self.signal_group(number if self.signals.count(number) % 2 else signal.SIGCONT)
            return
        programs = self._programs()
        if number == signal.SIGINT:  # as from a terminal
            self.signal_group(number)
        else:  # as from `kill`, which spares a data loader's workers
            for pid in programs:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
        if number in ENDING_SIGNALS:
            self._told_to_end.update(programs)
            self.signal_group(signal.SIGCONT)

    def _programs(self) -> list[int]:
        """The command and, since a shell passes on no signal, whatever its shells have started."""
        found, parents = [self._pid] if self._code is None else [], self.members()
        for pid in found:
            with contextlib.suppress(OSError):
                if os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _SHELLS:
                    found += [child for child, parent in parents.items() if parent == pid]
        return found


def _withhold_descriptors() -> None:
    """MPICH leaks some, and then waits for every process that has inherited them."""
    for name in set(os.listdir("/proc/self/fd")) - {"0", "1", "2", os.environ.get("PMI_FD")}:
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            os.set_inheritable(int(name), False)


def _tether(group: int) -> tuple[int, int]:
    """A pipe that has the kernel kill `group` when this process ends, even by SIGKILL.

    Whichever end closes first, the other signals its owner.
    """
    ends = os.pipe()
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends
