"""Which part of a larger tensor a parameter or a buffer holds.

Placements are kept beside the tensors and not on them, so a saved state dict is plain data.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hvd._core import raw_grad
from hvd._process_set import ProcessSet
from hvd.torch._group import Group

_placements: Any = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Placement:
    """Which part of a larger tensor a shard is.

    The full tensor has `shape`, and is split along `dim` among `group`. Member i's shard joins the
    indices in `shares[i]`, in that order. `group.process_set` has the members, and
    `group.replicas()`, which all ranks call, the ranks that hold the same shard, or None.
    """

    shape: tuple[int, ...]
    dim: int
    shares: tuple[tuple[range, ...], ...]
    group: Group

    @property
    def ranges(self) -> tuple[range, ...]:
        """The indices along `dim` that this rank holds."""
        return self.shares[self.group.index]

    def shard_shape(self, member: int | None = None) -> tuple[int, ...]:
        """The shape of a member's shard; by default this rank's."""
        length = sum(map(len, self.ranges if member is None else self.shares[member]))
        return (*self.shape[: self.dim], length, *self.shape[self.dim + 1 :])

    def views(self, full: torch.Tensor, member: int | None = None) -> Iterator[torch.Tensor]:
        """A view of `full` for each of a member's ranges."""
        for part in self.ranges if member is None else self.shares[member]:
            yield full[(*[slice(None)] * self.dim, slice(part.start, part.stop, part.step))]

    def pieces(self, shard: torch.Tensor, member: int | None = None) -> tuple[torch.Tensor, ...]:
        """A view of a member's `shard` for each of its ranges."""
        ranges = self.ranges if member is None else self.shares[member]
        return tuple(shard.split(list(map(len, ranges)), self.dim))

    def take(self, full: torch.Tensor, member: int | None = None) -> torch.Tensor:
        """A copy of a member's shard of `full`; by default this rank's."""
        return torch.cat(list(self.views(full, member)), self.dim)


def place(tensor: torch.Tensor, placement: Placement) -> None:
    _placements[tensor] = placement


def placement_of(tensor: torch.Tensor) -> Placement | None:
    """The `Placement` of a parameter or a buffer that is a shard, or None if it is whole."""
    placement: Placement | None = _placements.get(tensor)
    return placement


def all_shards() -> list[tuple[torch.Tensor, Placement]]:
    return list(_placements.items())


def replicas_of(tensor: torch.Tensor, within: ProcessSet) -> ProcessSet | None:
    """The members of `within` that hold what this rank holds; None for a shard that none shares."""
    placement = placement_of(tensor)
    return within if placement is None else placement.group.replicas(within)


def placements_of(values: Iterable[object]) -> list[Placement | None]:
    """As `placement_of`, but it also knows a shard's gradient, and any alias of either."""
    by_extent = {}
    with torch._C.DisableTorchFunctionSubclass():
        for tensor, placement in list(_placements.items()):
            by_extent[_extent(tensor)] = placement
            if tensor.is_leaf and (grad := raw_grad(tensor)) is not None:
                by_extent[_extent(grad)] = placement
        return [by_extent.get(_extent(value)) if by_extent else None for value in values]


def _extent(value: object) -> object:
    """Where a tensor's elements lie, which is the same for a reshaped alias."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return id(value)
    # The storage's identity and not its address, which empty shards lack.
    return value.untyped_storage()._cdata, value.storage_offset(), value.numel()
