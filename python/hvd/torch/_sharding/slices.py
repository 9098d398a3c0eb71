"""Tensors of which each rank looks after one slice.

A tensor is cut on its own, by its elements in row-major order. So its slices do not move when other
parameters are added, frozen or thawed.
"""

from collections.abc import Iterator, Sequence
from typing import Final

import torch
from torch import Tensor

from hvd._collectives import Pending, requests
from hvd._common import share_start
from hvd._process_set import ProcessSet, engine_of

# An allgather allocates its result. More than this falls out of the cache and the allocator's pool
# before it is copied to its place; less takes more exchanges.
_GATHER_BYTES: Final = 4 << 20


def is_cut(tensor: Tensor, process_set: ProcessSet) -> bool:
    """False for a tensor too small to give every rank an element, which all keep whole."""
    return 1 < len(process_set.ranks or ()) <= tensor.numel()


def own_span(tensor: Tensor, process_set: ProcessSet) -> slice:
    """The elements that a reducescatter of the flattened `tensor` gives to this rank."""
    engine = engine_of(process_set, "shard_state")
    length, members, rank = tensor.numel(), engine.size, engine.rank
    return slice(share_start(length, members, rank), share_start(length, members, rank + 1))


def own_slice(tensor: Tensor, process_set: ProcessSet) -> Tensor:
    """This rank's elements: a view, if `tensor` is contiguous."""
    return tensor.detach().reshape(-1)[own_span(tensor, process_set)]


def reduce_own(
    tensors: Sequence[Tensor],
    name: str,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Pending:
    """Start to reduce this rank's slice of each tensor in place. The rest stays as it is."""
    flat = [tensor.detach().reshape(-1) for tensor in tensors]

    def place(slices: list[Tensor]) -> None:
        for tensor, elements, reduced in zip(tensors, flat, slices, strict=True):
            elements[own_span(tensor, process_set)] = reduced
            if not tensor.is_contiguous():
                tensor.detach().copy_(elements.view(tensor.shape))

    terms = name, op, prescale, postscale, process_set
    return requests.reducescatter(flat, *terms).then(place)


def gather_into(pairs: Sequence[tuple[Tensor, Tensor]], name: str, among: ProcessSet) -> None:
    """For each (tensor, this rank's slice), fill the tensor with the slices of all ranks."""
    for batch in _batches(pairs):
        slices = [own for _, own in batch]
        wholes = requests.allgather(slices, name, among, blocking=True).result()
        with torch.no_grad():
            for (tensor, _), whole in zip(batch, wholes, strict=True):
                tensor.copy_(whole.view(tensor.shape))


def _batches(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    batch, size = [], 0
    for pair in pairs:
        batch.append(pair)
        size += pair[0].nbytes
        if size >= _GATHER_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
