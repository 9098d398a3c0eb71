"""One shard's RMSProp state, in the form of TensorFlow's TPU embedding ops.

There, pending gradients are a dense matrix. A row whose gradients summed to zero still takes a
step, so it is -0.0, and a row without any is +0.0. TensorFlow marks the latter with the smallest
float32 above zero, which is accepted too.
"""

from collections.abc import Sequence
from typing import Any

import torch

from hvd._common import explain
from hvd.parallel._base import initial
from hvd.parallel._tables.optimizers import RMSProp
from hvd.parallel._tables.shard import Gradients, TableShard

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def chosen_shard(
    operation: str,
    shards: Sequence[TableShard],
    num_shards: int,
    shard_id: int,
    table_id: int,
    table_name: str,
) -> TableShard:
    names, group = [shard.table.name for shard in shards], shards[0].placement.group
    if (table_id != -1) == (table_name != ""):
        problem = f"table_id is {table_id} and table_name is {table_name!r}. Pass exactly one."
    elif table_name not in names and table_id not in range(len(names)):
        problem = f"there is no table {table_name or table_id!r}. In order, they are {names}."
    elif (num_shards, shard_id) != (group.size, group.index):
        problem = (
            f"shard_id is {shard_id} and num_shards is {num_shards}, but this rank holds shard "
            f"{group.index} of {group.size}. To change the number, use save and load."
        )
    else:
        shard = shards[names.index(table_name) if table_name else table_id]
        if isinstance(shard.table.optimizer, RMSProp):
            return shard
        problem = f"{shard.table.name!r} has {shard.table.optimizer}. Name an RMSProp table."
    raise ValueError(explain(operation, problem))


def checked(
    operation: str, shard: TableShard, state: dict[str, Any], accumulators: Any
) -> tuple[list[torch.Tensor], Gradients | None]:
    """The matrices of `state`, and the pending gradients. Raises unless all fit `shard`."""
    shape = shard.placement.shard_shape()
    matrices = [initial.matrix_like(operation, *item, shape) for item in state.items()]
    if accumulators is None:
        return matrices, None
    dense = initial.matrix_like(operation, "gradient_accumulators", accumulators, shape)
    return matrices, _from_dense(dense)


def to_dense(shard: TableShard) -> torch.Tensor:
    rows, values = shard.gradients()
    marked = values.where(values.any(1, keepdim=True), -0.0)
    return values.new_zeros(shard.weight.shape).index_copy_(0, rows, marked)


def _from_dense(accumulators: torch.Tensor) -> Gradients:
    if not accumulators.is_floating_point():
        accumulators = accumulators.double()
    # By their bits, since a processor may be set to read the marker as zero.
    bits = accumulators.contiguous().view(_BITS[accumulators.element_size()])
    cleared = bits == 0
    if accumulators.dtype == torch.float32:
        cleared |= bits == 1
    rows = cleared.all(1).logical_not_().nonzero().view(-1)
    return rows, accumulators[rows]
