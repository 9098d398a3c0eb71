"""Collectives on plain values. They return the backend's tensors, or NumPy's in a v1 graph."""

from typing import Any

from hvd._common import explain, ops
from hvd._compression import NoneCompressor
from hvd._keras import backend_of, default_keras

_keras = default_keras()
_backend = backend_of(_keras)

Compression = _backend.Compression


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = NoneCompressor,
) -> Any:
    """Combine `value` over the ranks, element by element. `op` is `Average` by default.

    Like the other collectives here, it takes numbers, arrays and tensors, and returns a tensor of
    Keras's backend, or a NumPy array in a v1 graph.
    """
    return _backend.collective(
        _keras,
        "allreduce",
        value,
        name=name,
        op=ops.resolve("allreduce", op, average),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        compression=compression,
    )


def allgather(value: Any, name: str | None = None) -> Any:
    """All ranks' values, concatenated in rank order along dimension 0."""
    return _backend.collective(_keras, "allgather", value, name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """The root's `value`."""
    return _backend.collective(_keras, "broadcast", value, root_rank=root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: int = ops.Average) -> Any:
    """This rank's share of the rows of the reduced `value`."""
    return _backend.collective(_keras, "reducescatter", value, name=name, op=op)


def broadcast_global_variables(root_rank: int) -> None:
    """Overwrite a v1 graph's global variables with the root's. Elsewhere, raise `RuntimeError`."""
    variables = _backend.global_variables()
    if variables is None:
        problem = "only v1 graphs have global variables. Use BroadcastGlobalVariablesCallback."
        raise RuntimeError(explain("broadcast_global_variables", problem))
    _backend.broadcast_variables(_keras, variables, root_rank)
