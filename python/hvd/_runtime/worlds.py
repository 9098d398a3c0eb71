"""What all worlds of a process share, whether `init` made them or torch.distributed."""

import atexit

from hvd import _core
from hvd._arrays import gpu
from hvd._bootstrap import Bootstrap
from hvd._common import Settings, read_settings
from hvd._runtime.world import World
from hvd.exceptions import HorovodInternalError

_running: list[World] = []
_has_had_one = False


def refuse_forked_child(operation: str) -> None:
    if _has_had_one and _core.is_forked_child():
        raise HorovodInternalError(
            f"{operation}: this process was forked from a rank, and has no place in the job. Call "
            "hvd only in the rank itself."
        )


def apply_settings() -> Settings:
    settings = read_settings()
    _core.use_vector_path(settings.vector_path)
    return settings


def start(bootstrap: Bootstrap, settings: Settings) -> World:
    global _has_had_one
    world = World(bootstrap, settings)
    if not _running:  # another world may have tensors on the current GPU
        gpu.reset(settings.gpu, world.gpu_problem)
    _running.append(world)
    _has_had_one = True
    return world


def is_running(world: World) -> bool:
    """In a forked child, none is."""
    return world in _running and not _core.is_forked_child()


def stop(world: World) -> None:
    if world in _running:
        _running.remove(world)
        world.stop()


# At exit it is the core that leaves, once it knows that this rank has not failed. Otherwise the
# others' errors about its leaving would bury the cause.
@atexit.register
def stop_all() -> None:
    for world in _running[::-1]:
        stop(world)


def release(past: list[World]) -> None:
    """Free those that can be freed by now, and take them off the list."""
    past[:] = [world for world in past if not world.try_release()]
