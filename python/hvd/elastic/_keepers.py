"""Where a rank keeps commits: with horovodrun, in its host's folder, in both or in neither."""

import atexit
import contextlib
import pickle
import warnings
from collections.abc import Container, Sequence
from pathlib import Path

from hvd import _collectives, _runtime
from hvd._bootstrap import Bytes, Message
from hvd._common import explain
from hvd.elastic import _launcher
from hvd.elastic._commits import HOLDINGS, VARIABLE, Folder, Holdings, Lock, encoding

_OPERATION = "elastic.run"

# A job has its folders until it ends, since a later state may follow the one that claimed them.
_locks: dict[Path, Lock] = {}
_held = contextlib.ExitStack()
atexit.register(_held.close)


class Keepers:
    """Rank 0 talks to horovodrun. Of the ranks that share the user's folder, the lowest writes."""

    def __init__(self) -> None:
        self.caller = _launcher.caller if _runtime.rank() == 0 else None
        self.folder = Folder.of_this_host() if _runtime.local_rank() == 0 else None

    def __bool__(self) -> bool:
        return bool(self.caller or self.folder)

    def survey(self, but: Container[int]) -> list[tuple[int, Holdings]]:
        """Claim the job's folders, and list horovodrun's holdings and each rank's. Collective."""
        with _collectives.all_or_none(_OPERATION):
            launchers = []
            if self.caller:
                launchers.append(pickle.loads(self.caller.ask(Message.RECALL, HOLDINGS)))
            own = Holdings({}, {}, None)
            if self.folder and self.folder.is_spare:
                self.folder.tidy()  # all else in it is with horovodrun too
            elif self.folder:
                lock = _claim(self.folder)
                own = Holdings({}, self.folder.labels(but), lock)
        gathered = _collectives.allgather_object((launchers, own), _OPERATION)
        launchers, ranks = gathered[0][0], [holdings for _, holdings in gathered]
        self._choose_writer([each.lock for each in ranks], [each.lock for each in launchers])
        return [*((0, each) for each in launchers), *enumerate(ranks)]

    def read(self, state: int, *, is_own: bool) -> tuple[list[Bytes], Exception | None]:
        """This rank's copies of the state's commit, and what is wrong with any other."""
        found: list[Bytes] = []
        failure: Exception | None = None
        if self.caller and (data := self.caller.ask(Message.RECALL, subject=state)):
            try:
                encoding.check(data, f"the file that horovodrun read from {VARIABLE}")
                found.append(data)
            except ValueError as error:
                failure = error
        # horovodrun has every commit that returned. A host that comes back may have any job's.
        if self.folder and not is_own:
            try:
                found += filter(None, [self.folder.read(state)])
            except (OSError, ValueError) as error:
                failure = error
        return found, failure

    def write(self, state: int, data: Bytes) -> None:
        if self.caller:
            self.caller.ask(Message.KEEP, data, state)
        if self.folder is None:
            return
        try:
            self.folder.write(state, data)
        except OSError as error:
            problem = f"cannot write to {self.folder.path}: {error.strerror}."
            mend = f"Set {VARIABLE} to a folder with room for two commits."
            if not self.folder.is_spare:
                raise OSError(explain("commit", f"{problem} {mend}")) from error
            self.folder = None
            risk = "This host will have no copy, should horovodrun's be lost."
            warnings.warn(explain("commit", f"{problem} {risk} {mend}"), stacklevel=5)

    def _choose_writer(
        self, ranks: Sequence[Lock | None], launchers: Sequence[Lock | None]
    ) -> None:
        held = [lock.identity for lock in (*ranks, *launchers) if lock and lock.is_held]
        identities = [lock and lock.identity for lock in ranks]
        own = identities[_runtime.rank()]
        with _collectives.all_or_none(_OPERATION):
            if self.folder and own and own not in held:
                raise RuntimeError(explain(_OPERATION, self.folder.in_use()))
        # Two that hold what looks like one lock have two folders, or a file system without locks.
        if own and held.count(own) == 1 and identities.index(own) != _runtime.rank():
            self.folder = None


def _claim(folder: Folder) -> Lock:
    lock = _locks.get(folder.path)
    try:
        if lock is None or not lock.is_held or lock.identity != folder.lock_identity():
            lock = _locks[folder.path] = folder.claim(_held)
    except OSError as error:
        problem = f"cannot write to {folder.path}: {error.strerror}. Change {VARIABLE}."
        raise OSError(explain(_OPERATION, problem)) from error
    return lock
