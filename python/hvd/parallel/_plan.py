"""Splitting a model that every rank has built."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from hvd import _collectives
from hvd._process_set import ProcessSet
from hvd.parallel._base import building, collective
from hvd.parallel._conversion import Conversion, matches
from hvd.parallel._pretrained import guard_transformers
from hvd.parallel._styles import Style
from hvd.torch._sharding import Placement

M = TypeVar("M", bound=nn.Module)


def parallelize(
    model: M,
    plan: Mapping[str, Style],
    num_partitions: int | None = None,
    *,
    process_set: ProcessSet | None = None,
) -> M:
    """Split the submodules that `plan` names over tensor-parallel groups, and return `model`.

    A group is `num_partitions` consecutive ranks or `process_set`; by default all ranks. `plan`
    maps names to `ColumnSplit`, `RowSplit`, `VocabSplit` or `HeadSplit`. In a name, `*` matches
    within one level: `"layers.*.mlp.up"`. The shards are cut from the weights of each group's first
    rank. `model` is changed in place, or on an error not at all. An optimizer that was built before
    raises at its step.

    Tied weights stay tied, and all their users must be in the plan. A layer with hooks or a
    `forward` of its own raises `ValueError`, as does the inside of `nn.MultiheadAttention`.
    """
    with building("parallelize", num_partitions, process_set) as (group, same):
        conversion = Conversion(model, matches(model, plan), group)
        same |= conversion.facts
    conversion.apply(_scattered)
    if any(hasattr(module, "base_model_prefix") for module in model.modules()):
        guard_transformers()
    return model


def _scattered(full: Tensor, placement: Placement) -> Tensor:
    """This rank's part of the first member's `full`."""
    group = placement.group
    if full.is_meta:
        return placement.take(full)
    parts = [
        placement.take(full, member).view(-1) if group.index == 0 else full.new_empty(0)
        for member in range(group.size)
    ]
    own, _ = collective(_collectives.alltoall, group, torch.cat(parts), list(map(len, parts)))
    shard: Tensor = own.view(placement.shard_shape()).clone()
    return shard
