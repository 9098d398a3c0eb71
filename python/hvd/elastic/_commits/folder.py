"""A folder that holds the last commit of each state. Several hosts may share it."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from hvd import _storage
from hvd._bootstrap import Bytes
from hvd.elastic._commits import encoding

# The user's folder, which outlasts the job.
VARIABLE = "HVD_COMMIT_DIR"
# In its absence, horovodrun's, which it removes when the job ends, and the hosts that need none.
SPARE_VARIABLE = "HVD_ELASTIC_SPARE_DIR"


@dataclass(frozen=True)
class Folder:
    path: Path
    is_spare: bool = False

    @staticmethod
    def named_by_user() -> "Folder | None":
        path = os.environ.get(VARIABLE)
        return Folder(Path(path).expanduser().absolute()) if path else None

    @staticmethod
    def of_this_host() -> "Folder | None":
        if SPARE_VARIABLE not in os.environ:
            return Folder.named_by_user()
        path, exempt = json.loads(os.environ[SPARE_VARIABLE])
        return None if os.environ["HOROVOD_HOSTNAME"] in exempt else Folder(Path(path), True)

    def write(self, state: int, data: Bytes) -> None:
        """Replace the state's commit. If this is cut short, the old or the new one is there."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        _storage.replace_file(self._file(state), data, mode=0o600)

    def read(self, state: int) -> bytes | None:
        """The state's commit, checked. None if there is none."""
        data = self.read_unchecked(state)
        if data is not None:
            encoding.check(data, str(self._file(state)))
        return data

    def read_unchecked(self, state: int) -> bytes | None:
        """What the state's file holds. None if there is none."""
        path = self._file(state)
        try:
            with path.open("rb") as file:
                # Loading a commit runs its pickles, and anyone can make a folder in /dev/shm.
                if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0, self._anonymous_owner()):
                    raise ValueError(
                        f"{path} belongs to another user. If you trust it, copy it to a folder of "
                        "your own."
                    )
                return file.read()
        except FileNotFoundError:
            return None

    def tidy(self, state: int) -> None:
        """Remove what was left half written. No rank may be writing."""
        _storage.remove_drafts(self._file(state))

    def _file(self, state: int) -> Path:
        return self.path / f"state-{state}.commit"

    def _anonymous_owner(self) -> int:
        """Who owns what we write here. Network file systems may map users to others."""
        try:
            with tempfile.TemporaryFile(dir=self.path) as file:
                return os.fstat(file.fileno()).st_uid
        except OSError:
            return 0
