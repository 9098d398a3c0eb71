"""A tensor-parallel *group*, among which a tensor is split, and its data-parallel *replicas*.

With groups [0, 1] and [2, 3], rank 0's replicas are [0, 2], and rank 1's are [1, 3].
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._process_set import ProcessSet, global_process_set

Ranks = tuple[int, ...]


class Siblings(enum.Enum):
    """Which other groups hold the same tensor. Pickles name this class and these values."""

    RUNS = enum.auto()  # every group of as many consecutive ranks
    UNKNOWN = enum.auto()  # the user named this group, so the other ranks must be asked
    NONE = enum.auto()


@dataclass(frozen=True)
class Group:
    """It holds ranks and not process sets, so that it outlives a pickling or a second `init`."""

    ranks: Ranks
    index: int  # this rank's position in `ranks`
    siblings: Siblings
    _answers: dict[object, dict[int, Ranks]] = field(
        default_factory=dict, compare=False, repr=False
    )

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def process_set(self) -> ProcessSet:
        """The members, for collectives."""
        self._check_place()
        found = _runtime.find_set(self.ranks)
        if found is None and self.siblings is Siblings.RUNS:
            register_parallel_groups(self.size)
            found = _runtime.find_set(self.ranks)
        if found is None:
            raise _unregistered(self.ranks)
        return found

    def replicas(self, within: ProcessSet = global_process_set) -> ProcessSet | None:
        """The members of `within` that hold this rank's shard, or None if it alone does.

        All of `within` must call this, since the first call may have to ask them.
        """
        by_index: dict[int, list[int]] = {}
        for rank, group in self._groups_of(within).items():
            by_index.setdefault(group.index(rank), []).append(rank)
        if within.size() == _runtime.size():
            _runtime.ensure_sets(ranks for ranks in by_index.values() if len(ranks) > 1)
        own = by_index[self.index]
        if len(own) == 1:
            return None
        found = _runtime.find_set(own)
        if found is None:
            raise _unregistered(own)
        return found

    def replica_beside(self, rank: int) -> int:
        """The rank that holds this rank's shard in the group of `rank`. Call `replicas` first."""
        return self._groups_of(global_process_set).get(rank, self.ranks)[self.index]

    def _groups_of(self, within: ProcessSet) -> dict[int, Ranks]:
        """The group of each member of `within` that holds the tensor."""
        self._check_place()
        members = tuple(within.ranks or ())
        if self.siblings is Siblings.RUNS:
            groups = _consecutive_groups(self.size)
            return {rank: groups[rank // self.size] for rank in members}
        if self.siblings is Siblings.NONE or set(members) <= set(self.ranks):
            return {rank: self.ranks for rank in members if rank in self.ranks}
        key = _runtime.require_world("hvd.parallel").token, members
        if key not in self._answers:
            groups = _collectives.allgather_object(self.ranks, "hvd.parallel.groups", within)
            by_rank = dict(zip(members, groups, strict=True))
            sizes = {rank: len(group) for rank, group in by_rank.items()}
            mend = "Their shards do not correspond. Use process sets of one size."
            _collectives.check_same("hvd.parallel", "a parameter's number of shards", sizes, mend)
            self._answers[key] = by_rank
        return self._answers[key]

    def _check_place(self) -> None:
        world = _runtime.require_world("hvd.parallel")
        uneven = self.siblings is Siblings.RUNS and world.size % self.size
        if self.ranks[self.index] != world.rank or self.ranks[-1] >= world.size or uneven:
            problem = (
                f"this shard was made for rank {self.ranks[self.index]} of the group "
                f"{list(self.ranks)}, and the job now has {world.size} ranks. Build the "
                "model again, and fill it with load_full_state_dict."
            )
            raise ValueError(explain("hvd.parallel", problem))


def consecutive_group(length: int) -> Group:
    """This rank's group of `length` consecutive ranks."""
    rank = _runtime.rank() if _runtime.is_initialized() else 0
    start = rank - rank % length
    return Group(tuple(range(start, start + length)), rank - start, Siblings.RUNS)


def register_parallel_groups(length: int) -> None:
    """Register each such group, and their sets of replicas. Collective over the world."""
    groups = _consecutive_groups(length)
    _runtime.ensure_sets(ranks for ranks in [*groups, *zip(*groups, strict=True)] if len(ranks) > 1)


def _consecutive_groups(length: int) -> list[Ranks]:
    return [tuple(range(start, start + length)) for start in range(0, _runtime.size(), length)]


def _unregistered(ranks: Sequence[int]) -> ValueError:
    problem = f"a shard needs the set of ranks {list(ranks)}. Pass it to add_process_set first."
    return ValueError(explain("hvd.parallel", problem))
