"""The supervisor's copy of each state's last commit, and the spare copies on other hosts."""

import contextlib
import json
import os
import pickle
import tempfile
import threading
from pathlib import Path

from hvd._bootstrap import Bytes, Message
from hvd.elastic import _commits
from hvd.elastic._commits import HOLDINGS, Folder, Holdings, Lock, encoding
from hvd.launch._elastic import host_probes
from hvd.launch._messages import say
from hvd.launch._mpi import Installation
from hvd.launch._spec import JobSpec

# A host that takes longer keeps its spare copy. Longer would delay the end of each job that has
# lost one.
_SWEEP_SECONDS = 5.0
# systemd empties a user's /dev/shm at logout, and Slurm may give each job a /tmp that goes with it.
_LASTING_FOLDER = "/var/tmp"


class CommitStore:
    """Outlives every rank of an elastic job."""

    def __init__(self) -> None:
        self._commits: dict[int, Bytes] = {}
        self._folder = Folder.named_by_user()
        self._lock: Lock | None = None
        parent = os.environ.get("HVD_SHM_DIR") or _LASTING_FOLDER
        self._spares = os.path.abspath(os.path.join(parent, _commits.new_name()))
        self._spare_hosts: dict[str, None] = {}
        self._heir: Folder | None = None  # that has been handed the commits
        self._turn = threading.Lock()  # ranks may commit meanwhile
        self._is_ending = False

    @property
    def progress(self) -> int:
        """The number of commits so far."""
        return sum(encoding.label_of(data).version.number for data in list(self._commits.values()))

    def claim(self, held: contextlib.ExitStack) -> None:
        """Keep other jobs out of the user's folder, between restarts too."""
        if self._folder is not None:
            with contextlib.suppress(OSError):  # it may exist only on the ranks' hosts
                self._lock = self._folder.claim(held)
            if self._lock and not self._lock.is_held:
                raise ValueError(self._folder.in_use())

    def answer(self, message: Message, state: int, body: bytearray) -> Bytes:
        """To KEEP or RECALL."""
        if message is Message.RECALL:
            return pickle.dumps(self.holdings()) if body == HOLDINGS else self.recall(state)
        self.keep(state, body)
        if self._is_ending:
            self.hand_over_at_signal()
        return b""

    def on_ending(self, _: int) -> None:
        """Ranks may catch the signal and go on, until a scheduler kills them and us."""
        if self._folder is None:
            self._is_ending = True
            self.hand_over_at_signal()

    def hand_over_at_signal(self) -> None:
        if advice := self.hand_over():
            say(f"the job was told to stop.{advice}")

    def holdings(self) -> Holdings:
        own = {state: encoding.label_of(data) for state, data in self._commits.items()}
        return Holdings(own, self._folder.labels(own) if self._folder else {}, self._lock)

    def keep(self, state: int, data: Bytes) -> None:
        last = self._commits.get(state)
        if last is None or encoding.label_of(data) > encoding.label_of(last):
            with self._turn:
                self._commits[state] = data

    def recall(self, state: int) -> Bytes:
        """The state's last commit; no bytes if it has none.

        The rank checks it, since only the ranks know whether a damaged one has another copy.
        """
        if state not in self._commits and self._folder is not None:
            with contextlib.suppress(OSError, ValueError):  # which `holdings` has reported
                return self._folder.read_unchecked(state) or b""
        return self._commits.get(state, b"")

    def variables_for(self, job: JobSpec) -> dict[str, str]:
        """What tells the ranks of `job` where to put their hosts' copies."""
        remote = [host.name for host in job.placement if not host.is_local]
        if self._folder is not None or not remote:
            return {}
        if not self._spare_hosts:
            say(f"should this host be lost, resume with {_commits.VARIABLE}={self._spares}")
        self._spare_hosts |= dict.fromkeys(remote)
        local = [host.name for host in job.placement if host.is_local]
        return {_commits.SPARE_VARIABLE: json.dumps([self._spares, local])}

    def hand_over(self) -> str:
        """Write out the commits of a job that cannot go on. Returns how to resume, once."""
        with self._turn:
            return self._write_out() if self.progress else ""

    def remove_spares(self, job: JobSpec, mpi: Installation | None) -> None:
        command = ["rm", "-rf", self._spares]
        if kept := host_probes.unreached(
            list(self._spare_hosts), command, job, mpi, _SWEEP_SECONDS
        ):
            say(f"{', '.join(kept)} cannot be reached, and may still hold {self._spares}.")

    def _write_out(self) -> str:
        try:
            parent = os.getcwd() if os.access(".", os.W_OK) else tempfile.gettempdir()
            folder = self._heir or self._folder or Folder(Path(parent, _commits.new_name()))
            for state, data in self._commits.items():
                folder.write(state, data)
        except OSError as error:
            problem = f" The last commit could not be saved here: {error}."
            if hosts := ", ".join(self._spare_hosts):
                self._spare_hosts.clear()  # so that the only copies left are not removed
                problem += f" To resume on {hosts}, use {_commits.VARIABLE}={self._spares}"
            return problem
        if self._heir is not None:
            return ""
        self._heir = folder
        return f" To resume from the last commit, run again with {_commits.VARIABLE}={folder.path}"
