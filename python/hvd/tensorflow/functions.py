"""Broadcasting variables, and collectives on Python objects."""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import tensorflow as tf

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._gradients import buckets_by_size
from hvd._process_set import ProcessSet, global_process_set
from hvd.exceptions import HorovodInternalError, MismatchError
from hvd.tensorflow._ops import broadcast_strings, kernels

__all__ = [
    "BroadcastGlobalVariablesHook",
    "allgather_object",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
]

T = TypeVar("T")


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Overwrite `variables` with the root's, and return their new values."""
    variables = list(variables)
    for variable in variables:
        if not hasattr(variable, "assign"):
            problem = f"got a {type(variable).__qualname__}. Pass variables, or call broadcast."
            raise ValueError(explain("broadcast_", problem))
    root_rank, name = operator.index(root_rank), name or "HorovodBroadcast_variables"
    is_text = [tf.as_dtype(variable.dtype).base_dtype == tf.string for variable in variables]
    numeric = [i for i in range(len(variables)) if not is_text[i]]
    assigned = {}

    def assign(position: int, value: Any) -> None:
        update = variables[position].assign(tf.stop_gradient(value))
        assigned[position] = tf.convert_to_tensor(variables[position] if update is None else update)

    with kernels.outside_name_scopes():
        # A bucket at a time, so that an eager call needs little spare memory.
        for bucket in buckets_by_size([variables[i] for i in numeric]):
            sent = [variables[numeric[i]] for i in bucket]
            values = kernels.collective("Broadcast", sent, name, process_set, root_rank=root_rank)
            for i, value in zip(bucket, values, strict=True):
                assign(numeric[i], value)
        for position in itertools.compress(range(len(variables)), is_text):
            assign(position, broadcast_strings(variables[position], root_rank, name, process_set))
    return [assigned[position] for position in range(len(variables))]


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Overwrite `variables` with the root's. They may hold numbers or strings.

    In a v1 graph, this returns the op that does so. `inplace` makes no difference.
    """
    assigned = broadcast_(variables, root_rank, None, process_set)
    return None if tf.compat.v1.executing_eagerly_outside_functions() else tf.group(assigned)


def broadcast_global_variables(root_rank: int) -> Any:
    """Return the op that overwrites a v1 graph's global variables with the root's.

    Raises `RuntimeError` in eager execution, which has no global variables.
    """
    if tf.executing_eagerly():
        problem = (
            "eager execution has no global variables. Call broadcast_variables on the model's and "
            "the optimizer's."
        )
        raise RuntimeError(explain("broadcast_global_variables", problem))
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Overwrites the global variables with the root's once a session has set them up."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            with kernels.on_device(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """The root's `obj`, on every rank. This runs at once and adds no op, so needs no `session`."""
    result: T = _in_tensorflow_terms(
        _collectives.broadcast_object, obj, root_rank, name, process_set
    )
    return result


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[T], T]:
    """`broadcast_object` as a function of the object alone."""
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


def allgather_object(
    obj: T,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[T]:
    """Every member's `obj`, in rank order. This runs at once, and needs no `session`."""
    return _in_tensorflow_terms(_collectives.allgather_object, obj, name, process_set)


def _in_tensorflow_terms(function: Callable[..., T], *args: Any) -> T:
    """Call `function`, and give a failure the class that it would have in an op."""
    try:
        return function(*args)
    except HorovodInternalError as error:
        message = str(error)
        if isinstance(error, MismatchError) or not _runtime.is_initialized():
            raise tf.errors.FailedPreconditionError(None, None, message) from None
        op_type = (
            "HorovodBroadcast" if function is _collectives.broadcast_object else "HorovodAllgather"
        )
        raise tf.errors.UnknownError(None, None, f"{message} [{op_type}]") from None
