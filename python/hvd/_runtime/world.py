"""Ranks that have found each other, and their process sets. A process may be in several worlds."""

import secrets
import socket
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from hvd import _core
from hvd._arrays import gpu
from hvd._bootstrap import Bootstrap
from hvd._collectives import allgather_among, check_same
from hvd._common import Settings, explain
from hvd._process_set import ProcessSet
from hvd._runtime import nccl
from hvd._runtime.resources import allowed_cores, raise_descriptor_limit, spare_cores
from hvd._runtime.shared_memory import Allgather, HostMemory, Ranks
from hvd._runtime.stacks import StackTeller


@dataclass
class RegisteredSet:
    id: int  # Horovod's, which a later set may take over
    ranks: Ranks
    engine: _core.Engine | None  # None on ranks outside the set
    handles: list[ProcessSet] = field(default_factory=list)
    implicit: bool = False  # made for hvd's own use, so the program may still add it
    asked: Ranks = ()  # if it comes from an earlier world: its ranks, with those that are gone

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

    awaits_meeting = False  # see recovery.py
    stops_timeline_together = False  # see timeline.py

    def __init__(self, bootstrap: Bootstrap, settings: Settings) -> None:
        if bootstrap.size > 1:
            raise_descriptor_limit()
        token, place = secrets.token_hex(12), (bootstrap.host, settings.host)
        name = settings.host or socket.gethostname()
        wishes = settings.diagnostics() if bootstrap.rank == 0 else {}
        gpu_problem = "HVD_GPU is off" if settings.gpu == "off" else gpu.probe()
        own = token, place, name, allowed_cores(), settings.common(), wishes, gpu_problem
        everyone = zip(*bootstrap.allgather(own), strict=True)
        tokens, places, names, cores, commons, diagnostics, problems = everyone
        settings = replace(settings, **diagnostics[0])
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
        self.host_names = _distinct_names({host: names[host] for host in self.hosts})
        self.token: str = tokens[0]  # random, and the same on all ranks
        # Hosts that HVD_HOST makes of one machine share its cores.
        on_host = [cores[rank] for rank, (host, _) in enumerate(places) if host == bootstrap.host]
        self.spare_cores = spare = spare_cores(cores[self.rank], on_host)
        # A tensor that one rank moved to the host would not match the others'.
        found = (f"on rank {rank}, {problem}" for rank, problem in enumerate(problems) if problem)
        self.gpu_problem = next(found, None)
        with_nccl = nccl.places(settings) if settings.gpu == "nccl" else None
        name = self.host_name(self.rank)
        self.core = _core.World(bootstrap.transport(), settings, spare, self.hosts, name, with_nccl)
        self._teller = StackTeller(self.core) if settings.tells_stacks else None
        self.sets: dict[int, RegisteredSet] = {}  # by id
        self._by_ranks: dict[Ranks, RegisteredSet] = {}
        self._memberships = 0
        self._freed_ids: deque[int] = deque()
        # Unlike ids these are never reused, so stale messages match nothing.
        self._next_context_id = 0
        self._memory = HostMemory(self.core, settings, self.rank, self.hosts)

    def host_name(self, rank: int) -> str:
        return self.host_names[self.hosts[rank]]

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
        return self.add_sets([tuple(ranks)], allgather)[0]

    def add_set_among_members(self, ranks: Sequence[int], within: _core.Engine) -> RegisteredSet:
        """`add_set`, by messages `within` a set that has these ranks. Others take no part."""
        return self.add_set(ranks, partial(allgather_among, within, ranks))

    def add_sets(self, sets: Sequence[Ranks], allgather: Allgather) -> list[RegisteredSet]:
        """Start an engine for each set, in its order of ranks. Another may have the same ones.

        Collective over `allgather`, which spans at least the members. Ids agree between ranks for
        as long as it always spans the world. Cost: a few exchanges, however many sets there are.
        """
        first_id = self._agree_on(sets, allgather)
        self._next_context_id = first_id + len(sets)
        added = []
        for index, (hosts, memory) in enumerate(self._memory.attach(sets, allgather)):
            ranks, engine = sets[index], None
            if self.rank in ranks:
                engine = self.core.add_engine(first_id + index, ranks, hosts, memory)
                self._memberships += 1
            added.append(self._register(ranks, engine))
        return added

    def restore_sets(self, sets: Mapping[int, Ranks], allgather: Allgather) -> None:
        """Add an earlier world's sets, under their ids. Each has those of its ranks that exist."""
        present = {key: tuple(r for r in ranks if r < self.size) for key, ranks in sets.items()}
        filled = [key for key in sets if present[key]]
        empty = [key for key in sets if not present[key]]
        unused = [key for key in range(1, max(sets, default=0)) if key not in sets]
        self._freed_ids.extend([*filled, *empty, *unused])
        if filled:
            self.add_sets([present[key] for key in filled], allgather)
        for _ in empty:
            self._register((), None)
        for key, ranks in sets.items():
            self.sets[key].asked = ranks

    def _agree_on(self, sets: Sequence[Ranks], allgather: Allgather) -> int:
        """The first set's context id. All ranks raise if the sets differ or pass a limit."""
        memberships = self._memberships + sum(self.rank in ranks for ranks in sets)
        own = self.rank, hash(tuple(sets)), memberships, self._next_context_id
        ranks, hashes, counts, ids = zip(*allgather(own), strict=True)
        first_id: int = max(ids)
        if len(set(hashes)) > 1:
            other = next(rank for rank, h in zip(ranks, hashes, strict=True) if h != hashes[0])
            problem = f"ranks {ranks[0]} and {other} need different sets. Make the same calls."
        elif max(counts) > _core.MOST_PROCESS_SETS:
            problem = (
                f"rank {ranks[counts.index(max(counts))]} would belong to {max(counts)} process "
                f"sets, and the most is {_core.MOST_PROCESS_SETS}. Remove one of its sets first."
            )
        elif first_id + len(sets) > self.core.context_ids:
            problem = (
                f"{first_id} process sets have existed, and MPI has no tags for more. Reuse sets, "
                "or call shutdown and init."
            )
        else:
            return first_id
        raise ValueError(explain("add_process_set", problem))

    def _register(self, ranks: Ranks, engine: _core.Engine | None) -> RegisteredSet:
        free_id = self._freed_ids.popleft() if self._freed_ids else len(self.sets)
        self.sets[free_id] = added = RegisteredSet(free_id, ranks, engine)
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
            self._memberships -= 1
            self.core.remove_engine(removed.engine)

    def stop(self) -> None:
        """Fail all that is pending. The other ranks hear of it at `core.leave`, or at exit."""
        for registered in self.sets.values():
            registered.unbind()
        self.sets.clear()
        self._by_ranks.clear()
        if self._teller:
            self._teller.stop()
        self.core.stop()

    def try_release(self) -> bool:
        """Free the transport, and return True, if every rank has left or it can do without."""
        outlives_peers = self.bootstrap.outlives_peers
        if not (self.core.all_have_left() or (outlives_peers and self.core.transport_failure())):
            return False
        self.core.release()
        # MPI would hand a message that nobody received to the next communicator of that id.
        if outlives_peers or self.core.ended_cleanly():
            self.bootstrap.close()
        return True


def _distinct_names(names: Mapping[int, str]) -> dict[int, str]:
    """By each host's lowest rank. Containers may share a name, and then get that rank too."""
    uses = Counter(names.values())
    return {host: name if uses[name] == 1 else f"{name}#{host}" for host, name in names.items()}
