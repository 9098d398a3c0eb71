"""This process's place in the job, between `init` and `shutdown`."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from hvd import _core
from hvd._common import NOT_INITIALIZED, Settings


@dataclass(frozen=True)
class World:
    """All that `init` established."""

    core: _core.World
    settings: Settings
    rank: int
    hosts: tuple[int, ...]  # for each rank, the lowest rank on its host
    token: str  # random, and the same on all ranks
    has_mpi: bool
    mpi_threads: bool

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


current: World | None = None


def current_world() -> World | None:
    return current


def require_world(operation: str) -> World:
    """The world, or a ValueError that tells the caller of `operation` to initialise."""
    if current is None:
        raise ValueError(f"{operation}: {NOT_INITIALIZED}")
    return current


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not since."""
    return current is not None


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return require_world("rank").rank


def size() -> int:
    """The number of processes."""
    return len(require_world("size").hosts)


def local_rank() -> int:
    """This process's number among those on its host."""
    return require_world("local_rank").local_rank


def local_size() -> int:
    """The number of processes on this host."""
    world = require_world("local_size")
    return world.host_sizes[world.hosts[world.rank]]


def cross_rank() -> int:
    """This process's number among those with its local rank."""
    world = require_world("cross_rank")
    return world.cross_ranks.index(world.rank)


def cross_size() -> int:
    """The number of processes with this one's local rank."""
    return len(require_world("cross_size").cross_ranks)


def is_homogeneous() -> bool:
    """Whether all hosts run equally many processes."""
    return len(set(require_world("is_homogeneous").host_sizes.values())) == 1


def mpi_threads_supported() -> bool:
    """Whether MPI granted MPI_THREAD_MULTIPLE, so that other code may use it at the same time."""
    return require_world("mpi_threads_supported").mpi_threads
