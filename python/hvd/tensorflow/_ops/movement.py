"""The collectives that do no arithmetic, and the ops that give this rank's numbers."""

import operator
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from hvd._common import explain
from hvd._process_set import ProcessSet, global_process_set
from hvd.tensorflow._ops import kernels, provenance


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """All ranks' tensors, concatenated in rank order along dimension 0, whose length may differ."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """`allgather` of several tensors as one request."""
    tensors = list(tensors)
    if not tensors:
        return []
    results = kernels.collective(
        "Allgather", tensors, name, process_set, ignore_name_scope=ignore_name_scope
    )
    provenance.note_by_hand(results, process_set)
    return results


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """A copy of the root's tensor. `root_rank` is a global rank, also in a process set."""
    attributes = {"root_rank": operator.index(root_rank), "ignore_name_scope": ignore_name_scope}
    return kernels.collective("Broadcast", [tensor], name, process_set, **attributes)[0]


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[j]` consecutive rows to rank j, and return what arrives, in rank order.

    Without `splits` the parts are equal. With them, the result is `(tensor, received_splits)`.
    """
    counts = tf.convert_to_tensor([] if splits is None else splits, dtype_hint=tf.int32)
    if not counts.dtype.is_integer or counts.shape.rank not in (1, None):
        problem = f"splits is {splits!r}. Pass one integer for each rank."
        raise tf.errors.InvalidArgumentError(None, None, explain("alltoall", problem))
    arguments = {
        "splits": tf.saturate_cast(counts, tf.int32),
        "ignore_name_scope": ignore_name_scope,
    }
    received, received_splits = kernels.collective(
        "Alltoall", [tensor], name, process_set, **arguments
    )
    return received if splits is None else (received, received_splits)


def join() -> Any:
    """Declare this rank out of data, wait until all are, and return the last rank to have joined.

    Meanwhile this rank adds zeros to the others' allreduces, and no rows to their sparse gradients.
    In a `tf.function`, `join` waits for all that comes before it, and all that follows waits for
    it.
    """
    return kernels.join()


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The size of a process set at the time when the op runs."""
    return kernels.query("size", name, process_set_id)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """1 if this rank belongs to the process set at the time when the op runs, else 0."""
    return kernels.query("process_set_included", name, process_set_id)


def rank_op(name: str | None = None) -> Any:
    """`rank()` at the time when the op runs."""
    return kernels.query("rank", name)


def local_rank_op(name: str | None = None) -> Any:
    """`local_rank()` at the time when the op runs."""
    return kernels.query("local_rank", name)


def local_size_op(name: str | None = None) -> Any:
    """`local_size()` at the time when the op runs."""
    return kernels.query("local_size", name)
