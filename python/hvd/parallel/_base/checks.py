"""Bad input on one rank, turned into an error on every rank that would wait for it.

Set-up calls end with an exchange of reports. Forward and backward passes cannot afford one, so a
rank with bad input makes the group's next collective fail instead, and reports follow only then.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch

from hvd import _collectives
from hvd._common import explain
from hvd._process_set import ProcessSet
from hvd.exceptions import HorovodInternalError
from hvd.torch._sharding import Group

T = TypeVar("T")
Terms = dict[str, object]

_CHANNEL = "hvd.parallel"  # one name for every pass, so that ranks out of step fail to match
_KINDS = IndexError, TypeError, ValueError, FileNotFoundError, OSError, RuntimeError, Exception


@contextmanager
def together(operation: str, among: ProcessSet | None) -> Iterator[Terms]:
    """Raise on all of `among` if the block raises on any, or if they put in unequal terms."""
    terms: Terms = {}
    if among is None:
        yield terms
        return
    try:
        yield terms
    except Exception as failure:
        _exchange(among, failure, terms)
        raise
    everyones = _hear_reports(operation, among, terms)
    ranks = among.ranks or []
    for rank, theirs in zip(ranks, everyones, strict=True):
        for key, value in everyones[0].items():
            if theirs.get(key) != value:
                problem = (
                    f"{key} is {value} on rank {ranks[0]} and {theirs.get(key)} on rank {rank}. "
                    "Make the same call on every rank."
                )
                raise ValueError(explain(operation, problem))


@contextmanager
def checking(group: Group, call: Callable[..., object]) -> Iterator[None]:
    """If the block raises, so does the `collective(call, ...)` that the other members run next."""
    try:
        yield
    except Exception as failure:
        if group.size > 1:
            with suppress(HorovodInternalError):
                misfit = np.zeros((group.size, 0), np.int8)  # no pass sends this dtype
                call(misfit, name=_CHANNEL, process_set=group.process_set)
            _exchange(group.process_set, failure, {})
        raise


def collective(call: Callable[..., T], group: Group, *args: Any, **kwargs: Any) -> T:
    """Run one of hvd's blocking collectives among `group`."""
    among = group.process_set
    try:
        return call(*args, name=_CHANNEL, process_set=among, **kwargs)
    except HorovodInternalError as error:
        if "Mismatched" in str(error):  # which every member sees, unlike a stall or an exit
            _hear_reports(_CHANNEL, among, {})
        raise


def whole_number(operation: str, what: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        problem = f"{what} is {value!r}. Pass an integer of {least} or more."
        raise ValueError(explain(operation, problem))
    return operator.index(value)


def check_rate(operation: str, what: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(explain(operation, f"{what} is {value!r}. Pass a number of 0 or more."))


def check_integers(operation: str, what: str, value: object) -> None:
    if not isinstance(value, torch.Tensor) or value.dtype not in (torch.int32, torch.int64):
        found = value.dtype if isinstance(value, torch.Tensor) else type(value).__qualname__
        raise TypeError(
            explain(operation, f"got {found} for {what}. Pass an int64 or int32 tensor.")
        )


def check_ids(operation: str, what: str, ids: torch.Tensor, count: int) -> None:
    """Raise unless `ids` are integers from 0 to `count` - 1."""
    check_integers(operation, what, ids)
    for extreme in map(int, ids.aminmax()) if ids.numel() else ():
        if not 0 <= extreme < count:
            problem = f"{extreme} among {what} is out of range. Pass 0 to {count - 1}."
            raise IndexError(explain(operation, problem))


def _exchange(among: ProcessSet, failure: Exception | None, terms: Terms) -> list[Any]:
    kind = next((kind for kind in _KINDS if isinstance(failure, kind)), None)
    report = (kind, str(failure), {} if failure else terms)
    return _collectives.allgather_object(report, f"{_CHANNEL}.reports", among)


def _hear_reports(operation: str, among: ProcessSet, terms: Terms) -> list[Terms]:
    reports = _exchange(among, None, terms)
    for rank, (kind, message, _) in zip(among.ranks or (), reports, strict=True):
        if kind is not None:
            raise kind(explain(operation, f"rank {rank} failed. {message}")) from None
    return [terms for _, _, terms in reports]
