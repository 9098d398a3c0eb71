"""The integer handles by which callers know their asynchronous calls."""

import itertools
from collections.abc import Callable
from typing import Any

from hvd._common import explain
from hvd._core import Work
from hvd.exceptions import ShutdownError

Finish = Callable[[list[Any]], Any]  # makes a call's result from its work's

# Apart, since a tuple for each of thousands of pending calls would keep Python's collector busy.
_pending: dict[int, Work] = {}
_finishes: dict[int, Finish] = {}
_cleared: set[int] = set()
_numbers = itertools.count(1)


class ClearedHandleError(ShutdownError, ValueError):
    """A handle has outlived its job. Horovod raises ValueError for that."""


def issue(work: Work, finish: Finish | None = None) -> int:
    handle = next(_numbers)
    _pending[handle] = work
    if finish is not None:
        _finishes[handle] = finish
    return handle


def clear() -> None:
    """Let go of the tensors of all calls that were never synchronized."""
    _cleared.update(_pending)
    _pending.clear()
    _finishes.clear()


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return without waiting.

    Raises `ValueError` for a handle that is unknown or has been synchronized.
    """
    work = _pending.get(handle)
    if work is None:
        _refuse_if_cleared("poll", handle)
        problem = f"handle {handle!r} is unknown or has been synchronized. Poll before that."
        raise ValueError(explain("poll", problem))
    return work.done()


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call, and return its result or raise its error.

    A handle that is unknown or has been synchronized gives None. A wait that Ctrl-C has interrupted
    can be repeated.
    """
    work = _pending.pop(handle, None)
    if work is None:
        _refuse_if_cleared("synchronize", handle)
        return None
    finish = _finishes.pop(handle, None)
    try:
        return work.wait() if finish is None else finish(work.wait())
    except BaseException:
        if not work.done():  # an interrupted wait can be repeated
            _pending[handle] = work
            if finish is not None:
                _finishes[handle] = finish
        raise


def _refuse_if_cleared(operation: str, handle: int) -> None:
    if handle in _cleared:
        problem = (
            f"Horovod has been shut down since handle {handle} was issued, and its result is gone. "
            "Synchronize before shutdown."
        )
        raise ClearedHandleError(explain(operation, problem))
