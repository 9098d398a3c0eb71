"""The integer handles by which callers know their asynchronous calls."""

import itertools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from hvd._common import explain
from hvd._core import Work

Finish = Callable[[list[Any]], Any]  # makes a call's result from its work's

only: Finish = itemgetter(0)

_pending: dict[int, tuple[Work, Finish]] = {}
_numbers = itertools.count(1)


def issue(work: Work, finish: Finish = only) -> int:
    handle = next(_numbers)
    _pending[handle] = work, finish
    return handle


def clear() -> None:
    _pending.clear()


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return without waiting."""
    pending = _pending.get(handle)
    if pending is None:
        problem = f"handle {handle!r} is unknown or has been synchronized. Poll before that."
        raise ValueError(explain("poll", problem))
    return pending[0].done()


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call and return its result; None if that has been collected."""
    pending = _pending.pop(handle, None)
    if pending is None:
        return None
    work, finish = pending
    try:
        return finish(work.wait())
    except BaseException:
        if not work.done():
            _pending[handle] = pending  # an interrupted wait can be repeated
        raise
