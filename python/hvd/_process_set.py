"""Process sets: the groups of ranks among which collectives run."""

import operator
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from hvd import _core
from hvd._common import explain, require_rank
from hvd.exceptions import HorovodInternalError

if TYPE_CHECKING:
    from mpi4py import MPI


def is_communicator(value: object) -> bool:
    """Whether `value` is an mpi4py communicator. Importing mpi4py to ask would start MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(value, mpi.Comm)


class ProcessSet:
    """A subset of the ranks, given as a list of global ranks or as an mpi4py communicator.

    Register it with `init` or `add_process_set`, and then pass it to collectives as `process_set`.
    `ranks` is the sorted list of its members, and `process_set_id` is None until it is registered.
    `global_process_set` has all ranks, and the id 0.
    """

    def __init__(self, ranks_or_comm: "Iterable[int] | MPI.Comm") -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: MPI.Comm | None = None
        self._engine: _core.Engine | None = None  # on members, while registered
        given: Any = ranks_or_comm
        if is_communicator(given):
            self.mpi_comm = given
            return
        try:
            self.ranks = sorted(map(operator.index, given))
        except TypeError:
            problem = f"got {given!r}. Pass the ranks as integers, or an mpi4py communicator."
            raise ValueError(explain("ProcessSet", problem)) from None

    def size(self) -> int | None:
        """The number of members, or None if the set is not registered."""
        if self.process_set_id is None:
            return None
        require_rank("ProcessSet.size")
        return len(self.ranks or ())

    def rank(self) -> int | None:
        """This process's position among the members, or None if the set is not registered.

        Raises `ValueError` on a rank that is not a member.
        """
        if self.process_set_id is None:
            return None
        require_rank("ProcessSet.rank")
        return engine_of(self, "ProcessSet.rank").rank

    def included(self) -> bool | None:
        """Whether this process is a member, or None while the ranks are unknown."""
        if self.ranks is None:
            return None
        return require_rank("ProcessSet.included") in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )

    def __deepcopy__(self, memo: dict[int, object]) -> "ProcessSet":
        # A copy of a model or an optimizer talks to the same ranks.
        return self

    def __reduce__(self) -> str | tuple[type, tuple[object]]:
        if self is global_process_set:
            return "global_process_set"
        return ProcessSet, (self.ranks,)


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


def check_process_set(operation: str, process_set: object) -> None:
    if not isinstance(process_set, ProcessSet):
        problem = f"process_set is {process_set!r}. Pass a ProcessSet."
        raise ValueError(explain(operation, problem))


def check_registered(operation: str, process_set: ProcessSet) -> None:
    if process_set.process_set_id is None:
        problem = f"{process_set} is not registered. Pass it to init or add_process_set first."
        raise ValueError(explain(operation, problem))


def engine_of(process_set: ProcessSet, operation: str) -> _core.Engine:
    """The engine that runs `operation` for this set, or the error that says why there is none."""
    try:
        if process_set._engine is not None:
            return process_set._engine
    except AttributeError:
        pass  # it is no ProcessSet; `suppress` or `getattr` would slow every small call
    require_rank(operation, HorovodInternalError)
    check_process_set(operation, process_set)
    check_registered(operation, process_set)
    problem = f"this rank is not a member of {process_set}. Check included() before the call."
    raise ValueError(explain(operation, problem))


def check_ranks(operation: str, ranks: Sequence[int], size: int) -> None:
    if not ranks or len(set(ranks)) < len(ranks) or min(ranks) < 0 or max(ranks) >= size:
        problem = f"{list(ranks)} is no set of ranks. List some of 0 to {size - 1}, each once."
        raise ValueError(explain(operation, problem))
