"""An embedding whose rows are split among ranks that all look up the same ids."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from hvd._common import explain
from hvd._process_set import ProcessSet
from hvd.parallel._base import (
    building,
    check_ids,
    checking,
    div_shares,
    initial,
    locate,
    whole_number,
)
from hvd.parallel._layer import ParallelLayer
from hvd.torch._sharding import Placement


class ParallelEmbedding(ParallelLayer):
    """An embedding split by rows over groups of `world_size` ranks; by default over all.

    All members of a group pass the same ids and get all their vectors, for one allreduce. `rank` is
    only checked: it is this rank's position in its group, or its rank in the job. `weight_attr`,
    `name` and `process_set` work as `ColumnParallelLinear`'s `param_attr`, `name` and
    `process_set`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        rank: int | None = None,
        world_size: int | None = None,
        weight_attr: Any = None,
        name: str | None = None,
        *,
        process_set: ProcessSet | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        label = name or type(self).__name__
        with building(label, world_size, process_set) as (group, same):
            rows = whole_number(label, "num_embeddings", num_embeddings)
            same["the size"] = shape = rows, whole_number(label, "embedding_dim", embedding_dim)
            if rank not in (None, group.index, group.ranks[group.index]):
                problem = f"rank is {rank!r}, in the group {list(group.ranks)}. Pass {group.index}."
                raise ValueError(explain(label, problem))
            placement = Placement(shape, 0, div_shares([rows], group.size), group)
            weight = torch.empty(placement.shard_shape(), device=device, dtype=dtype)
            self._adopt(nn.Parameter(weight), placement, name)
            if weight_attr is None:
                self.reset_parameters()
            else:
                initial.fill_given(label, "weight_attr", self.weight, placement, weight_attr)

    def reset_parameters(self) -> None:
        """Draw a Xavier-uniform weight."""
        initial.fill_xavier(self.weight, self.placement)
        if "padding_idx" in self._options:
            self.weight.detach()[self._options["padding_idx"]] = 0

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The vectors of the ids in `input`. One out of range raises on all members."""
        with checking(self.placement.group, "allreduce", grouped=True):
            check_ids(self._label(), "the ids", input, self.num_embeddings)
            self._note(input)
            owned, rows = locate(input.long(), self.placement.ranges[0])
            found = functional.embedding(rows, self.weight, **self._options)
            partial = found.new_zeros((*input.shape, self.embedding_dim))
            partial[owned] = found
        return self._reduce(partial)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, world_size={self.placement.group.size}"
        )

    def _adopt(
        self,
        weight: nn.Parameter,
        placement: Placement,
        name: str | None,
        original: nn.Embedding | None = None,
    ) -> None:
        self.name, self.placement = name, placement
        self.num_embeddings, self.embedding_dim = placement.shape
        self._hold("weight", weight, placement)
        self.padding_idx = None if original is None else original.padding_idx
        # torch's options act on each row alone, so they mean the same on a shard.
        kept = ("max_norm", "norm_type", "scale_grad_by_freq", "sparse") if original else ()
        self._options: dict[str, Any] = {option: getattr(original, option) for option in kept}
        if self.padding_idx is not None and self.padding_idx in placement.ranges[0]:
            self._options["padding_idx"] = placement.ranges[0].index(self.padding_idx)
