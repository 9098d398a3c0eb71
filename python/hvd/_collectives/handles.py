"""Submitted requests, and the integer handles by which callers know them."""

import itertools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Protocol

from hvd import _core
from hvd._common import explain

only = itemgetter(0)  # the result of a request for one tensor


class InFlight(Protocol):
    def done(self) -> bool: ...

    def result(self) -> Any:
        """Wait, then return the result or raise the failure."""


class Pending:
    """The core's request, and what makes the caller's result once it is done."""

    __slots__ = ("finish", "request")

    def __init__(self, request: _core.Request, finish: Callable[[], Any]) -> None:
        self.request = request
        self.finish = finish

    def done(self) -> bool:
        return self.request.done()

    def result(self) -> Any:
        self.request.wait()
        return self.finish()

    def then(self, convert: Callable[[Any], Any]) -> "Pending":
        return Pending(self.request, lambda: convert(self.finish()))


_pending: dict[int, InFlight] = {}
_numbers = itertools.count(1)


def issue(pending: InFlight) -> int:
    handle = next(_numbers)
    _pending[handle] = pending
    return handle


def clear() -> None:
    _pending.clear()


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return without waiting."""
    pending = _pending.get(handle)
    if pending is None:
        problem = f"handle {handle!r} is unknown or has been synchronized. Poll before that."
        raise ValueError(explain("poll", problem))
    return pending.done()


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call and return its result; None if that has been collected."""
    pending = _pending.pop(handle, None)
    if pending is None:
        return None
    try:
        return pending.result()
    except BaseException:
        if not pending.done():
            _pending[handle] = pending  # an interrupted wait can be repeated
        raise
