"""Tensors of which each rank looks after one slice.

A tensor is cut on its own, by its elements in row-major order. So its slices do not move when other
parameters are added, frozen or thawed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Final

from torch import Tensor

from hvd._common import share_start
from hvd._process_set import ProcessSet, engine_of

# A tensor that is not contiguous is gathered into a copy. More at once takes more memory for those;
# less takes more exchanges.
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
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Callable[[], None]:
    """Start to reduce this rank's slice of each tensor in place, and return what waits for that."""
    flats = [tensor.detach().reshape(-1) for tensor in tensors]
    engine = engine_of(process_set, "reducescatter")
    owns = [flat[own_span(flat, process_set)] for flat in flats]
    work = engine.submit("reducescatter", flats, owns, name, op, prescale, postscale)

    def wait() -> None:
        work.wait()
        for flat, tensor in zip(flats, tensors, strict=True):
            _write_back(flat, tensor)

    return wait


def gather_into(pairs: Sequence[tuple[Tensor, Tensor]], name: str, among: ProcessSet) -> None:
    """For each (tensor, this rank's slice), fill the tensor with the slices of all ranks."""
    for batch in _batches(pairs):
        # A shard's own `detach` is Python, and would mark its result.
        flats = [Tensor.detach(tensor).reshape(-1) for tensor, _ in batch]
        engine_of(among, "allgather").run("allgather", [own for _, own in batch], flats, name)
        for (tensor, _), flat in zip(batch, flats, strict=True):
            if not tensor.is_contiguous():  # which spares most tensors a call
                _write_back(flat, tensor)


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


def _write_back(flat: Tensor, tensor: Tensor) -> None:
    if not tensor.is_contiguous():  # or else `flat` is a view
        tensor.detach().copy_(flat.view(tensor.shape))
