"""Where survivors and newcomers meet after a change of ranks, and find out if they can go on."""

import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

from hvd import _collectives, _runtime
from hvd._bootstrap import Message
from hvd._runtime import recovery
from hvd.elastic import _launcher

_NAME = "elastic.meeting"


class Position(NamedTuple):
    """How far a script has come. Ranks can go on together only from the same."""

    calls: int  # of `run`, with this one
    call: tuple[str, ...]
    sets: list[tuple[int, ...]]  # that it added before its first


has_had_newcomers = False  # or else all ranks have been running since the same moment


def meet(position: Position | None, objection: str | None) -> None:
    """Return on all ranks, or have the job restart. Cost: one small allgather."""
    global has_had_newcomers
    has_had_newcomers |= recovery.is_newcomer()
    recovery.begin_meeting(_runtime.require_world("elastic.run"))
    objection = objection or next(filter(None, (find() for find in recovery.obstacles)), None)
    own = position, objection, has_had_newcomers
    positions, objections, news = zip(*_collectives.allgather_object(own, _NAME), strict=True)
    for rank, theirs in enumerate(positions):
        if reason := objections[rank] or _difference(positions[0], theirs):
            restart_all(f"on rank {rank}, {reason}")
    has_had_newcomers = any(news)
    for start_afresh in recovery.fresh_starts:
        start_afresh()


def check_leftovers(finders: Iterable[Callable[[], str | None]]) -> None:
    """After the reset callbacks, which may have replaced them. Cost: one small allgather."""
    own = next(filter(None, (find() for find in finders)), None)
    for rank, reason in enumerate(_collectives.allgather_object(own, _NAME)):
        if reason:
            restart_all(f"on rank {rank}, {reason}")


def check_replicas(shared: dict[str, object]) -> None:
    """What no commit holds starts again on a newcomer, such as a counter, and the replicas part."""
    first, *others = _collectives.allgather_object(shared, _NAME)
    for rank, theirs in enumerate(others, 1):
        for what in first:
            if theirs.get(what) != first[what]:
                restart_all(
                    f"the {what} are {first[what]} on rank 0 and {theirs.get(what)} on rank "
                    f"{rank}. What sets them will start afresh, unless you put it in the state"
                )


def restart_all(reason: str) -> NoReturn:
    """All ranks call this."""
    if _runtime.rank() == 0:
        news = f"hvd: every rank starts its script again, from the last commit, since {reason}."
        print(news, file=sys.stderr, flush=True)
    assert _launcher.caller is not None
    _launcher.caller.ask(Message.RESIZE)  # each, or to lose one rank would pass this off as the end
    _launcher.limit_time_to_leave()
    raise SystemExit(0)


def _difference(first: Position, other: Position) -> str | None:
    if (first.calls, first.call) != (other.calls, other.call):
        return "the script has come to another call of elastic.run than on rank 0"
    if first.sets != other.sets:
        return f"the script has added the process sets {other.sets}, and on rank 0 {first.sets}"
    return None


recovery.objectors.append(lambda reason: meet(None, reason))
