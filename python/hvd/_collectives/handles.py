"""The integer handles by which callers know their asynchronous calls."""

import itertools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from hvd._common import explain
from hvd._core import Work

Finish = Callable[[list[Any]], Any]  # makes a call's result from its work's

_first: Finish = itemgetter(0)

# Apart, since a tuple for each of thousands of pending calls would keep Python's collector busy.
_pending: dict[int, Work] = {}
_finishes: dict[int, Finish] = {}
_numbers = itertools.count(1)


def issue(work: Work, finish: Finish = _first) -> int:
    handle = next(_numbers)
    _pending[handle], _finishes[handle] = work, finish
    return handle


def clear() -> None:
    _pending.clear()
    _finishes.clear()


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return without waiting."""
    work = _pending.get(handle)
    if work is None:
        problem = f"handle {handle!r} is unknown or has been synchronized. Poll before that."
        raise ValueError(explain("poll", problem))
    return work.done()


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call and return its result; None if that has been collected."""
    work = _pending.pop(handle, None)
    if work is None:
        return None
    finish = _finishes.pop(handle, _first)
    try:
        return finish(work.wait())
    except BaseException:
        if not work.done():  # an interrupted wait can be repeated
            _pending[handle], _finishes[handle] = work, finish
        raise
