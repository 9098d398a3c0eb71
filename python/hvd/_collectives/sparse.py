"""Sparse allreduce: every rank's entries are gathered, and repeated indices are left in."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from hvd._collectives.handles import Finish
from hvd._common import explain, ops
from hvd._process_set import ProcessSet, engine_of
from hvd._sparse import IndexedSlices


def start_sparse_allreduce(
    tensor: Any,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    *,
    joinable: bool = False,
) -> Callable[[], Any]:
    """Returns what waits for the result. If `joinable`, ranks that have joined add no entries."""
    engine = engine_of(process_set, "allreduce")
    parts, finish = as_allgather(tensor, op, prescale, postscale, engine.size)
    work = engine.submit("allgather", parts, None, name, joinable=joinable)
    return lambda: finish(work.wait())


def as_allgather(
    tensor: Any, op: int, prescale: float, postscale: float, size: int
) -> tuple[list[Any], Finish]:
    """What to gather for IndexedSlices or a torch COO tensor, and what makes the result of it."""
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

    return [indices, values, _shape_witness(dense_shape)], finish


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
