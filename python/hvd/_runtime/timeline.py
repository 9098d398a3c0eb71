"""The timeline: a Chrome trace of rank 0's requests, or of all ranks'."""

import os

from hvd import _collectives
from hvd._common import Sum, explain
from hvd._runtime.current import require_world
from hvd._runtime.world import World


def start_timeline(
    file_path: str | os.PathLike[str], mark_cycles: bool = False, *, all_ranks: bool = False
) -> None:
    """Have rank 0 record its collectives in `file_path`, as a Chrome trace that replaces the file.

    `mark_cycles` also marks each round in which the ranks match their calls. With `all_ranks`,
    every rank is recorded, and all must call this and `stop_timeline`. Raises `OSError` if the file
    cannot be written.

    While a timeline records, each round takes two more exchanges. These also set every rank's times
    to rank 0's clock, to within the length of one exchange.
    """
    world = require_world("start_timeline")
    if world.stops_timeline_together or world.rank != 0:
        stop_timeline()
    failure = None
    try:
        if all_ranks or world.rank == 0:
            world.core.start_timeline(os.fsencode(file_path), bool(mark_cycles), bool(all_ranks))
    except OSError as error:
        problem = explain("start_timeline", f"{error.strerror}. Choose a path that can be written")
        failure = OSError(error.errno, problem, os.fspath(file_path))
    if all_ranks:  # this round also sets the ranks' clocks
        failure = _collectives.broadcast_object(failure, name="hvd.start_timeline")
        world.stops_timeline_together = failure is None
        if failure and world.rank != 0:
            world.core.close_timeline()
    if failure:
        raise failure


def stop_timeline() -> None:
    """Stop recording the timeline, and close its file."""
    world = require_world("stop_timeline")
    world.core.stop_timeline()
    if world.stops_timeline_together:
        world.stops_timeline_together = False
        while _collectives.allreduce(world.core.parcel_balance(), name="hvd.stop_timeline", op=Sum):
            pass
        world.core.close_timeline()


def start_timeline_if_set(world: World) -> None:
    """A variable that was left in the environment must not end the job."""
    settings = world.settings
    if settings.timeline in ("", "DYNAMIC"):
        return
    try:
        all_ranks = settings.timeline_of_all_ranks
        start_timeline(settings.timeline, settings.timeline_marks_rounds, all_ranks=all_ranks)
        world.stops_timeline_together = False  # the script does not know that it should
    except OSError as error:
        if world.rank == 0:
            world.core.warn(
                f"no timeline is written: HOROVOD_TIMELINE={settings.timeline!r} cannot be opened "
                f"({os.strerror(error.errno or 0)}). Choose a path that rank 0 can write."
            )
