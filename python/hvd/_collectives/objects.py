"""Collectives on Python objects, which travel pickled."""

import pickle
from typing import TypeVar

import cloudpickle
import numpy as np
import numpy.typing as npt

from hvd._collectives.failures import explaining, failing
from hvd._common import require_rank
from hvd._process_set import ProcessSet, engine_of, global_process_set

T = TypeVar("T")


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Return the root's `obj` on every rank. What the other ranks pass is ignored.

    It travels by cloudpickle, and the root gets its own object back. If it cannot be pickled, the
    root raises that error and the others `RankError`.

    As in Horovod and torch, a pickled GPU tensor arrives on the GPU with the index that it had on
    the root. Move it to the CPU first, or use `broadcast`, which keeps each rank's device.
    """
    engine = engine_of(process_set, "broadcast_object")
    is_root = require_rank("broadcast_object") == root_rank
    length_name, data_name = (f"{name}.{suffix}" if name else None for suffix in ("sz", "t"))
    with failing("broadcast", length_name, process_set):
        data = _pickled(obj) if is_root else np.empty(0, np.uint8)
    with explaining("broadcast_object"):
        (length,) = engine.run("broadcast", [data.size], None, length_name, root=root_rank)
    with failing("broadcast", data_name, process_set):
        both = [data if is_root else np.empty(length, np.uint8)]
    with explaining("broadcast_object"):
        engine.run("broadcast", both, both, data_name, root=root_rank)
    return obj if is_root else pickle.loads(both[0].data)


def allgather_object(
    obj: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """Return a list of every rank's `obj`, in rank order. They travel as in `broadcast_object`."""
    with explaining("allgather_object"):
        return gather_objects(obj, name, process_set, joinable=False)


def gather_objects(obj: T, name: str | None, process_set: ProcessSet, joinable: bool) -> list[T]:
    """If `joinable`, ranks that have joined are left out, and not a mistake."""
    engine = engine_of(process_set, "allgather_object")
    with failing("allgather", name, process_set, grouped=True):
        data = _pickled(obj)
    parts = [np.array([data.size]), data]
    lengths, joined = engine.run("allgather", parts, None, name, grouped=True, joinable=joinable)
    return [pickle.loads(part.data) for part in np.split(joined, np.cumsum(lengths)[:-1])]


def _pickled(obj: object) -> npt.NDArray[np.uint8]:
    return np.frombuffer(bytearray(cloudpickle.dumps(obj)), np.uint8)
