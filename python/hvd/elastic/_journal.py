"""The commit log: keeping a state's commits beyond the job, and finding the last one again.

Rank 0 hands each commit to horovodrun, so it survives the loss of any or all of the ranks' hosts.
At the same time each host's first rank writes it to a folder there, so it survives the loss of
horovodrun's host.

For a state of b bytes, a commit costs two small collectives, one transfer of b bytes from rank 0
and one local write on each host. A resume costs a transfer to rank 0 and a broadcast.
"""

import itertools
import warnings
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from hvd import _collectives, _runtime
from hvd._bootstrap import Bytes, Message
from hvd._common import explain
from hvd._process_set import global_process_set
from hvd.elastic import _commits, _launcher
from hvd.elastic._commits import Damaged, Folder, Version, encoding

_NAME = "elastic.commit"

# A script that starts again meets its states in the same order.
_indices = itertools.count()


class Journal:
    """The commit log of one state. Its methods are collective.

    A pickled state names this module, this class and `State._journal`, so they keep their names.
    """

    def __init__(self) -> None:
        self._index = next(_indices)
        self._version = Version(0, 0)
        self._caller = _launcher.caller if _runtime.rank() == 0 else None
        self._folder = Folder.of_this_host() if _runtime.local_rank() == 0 else None
        # Hosts may differ in their environment.
        self._is_kept = any(
            _collectives.allgather_object(bool(self._caller or self._folder), _NAME)
        )

    def recover(self) -> BinaryIO | None:
        """The state in the last commit that anyone holds; None if there is no commit."""
        if not self._is_kept:
            return None
        data, failure = self._find()
        copies = _collectives.allgather_object(
            (None if data is None else encoding.version_of(data), len(data or b""), failure), _NAME
        )
        versions = [version for version, _, _ in copies if version is not None]
        for rank, (_, _, error) in enumerate(copies):
            if error is not None:
                self._complain(rank, error, can_do_without=bool(versions))
        if not versions:
            return None
        best = max(versions)
        holder = [version for version, _, _ in copies].index(best)
        if _runtime.rank() == holder:
            array = np.frombuffer(bytearray(data or b""), np.uint8)
        else:
            array = np.empty(copies[holder][1], np.uint8)
        del data
        _collectives.broadcast_(array, holder, _NAME)
        self._version = Version(best.number, best.resumes + 1)
        return encoding.state_in(array.data)

    def record(self, write_state: Callable[[BinaryIO], None], *, is_progress: bool) -> None:
        """Keep a commit. No rank returns before it is safe."""
        if not self._is_kept:
            return
        self._version = self._version._replace(number=self._version.number + is_progress)
        _collectives.barrier()  # or a commit might claim work that some rank never finished
        with _collectives.failing("barrier", None, global_process_set):
            if self._caller or self._folder:
                self._keep(encoding.pack(self._version, write_state))
        with _collectives.explaining("commit"):
            _collectives.barrier()

    def _keep(self, data: Bytes) -> None:
        if self._caller:
            self._caller.ask(Message.KEEP, data, self._index)
        if self._folder is None:
            return
        try:
            self._folder.write(self._index, data)
        except OSError as error:
            problem = f"cannot write to {self._folder.path}: {error.strerror}."
            mend = f"Set {_commits.VARIABLE} to a folder with room for two commits."
            if not self._folder.is_spare:
                raise OSError(explain("commit", f"{problem} {mend}")) from error
            self._folder = None
            risk = "This host will have no copy, should horovodrun's be lost."
            warnings.warn(explain("commit", f"{problem} {risk} {mend}"), stacklevel=5)

    def _find(self) -> tuple[Bytes | None, Exception | None]:
        """The last commit within this rank's reach, and what went wrong with a copy."""
        found: list[Bytes | None] = []
        failure: Exception | None = None
        if self._caller and (data := self._caller.ask(Message.RECALL, subject=self._index)):
            try:
                encoding.check(data, f"the file that horovodrun read from {_commits.VARIABLE}")
                found.append(data)
            except ValueError as error:
                failure = error
        if self._folder:
            try:
                self._folder.tidy(self._index)
                found.append(self._folder.read(self._index))
            except (OSError, ValueError) as error:
                failure = Damaged(str(error)) if self._folder.is_spare else error
        return max(filter(None, found), key=encoding.version_of, default=None), failure

    def _complain(self, rank: int, error: Exception, can_do_without: bool) -> None:
        problem = f"on the host of rank {rank}, {str(error).rstrip('.')}."
        if not isinstance(error, Damaged):
            raise ValueError(explain("elastic.run", problem))
        if not can_do_without:
            problem += " There is no other copy. To train from the start, remove it."
            raise ValueError(explain("elastic.run", problem))
        if _runtime.rank() == 0:
            problem += " Resuming from another copy."
            warnings.warn(explain("elastic.run", problem), stacklevel=5)
