"""The commit log: keeping a state's commits beyond the job, and finding the last one again.

Rank 0 hands each commit to horovodrun, so it survives the loss of any or all of the ranks' hosts.
At the same time each host's first rank writes it to a folder there, so it survives the loss of
horovodrun's host.

For a state of b bytes, a commit costs two small collectives, one transfer of b bytes from rank 0,
and on each host a trial load and a write. A resume costs a transfer to rank 0 and a broadcast.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import BinaryIO, TypeVar

import numpy as np

from hvd import _collectives, _runtime
from hvd._bootstrap import Bytes
from hvd._common import explain
from hvd._process_set import global_process_set
from hvd.elastic import _calls
from hvd.elastic._commits import VARIABLE, Call, Damaged, Folder, Holdings, Label, Version, encoding
from hvd.elastic._keepers import Keepers

T = TypeVar("T")

_NAME = "elastic.commit"
_OPERATION = "elastic.run"
# Set to 1, it says that the commits are this script's, where that is not clear.
_RESUME_VARIABLE = "HVD_RESUME"

# The indices of the states that this process has.
_taken: set[int] = set()

_Failure = tuple[int, Exception]  # what is wrong with a copy, and on which rank's host


class Journal:
    """The commit log of one state. Its methods are collective, but for `finish`.

    A pickled state names this module, this class and `State._journal`, so they keep their names.
    """

    is_kept = False  # or else commits stay in memory
    _world = ""  # the token of the one whose ranks are the keepers
    _has_index = False

    def __init__(self) -> None:
        self._index = 0
        self._label = Label(Version(0, 0))

    def recover(self, describe: Callable[[], Call]) -> BinaryIO | None:
        """The state in the last commit that anyone holds for the call; None if there is none.

        After a change of ranks it is called again, and those that know the state tell the others.
        """
        self._appoint_keepers()
        own = bool(self._keepers), self._index if self._has_index else None
        # Hosts may differ in their environment.
        keep, indices = zip(*_collectives.allgather_object(own, _NAME), strict=True)
        self.is_kept = any(keep)
        if not self.is_kept:
            return None
        call = self._label.call if self._has_index else describe()
        return self._recover(call, next((index for index in indices if index is not None), None))

    def _recover(self, call: Call, known: int | None) -> BinaryIO | None:
        if known is not None:
            _taken.discard(known)
        folder = Folder.named_by_user()
        is_told = os.environ.get(_RESUME_VARIABLE) == "1"
        call, folder, is_told = _collectives.broadcast_object((call, folder, is_told), 0, _NAME)
        labels, own, failures = _latest(self._keepers.survey(_taken))
        if folder and folder.is_named_by_horovodrun and not labels and not _taken:
            problem = (
                f"no host of this job has a commit in {folder.path}. Run on a host that has that "
                f"folder, or unset {VARIABLE} to train from the start."
            )
            raise ValueError(explain(_OPERATION, problem))
        try:
            self._index = _calls.choose(call, labels, own, _taken) if known is None else known
        except _calls.Unclear as unclear:
            if not is_told:
                raise ValueError(_explain_unclear(unclear, call, folder)) from None
            self._index = unclear.index
        label, data, version = labels.get(self._index), None, Version(0, 0)
        if label and (label.version.number or self._index in own):
            data = self._fetch(self._index in own, failures.get(self._index, []))
            number, resumes = encoding.label_of(data).version
            version = Version(number, resumes + 1)
        self._label, self._has_index = Label(version, call=call), True
        _taken.add(self._index)
        if folder and self._index not in own and _runtime.rank() == 0:
            _announce(call, folder, label if data else None, version.number)
        return None if data is None else encoding.state_in(data)

    def record(
        self,
        export: Callable[[], T],
        dump: Callable[[T, BinaryIO], None],
        try_loading: Callable[[BinaryIO], None],
        *,
        is_progress: bool,
    ) -> None:
        """Keep a commit of what all ranks `export`. No rank returns before it is safe."""
        if self._world != _runtime.require_world("commit").token:
            self._appoint_keepers()
            self._keepers.survey(_taken)
        with _collectives.failing("barrier", None, global_process_set):
            contents = export()
        with _collectives.explaining("commit"):
            _collectives.barrier()  # or a commit might claim work that some rank never finished
        number, resumes = self._label.version
        self._label = Label(Version(number + is_progress, resumes), call=self._label.call)
        with _collectives.failing("barrier", None, global_process_set):
            if self._keepers:
                data = encoding.pack(self._label, lambda file: dump(contents, file))
                try_loading(encoding.state_in(data))
                self._keepers.write(self._index, data)
        with _collectives.explaining("commit"):
            _collectives.barrier()

    def finish(self) -> None:
        """Mark the last commit as that of a function that has returned. It is written once more."""
        if self.is_kept and self._keepers and not self._label.is_finished:
            self._label = self._label._replace(is_finished=True)
            with contextlib.suppress(OSError):  # the function's result matters more than the mark
                for data in self._keepers.read(self._index, is_own=bool(self._keepers.caller))[0]:
                    self._keepers.write(self._index, encoding.as_finished(data))

    def _appoint_keepers(self) -> None:
        self._keepers, self._world = Keepers(), _runtime.require_world(_OPERATION).token

    def _fetch(self, is_own: bool, failures: list[_Failure]) -> Bytes:
        """The latest copy that is whole, on every rank."""
        found, failure = self._keepers.read(self._index, is_own=is_own)
        found = [data for data in found if is_own or encoding.label_of(data).version.number]
        data = max(found, key=encoding.label_of, default=b"")
        del found
        copies = _collectives.allgather_object(
            (encoding.label_of(data) if data else None, len(data), failure), _NAME
        )
        labels = [label for label, _, _ in copies]
        met = {rank: error for rank, (_, _, error) in enumerate(copies) if error is not None}
        if not any(labels) and not met:
            met[0] = Damaged(f"state-{self._index}.commit has gone")
        for failed in (dict(failures) | met).items():
            problem = _excuse(failed, has_other=any(labels))
            if _runtime.rank() == 0:
                warnings.warn(problem, stacklevel=6)
        holder = labels.index(max(filter(None, labels)))
        if _runtime.rank() == holder:
            array = np.frombuffer(bytearray(data), np.uint8)
        else:
            array = np.empty(copies[holder][1], np.uint8)
        del data
        _collectives.broadcast_(array, holder, _NAME)
        return array.data


def _latest(
    holdings: Sequence[tuple[int, Holdings]],
) -> tuple[dict[int, Label], set[int], dict[int, list[_Failure]]]:
    """For the states not taken: the latest labels, which are this launch's, and damaged copies."""
    own = {i: label for _, each in holdings for i, label in each.own.items() if i not in _taken}
    labels: dict[int, Label] = {}
    failures: dict[int, list[_Failure]] = {}
    for rank, each in holdings:
        for index in each.found.keys() - own.keys() - _taken:
            if isinstance(found := each.found[index], Label):
                labels[index] = max(found, labels.get(index, found))
            else:
                failures.setdefault(index, []).append((rank, found))
    for index, listed in failures.items():
        for failure in listed:
            _excuse(failure, has_other=index in labels and labels[index].version.number > 0)
    return labels | own, set(own), failures


