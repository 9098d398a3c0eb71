"""Ranks that have found each other, and their process sets. A process may be in several worlds."""

import secrets
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hvd import _core
from hvd._bootstrap import Bootstrap
from hvd._collectives import check_same
from hvd._common import Settings
from hvd._process_set import ProcessSet
from hvd._runtime.shared_memory import Allgather, HostMemory


@dataclass
class RegisteredSet:
    id: int  # Horovod's, which a later set may take over
    ranks: tuple[int, ...]
    engine: _core.Engine | None  # None on ranks outside the set
    handles: list[ProcessSet] = field(default_factory=list)
    implicit: bool = False  # made for hvd's own use, so the program may still add it

    def bind(self, handle: ProcessSet) -> ProcessSet:
        if handle not in self.handles:
            self.handles.append(handle)
        handle.process_set_id, handle.ranks, handle._engine = self.id, list(self.ranks), self.engine
        return handle

    def unbind(self) -> None:
        for handle in self.handles:
            handle.process_set_id = handle._engine = None


class World:
    """Making one is collective over `bootstrap`. Its first set must be that of all its ranks."""

    def __init__(self, bootstrap: Bootstrap, settings: Settings) -> None:
        own = secrets.token_hex(12), (bootstrap.host, settings.host), settings.common()
        tokens, places, commons = zip(*bootstrap.allgather(own), strict=True)
        for variable in commons[0]:
            values = {rank: common[variable] for rank, common in enumerate(commons)}
            mend = f"Set it alike on all ranks (mpirun -x {variable})."
            check_same("init", variable, values, mend)
        first_ranks: dict[object, int] = {}

        self.bootstrap = bootstrap
        self.settings = settings
        self.rank, self.size = bootstrap.rank, bootstrap.size
        # For each rank, the lowest rank on its host.
        self.hosts = tuple(first_ranks.setdefault(place, rank) for rank, place in enumerate(places))
        self.token: str = tokens[0]  # random, and the same on all ranks
        self.core = _core.World(bootstrap.transport(), settings)
        self.sets: dict[int, RegisteredSet] = {}  # by id
        self._by_ranks: dict[tuple[int, ...], RegisteredSet] = {}
        self._freed_ids: deque[int] = deque()
        # Unlike ids these are never reused, so stale messages match nothing.
        self._next_context_id = 0
        self._memory = HostMemory(self.core, settings, self.rank, self.hosts, self.token)

    @cached_property
    def host_sizes(self) -> Counter[int]:
        return Counter(self.hosts)

    @cached_property
    def local_rank(self) -> int:
        return self.hosts[: self.rank].count(self.hosts[self.rank])

    @cached_property
    def cross_ranks(self) -> list[int]:
        """The ranks with this rank's local rank."""
        seen: Counter[int] = Counter()
        ranks = []
        for rank, host in enumerate(self.hosts):
            if seen[host] == self.local_rank:
                ranks.append(rank)
            seen[host] += 1
        return ranks

    def add_set(self, ranks: Sequence[int], allgather: Allgather) -> RegisteredSet:
        """Start an engine for `ranks`, which ascend. Another set may have the same ones.

        Collective over `allgather`, which spans at least the members. Ids agree between ranks for
        as long as it always spans the world.
        """
        context_id = max(allgather(self._next_context_id))
        self._next_context_id = context_id + 1
        hosts, memory = self._memory.attach(ranks, context_id, allgather)
        is_member = self.rank in ranks
        engine = self.core.add_engine(context_id, ranks, hosts, memory) if is_member else None
        free_id = self._freed_ids.popleft() if self._freed_ids else len(self.sets)
        self.sets[free_id] = added = RegisteredSet(free_id, tuple(ranks), engine)
        self._by_ranks.setdefault(added.ranks, added)
        return added

    def find_set(self, ranks: Sequence[int]) -> RegisteredSet | None:
        """The first that was added with these ranks, while it lasts."""
        return self._by_ranks.get(tuple(ranks))

    def remove_set(self, removed: RegisteredSet) -> None:
        del self.sets[removed.id]
        if self.find_set(removed.ranks) is removed:
            del self._by_ranks[removed.ranks]
        self._freed_ids.append(removed.id)
        removed.unbind()
        if removed.engine is not None:
            self.core.remove_engine(removed.engine)

    def stop(self) -> None:
        """Fail all that is pending. The other ranks hear of it at `core.leave`, or at exit."""
        for registered in self.sets.values():
            registered.unbind()
        self.sets.clear()
        self._by_ranks.clear()
        self.core.stop()

    def try_release(self) -> bool:
        """Free the transport, and return True, if every rank has left."""
        if not self.core.all_have_left():
            return False
        # MPI would hand a message that nobody received to the next communicator of that id.
        if self.core.ended_cleanly():
            self.bootstrap.close()
        return True
