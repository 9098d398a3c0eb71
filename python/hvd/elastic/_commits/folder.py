"""A folder that holds the last commit of each state. Several hosts may share it."""

import json
import os
import re
import secrets
import tempfile
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hvd import _storage
from hvd._bootstrap import Bytes
from hvd.elastic._commits import encoding
from hvd.elastic._commits.encoding import Label

# The user's folder, which outlasts the job.
VARIABLE = "HVD_COMMIT_DIR"
# In its absence, horovodrun's, which it removes when the job ends, and the hosts that need none.
SPARE_VARIABLE = "HVD_ELASTIC_SPARE_DIR"


def new_name() -> str:
    """For a folder in which horovodrun leaves commits."""
    return f"hvd-commits-{secrets.token_hex(8)}"


class Lock(NamedTuple):
    """A folder's lock, as one process sees it."""

    identity: tuple[int, int]  # alike for all that share the folder, whatever path they know it by
    is_held: bool  # by this process, and otherwise by another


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

    @property
    def is_named_by_horovodrun(self) -> bool:
        return bool(re.fullmatch(r"hvd-commits-[0-9a-f]{16}", self.path.name))

    def claim(self, held: ExitStack) -> Lock:
        """Take the lock, unless another process has it, until `held` is closed."""
        self._make()
        while True:
            try:
                held.enter_context(_storage.lock(self._lock_file, wait=False))
            except _storage.Busy:
                if identity := self.lock_identity():
                    return Lock(identity, False)
            else:
                self.tidy()
                if identity := self.lock_identity():
                    return Lock(identity, True)

    def in_use(self) -> str:
        return f"another job is committing to {self.path}. Give each job a {VARIABLE} of its own."

    def lock_identity(self) -> tuple[int, int] | None:
        try:
            status = self._lock_file.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns

    def write(self, state: int, data: Bytes) -> None:
        """Replace the state's commit. If this is cut short, the old or the new one is there."""
        self._make()
        _storage.replace_file(self._file(state), data, mode=0o600)

    def labels(self, but: Container[int] = ()) -> dict[int, Label | Exception]:
        """For each state that has a file, its label or what is wrong with it."""
        found: dict[int, Label | Exception] = {}
        for path in self.path.glob("state-*.commit"):
            name = re.fullmatch(r"state-(0|[1-9][0-9]*)", path.stem)
            if name and (state := int(name[1])) not in but:
                try:
                    with self._open(state) as file:
                        found[state] = encoding.read_label(file, str(path))
                except (OSError, ValueError) as error:
                    found[state] = error
        return found

    def read(self, state: int) -> bytes | None:
        """The state's commit, checked. None if there is none."""
        data = self.read_unchecked(state)
        if data is not None:
            encoding.check(data, str(self._file(state)))
        return data

    def read_unchecked(self, state: int) -> bytes | None:
        """What the state's file holds. None if there is none."""
        try:
            with self._open(state) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def tidy(self) -> None:
        """Remove what was left half written. No rank may be writing."""
        names = {draft.name.partition(".")[0] for draft in self.path.glob("state-*.commit.*")}
        for name in names:
            _storage.remove_drafts(self.path / f"{name}.commit")

    @property
    def _lock_file(self) -> Path:
        return self.path / "commits.lock"

    def _make(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def _open(self, state: int) -> Iterator[BinaryIO]:
        with self._file(state).open("rb") as file:
            # Loading a commit runs its pickles, and anyone can make a folder in /var/tmp.
            if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0, self._anonymous_owner()):
                raise ValueError(
                    f"{file.name} belongs to another user. If you trust it, copy it to a folder of "
                    "your own."
                )
            yield file

    def _file(self, state: int) -> Path:
        return self.path / f"state-{state}.commit"

    def _anonymous_owner(self) -> int:
        """Who owns what we write here. Network file systems may map users to others."""
        try:
            with tempfile.TemporaryFile(dir=self.path) as file:
                return os.fstat(file.fileno()).st_uid
        except OSError:
            return 0
