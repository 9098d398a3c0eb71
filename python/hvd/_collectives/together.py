"""Set-up steps in which all ranks succeed, or all raise."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import cloudpickle

from hvd._collectives.failures import as_raised, failing
from hvd._collectives.objects import gather_objects
from hvd._common import explain, require_rank
from hvd._process_set import ProcessSet, global_process_set
from hvd.exceptions import RankError

T = TypeVar("T")

_NAME = "hvd.all_or_none"
# One for all operations, so that ranks in different ones meet and do not wait for each other.
_SAME_NAME = "hvd.require_same"
_SAME_CALL = "Make the same call on every rank."


@contextmanager
def all_or_none(
    operation: str, process_set: ProcessSet | None = global_process_set
) -> Iterator[dict[str, object]]:
    """Raise on all members if the block raises on any, or if they fill the dictionary unequally.

    With None, this rank is on its own. Cost: one small allgather.
    """
    same: dict[str, object] = {}
    if process_set is None:
        yield same
        return
    require_rank(operation)
    with failing("allgather", _NAME, process_set, grouped=True):
        yield same
    try:
        everyones = _by_rank(same, _NAME, process_set)
    except RankError as error:
        raise as_raised(operation, error) from None
    for what in next(iter(everyones.values())):
        check_same(operation, what, {rank: own.get(what) for rank, own in everyones.items()})


def require_same(
    operation: str,
    what: str,
    value: object,
    mend: str = _SAME_CALL,
    error: type[Exception] = ValueError,
) -> None:
    """Raise on all ranks unless all passed an equal `value`. Cost: one small allgather."""
    with failing("allgather", _SAME_NAME, global_process_set, grouped=True):
        digest = hashlib.sha256(cloudpickle.dumps((operation, value))).digest()
    if len(set(_by_rank(digest, _SAME_NAME, global_process_set).values())) == 1:
        return
    # Equal values may pickle differently, so only now do they travel.
    calls = _by_rank((operation, value), _SAME_NAME, global_process_set)
    check_same(operation, "the call", {rank: call[0] for rank, call in calls.items()})
    check_same(operation, what, {rank: call[1] for rank, call in calls.items()}, mend, error)


def check_same(
    operation: str,
    what: str,
    values: Mapping[int, object],
    mend: str = _SAME_CALL,
    error: type[Exception] = ValueError,
) -> None:
    """`require_same`, for a caller that has each rank's value already."""
    (first, expected), *others = values.items()
    for rank, value in others:
        if value != expected:
            problem = f"{what} is {expected} on rank {first} and {value} on rank {rank}. {mend}"
            raise error(explain(operation, problem))


def _by_rank(value: T, name: str, process_set: ProcessSet) -> dict[int, T]:
    values = gather_objects(value, name, process_set, joinable=False)
    return dict(zip(process_set.ranks or (), values, strict=True))
