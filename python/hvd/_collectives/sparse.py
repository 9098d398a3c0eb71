"""Sparse allreduce: every rank's entries are gathered, and repeated indices are left in."""

import sys
from typing import Any

import numpy as np

from hvd._collectives import requests
from hvd._collectives.handles import Pending
from hvd._common import explain, ops
from hvd._process_set import ProcessSet, engine_of
from hvd._sparse import IndexedSlices


def sparse_allreduce(
    tensor: Any,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    *,
    joinable: bool = False,
    blocking: bool = False,
) -> Pending:
    """Reduce IndexedSlices or a torch COO tensor. The Pending yields the same kind."""
    size = engine_of(process_set, "allreduce").size
    if op not in (ops.Average, ops.Sum):
        problem = f"a sparse tensor has no {ops.NAMES[op]}. Use Sum or Average, or make it dense."
        raise NotImplementedError(explain("allreduce", problem))
    sliced = isinstance(tensor, IndexedSlices)
    if sliced:
        indices, values = tensor.indices, tensor.values
        _check_slices(indices, values)
        dense_shape = () if tensor.dense_shape is None else tuple(map(int, tensor.dense_shape))
    else:
        indices, values, dense_shape = tensor._indices().t(), tensor._values(), tuple(tensor.shape)
    if prescale != 1:
        values = values * prescale

    def finish(gathered: list[Any]) -> Any:
        indices, values, _ = gathered
        if op == ops.Average:
            values = values / size
        if postscale != 1:
            values = values * postscale
        if sliced:
            return IndexedSlices(values, indices, tensor.dense_shape)
        torch = sys.modules["torch"]
        return torch.sparse_coo_tensor(indices.t(), values, dense_shape, check_invariants=False)

    parts = [indices, values, _shape_witness(dense_shape)]
    pending = requests.allgather(parts, name, process_set, joinable=joinable, blocking=blocking)
    return pending.then(finish)


def _shape_witness(dense_shape: tuple[int, ...]) -> Any:
    """An array with no elements, by which the ranks' dense shapes are checked to agree."""
    return np.empty((0, *dense_shape), np.uint8)


def _check_slices(indices: Any, values: Any) -> None:
    shapes = [tuple(getattr(part, "shape", ())) for part in (indices, values)]
    if not shapes[0] or shapes[0][:1] != shapes[1][:1]:
        problem = (
            f"IndexedSlices has indices of shape {shapes[0]} and values of shape {shapes[1]}. "
            "Pass two arrays, with one index for each row of values."
        )
        raise ValueError(explain("allreduce", problem))
