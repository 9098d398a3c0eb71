"""The world that `init` made, and this process's place in it."""

from collections.abc import Callable

from hvd._bootstrap import MpiBootstrap
from hvd._common import NOT_INITIALIZED
from hvd._runtime.world import World

_world: World | None = None
_watchers: list[Callable[[], None]] = []


def current_world() -> World | None:
    return _world


def require_world(operation: str) -> World:
    """The world, or a ValueError that tells the caller of `operation` to initialise."""
    if _world is None:
        raise ValueError(f"{operation}: {NOT_INITIALIZED}")
    return _world


def set_world(world: World | None) -> None:
    global _world
    _world = world
    announce_change()


def watch(watcher: Callable[[], None]) -> None:
    """Call `watcher` now, and after every change of the world or of its process sets."""
    _watchers.append(watcher)
    watcher()


def announce_change() -> None:
    for watcher in _watchers:
        watcher()


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not since."""
    return _world is not None


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return require_world("rank").rank


def size() -> int:
    """The number of processes."""
    return require_world("size").size


def local_rank() -> int:
    """This process's number among those on its host."""
    return require_world("local_rank").local_rank


def local_size() -> int:
    """The number of processes on this host."""
    world = require_world("local_size")
    return world.host_sizes[world.hosts[world.rank]]


def cross_rank() -> int:
    """This process's number among those with the same local rank, one on each host."""
    world = require_world("cross_rank")
    return world.cross_ranks.index(world.rank)


def cross_size() -> int:
    """The number of processes with this one's local rank."""
    return len(require_world("cross_size").cross_ranks)


def is_homogeneous() -> bool:
    """Whether all hosts run equally many processes."""
    return len(set(require_world("is_homogeneous").host_sizes.values())) == 1


def uses_nccl() -> bool:
    """Whether GPU tensors go by NCCL, or else raise."""
    return _world is not None and _world.settings.gpu == "nccl"


def mpi_threads_supported() -> bool:
    """Whether MPI granted MPI_THREAD_MULTIPLE, so that other code may use it at the same time."""
    bootstrap = require_world("mpi_threads_supported").bootstrap
    return isinstance(bootstrap, MpiBootstrap) and bootstrap.is_thread_safe
