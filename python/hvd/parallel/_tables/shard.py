"""One rank's rows of one table, with their optimizer state and the gradients since the step."""

import dataclasses
import math

import numpy as np
import torch

from hvd.parallel._base import ShardedModule, div_shares, initial, mod_shares
from hvd.parallel._tables.config import Table
from hvd.torch._sharding import Group, Placement, place

Gradients = tuple[torch.Tensor, torch.Tensor]  # rows of the shard, and a gradient for each

_CACHE_LINE = 64


def table_placement(rows: int, width: int, sharding: str, group: Group) -> Placement:
    shares = div_shares([rows], group.size) if sharding == "div" else mod_shares(rows, group.size)
    return Placement((rows, width), 0, shares, group)


class TableShard(ShardedModule):
    """`weight` and the optimizer's slots are buffers, so no torch optimizer steps on them."""

    weight: torch.Tensor
    frozen = False  # by `requires_grad_`
    # These three are the same on all ranks, whichever of them hold gradients.
    has_passes = False  # since the last step
    has_scaled_passes = False
    was_discarded = False  # by a model's `zero_grad`, with no pass since

    def __init__(
        self,
        table: Table,
        group: Group,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.table = dataclasses.replace(table, initializer=None)  # which may be the full tensor
        shape = int(table.num_embeddings), int(table.embedding_dim)
        self.placement = placement = table_placement(*shape, table.sharding, group)
        weight = _allocate(placement.shard_shape(), torch.empty(0, device=device, dtype=dtype))
        self._hold("weight", weight, placement)
        _initialize(weight, placement, table)
        for name, value in (table.optimizer._slots() if table.optimizer else {}).items():
            self._hold(name, _allocate(weight.shape, weight).fill_(value), placement)
        self._pending: list[Gradients] = []
        self._unmerged = 0  # rows added since the last merge

    @property
    def trains(self) -> bool:
        return self.table.optimizer is not None and not self.frozen

    def state(self) -> dict[str, torch.Tensor]:
        """`weight`, then the optimizer's slots. These are the shard's own memory."""
        return {name: self.get_buffer(name) for name in self._placements}

    def gradients(self) -> Gradients:
        """The rows of the shard that the next step will update, in order, and their gradients."""
        if not self._pending:
            rows = self.weight.new_empty(0, dtype=torch.int64)
            return rows, self.weight.new_empty((0, self.weight.shape[1]), dtype=self.precision())
        if self._unmerged:
            listed, values = (torch.cat(parts) for parts in zip(*self._pending, strict=True))
            rows, positions = listed.unique(return_inverse=True)
            sums = values.new_zeros((len(rows), values.shape[1])).index_add_(0, positions, values)
            self._pending, self._unmerged = [(rows, sums)], 0
        rows, sums = self._pending[0]
        return rows.to(self.weight.device), sums.to(self.weight.device, self.precision())

    def stand_in(self) -> torch.Tensor:
        """A shard whose `grad` is the very memory of `gradients`."""
        rows, values = self.gradients()
        self._pending = [(rows, values)] if len(rows) else []
        holder = values.new_zeros(()).expand_as(values)
        holder.grad = values
        place(holder, self.placement)
        return holder

    def set_gradients(self, rows: torch.Tensor, values: torch.Tensor) -> None:
        """The inverse of `gradients`."""
        self.zero_grad()
        self.accumulate(rows.clone(), values.clone())

    def add_pass(self, rows: torch.Tensor, values: torch.Tensor, *, scaled: bool) -> None:
        """Take over what one backward pass has sent."""
        self.accumulate(rows, values)
        self.has_passes, self.was_discarded = True, False
        self.has_scaled_passes |= scaled

    def accumulate(self, rows: torch.Tensor, values: torch.Tensor) -> None:
        """Take over gradients for `rows`, which may repeat.

        Merging whenever the list has doubled keeps time and memory in proportion to the rows. On
        the CPU a row's gradients are added in the order they came, whenever the merges fall.
        """
        if len(rows):
            device = self.weight.device
            self._pending.append((rows.to(device), values.to(device, self.precision())))
            self._unmerged += len(rows)
            if self._unmerged > 2 * len(self._pending[0][0]):
                self.gradients()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pending, self._unmerged = [], 0
        self.has_passes = self.has_scaled_passes = self.was_discarded = False

    def discard(self) -> None:
        """`zero_grad`, on a call that may have been meant for the model's parameters alone."""
        had_any = self.has_passes or self.was_discarded
        self.zero_grad()
        self.was_discarded = had_any

    @torch.no_grad()
    def step(self, learning_rate: float | None, rate_factor: float, gradient_scale: float) -> None:
        """Update the rows that have gradients, in time that does not depend on the table's size."""
        rows, grad = self.gradients()
        optimizer = self.table.optimizer
        if optimizer is not None and len(rows):
            rate = optimizer.learning_rate if learning_rate is None else learning_rate
            tensors = self.state().values()
            weight, *slots = (tensor.index_select(0, rows).to(grad) for tensor in tensors)
            weight -= optimizer._change(grad * gradient_scale, rate * rate_factor, *slots)
            for tensor, updated in zip(tensors, (weight, *slots), strict=True):
                tensor.index_copy_(0, rows, updated.to(tensor))
        self.zero_grad()

    def owners(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For each id, the member that holds it and its row there."""
        members = self.placement.group.size
        if self.table.sharding == "mod":
            return ids % members, ids // members
        starts = ids.new_tensor([part.start for (part,) in self.placement.shares])
        owners = torch.bucketize(ids, starts, right=True) - 1
        return owners, ids - starts[owners]

    def extra_repr(self) -> str:
        return f"{self.table}, rows={self.placement.ranges[0]}"

    def precision(self) -> torch.dtype:
        """The dtype of its gradients."""
        return torch.promote_types(self.weight.dtype, torch.float32)


def _allocate(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """On the CPU through NumPy, which asks for huge pages: rows are reached at random."""
    length = math.prod(shape) * like.element_size()
    if not like.is_cpu or not length:
        return like.new_empty(shape)
    memory = np.empty(length + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    storage = torch.from_numpy(memory[start : start + length]).untyped_storage()
    return like.new_empty(0).set_(storage, 0, shape, (shape[1], 1))


def _initialize(weight: torch.Tensor, placement: Placement, table: Table) -> None:
    operation, given = f"Table {table.name!r}", table.initializer

    def draw_given(block: torch.Tensor, generator: torch.Generator) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator.get_state())
            initial.fill_given(operation, "initializer", block, None, given)

    if given is None or callable(given):
        initial.fill_random(weight, placement, _draw_default if given is None else draw_given)
    else:
        initial.fill_given(operation, "initializer", weight, placement, given)


def _draw_default(block: torch.Tensor, generator: torch.Generator) -> None:
    """A normal cut at two deviations, by inverting its distribution function."""
    bound = math.erf(2 / math.sqrt(2))
    block.uniform_(-bound, bound, generator=generator).erfinv_()
    block.mul_(math.sqrt(2 / block.shape[1]))
