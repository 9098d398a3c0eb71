"""The supervisor's copy of each state's last commit, and the spare copies on other hosts."""

import json
import os
import secrets
import tempfile
from pathlib import Path

from hvd._bootstrap import Bytes
from hvd._common import settings
from hvd.elastic import _commits
from hvd.elastic._commits import Folder, encoding
from hvd.launch._elastic import host_probes
from hvd.launch._messages import say
from hvd.launch._mpi import Installation
from hvd.launch._spec import JobSpec

# A host that takes longer keeps its spare copy. Longer would delay the end of each job that has
# lost one.
_SWEEP_SECONDS = 5.0


class CommitStore:
    """Outlives the MPI jobs that make up an elastic one."""

    def __init__(self) -> None:
        self._commits: dict[int, Bytes] = {}
        self._folder = Folder.named_by_user()
        memory = settings.shared_memory_dir()
        self._spares = os.path.abspath(os.path.join(memory, f"hvd-commits-{secrets.token_hex(8)}"))
        self._spare_hosts: dict[str, None] = {}

    @property
    def progress(self) -> int:
        """The number of commits so far."""
        return sum(encoding.version_of(data).number for data in self._commits.values())

    def keep(self, state: int, data: Bytes) -> None:
        last = self._commits.get(state)
        if last is None or encoding.version_of(data) > encoding.version_of(last):
            self._commits[state] = data

    def recall(self, state: int) -> Bytes:
        """The state's last commit; no bytes if it has none.

        The rank checks it, since only the ranks know whether a damaged one has another copy.
        """
        if state not in self._commits and self._folder is not None:
            try:
                return self._folder.read_unchecked(state) or b""
            except (OSError, ValueError) as error:
                say(f"passing over a commit on this host: {error}")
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
        """Write out the commits of a job that cannot go on. Returns how to resume, if one can."""
        if not self.progress:
            return ""
        try:
            folder = self._folder or Folder(Path(tempfile.mkdtemp(prefix="hvd-commits-")))
            for state, data in self._commits.items():
                folder.write(state, data)
        except OSError as error:
            problem = f" The last commit could not be saved here: {error}."
            if hosts := ", ".join(self._spare_hosts):
                self._spare_hosts.clear()  # so that the only copies left are not removed
                problem += f" To resume on {hosts}, use {_commits.VARIABLE}={self._spares}"
            return problem
        return f" To resume from the last commit, run again with {_commits.VARIABLE}={folder.path}"

    def remove_spares(self, job: JobSpec, mpi: Installation) -> None:
        command = ["rm", "-rf", self._spares]
        if kept := host_probes.unreached(
            list(self._spare_hosts), command, job, mpi, _SWEEP_SECONDS
        ):
            say(f"{', '.join(kept)} cannot be reached, and may still hold {self._spares}.")