def _excuse(failure: _Failure, *, has_other: bool) -> str:
    """The warning for a copy that the job can do without. Raises for any other."""
    rank, error = failure
    problem = f"on the host of rank {rank}, {str(error).rstrip('.')}."
    if not isinstance(error, Damaged):
        raise ValueError(explain(_OPERATION, problem))
    if not has_other:
        problem += " There is no other copy. To train from the start, remove it."
        raise ValueError(explain(_OPERATION, problem))
    return explain(_OPERATION, f"{problem} Resuming from another copy.")


def _announce(call: Call, folder: Folder, label: Label | None, number: int) -> None:
    if label is None:
        news = f"has no commit in {folder.path}, and trains from the start"
    else:
        news = f"resumes from commit {number} in {folder.path}"
        news += ", where it has finished before" if label.is_finished else ""
    print(f"hvd: {call.function} {news}.", file=sys.stderr, flush=True)


def _explain_unclear(unclear: _calls.Unclear, call: Call, folder: Folder | None) -> str:
    where = folder.path if folder else "horovodrun's memory"
    problem = (
        f"{call.function} may not be meant to go on from state-{unclear.index}.commit in {where}: "
        f"{unclear}. If it is, set {_RESUME_VARIABLE}=1. To train from the start, remove that file "
        f"or set {VARIABLE} to a new folder."
    )
    return explain(_OPERATION, problem)
