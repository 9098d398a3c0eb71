"""Collectives on Python objects, which travel pickled."""

import pickle
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import numpy.typing as npt

from hvd._collectives import requests
from hvd._common import explain, require_rank
from hvd._process_set import ProcessSet, engine_of, global_process_set
from hvd.exceptions import HorovodInternalError

T = TypeVar("T")

_Bytes = npt.NDArray[np.uint8]
_NOTHING = np.empty(0, np.uint8)


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """The root's `obj`, on every rank. What the other ranks pass is ignored."""
    engine_of(process_set, "broadcast_object")
    is_root = require_rank("broadcast_object") == root_rank
    data, failure = _pickled(obj) if is_root else (_NOTHING, None)

    def share(array: Any, suffix: str) -> None:
        full_name = f"{name}.{suffix}" if name else None
        requests.broadcast(
            [array], root_rank, full_name, process_set, in_place=True, blocking=True
        ).result()

    length = np.array(data.size)
    share(length, "sz")
    if length == 0:
        raise failure or _unpicklable("broadcast_object", root_rank)
    if not is_root:
        data = np.empty(length, np.uint8)
    share(data, "t")
    return obj if is_root else pickle.loads(data.data)


def allgather_object(
    obj: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """Every member's `obj`, in rank order."""
    return gather(obj, name, process_set, joinable=False)


def gather(obj: T, name: str | None, process_set: ProcessSet, joinable: bool) -> list[T]:
    """If `joinable`, ranks that have joined are left out, and not a mistake."""
    engine_of(process_set, "allgather_object")
    data, failure = _pickled(obj)
    parts = [np.array([data.size]), data]
    lengths, joined = requests.allgather(
        parts, name, process_set, grouped=True, joinable=joinable, blocking=True
    ).result()
    if not lengths.all():
        raise failure or _unpicklable(
            "allgather_object", (process_set.ranks or [])[lengths.argmin()]
        )
    return [pickle.loads(part.data) for part in np.split(joined, np.cumsum(lengths)[:-1])]


def _pickled(obj: object) -> tuple[_Bytes, Exception | None]:
    """A failure is raised only after the others have heard of it, by being sent no bytes."""
    try:
        return np.frombuffer(bytearray(cloudpickle.dumps(obj)), np.uint8), None
    except Exception as failure:
        return _NOTHING, failure


def _unpicklable(operation: str, rank: int) -> Exception:
    problem = f"rank {rank} could not pickle its object. The error on that rank says why."
    return HorovodInternalError(explain(operation, problem))
