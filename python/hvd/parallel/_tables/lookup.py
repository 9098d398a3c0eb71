"""Fetching rows from their owners, and sending the gradients back.

However many tables there are, a lookup is three alltoalls (counts, rows, vectors) and its backward
pass is one. A rank asks for each distinct id once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from hvd import _collectives
from hvd.parallel._base import collective
from hvd.parallel._tables.shard import TableShard
from hvd.torch._sharding import Group

Counts = Sequence[Sequence[int]]  # by table, then by member


@dataclass
class Request:
    """The distinct rows that this rank wants of one table, ordered by owner."""

    rows: torch.Tensor
    counts: torch.Tensor  # by owner
    positions: torch.Tensor  # of each id, in `rows`

    @classmethod
    def of(cls, shard: TableShard, ids: torch.Tensor) -> "Request":
        members, longest = shard.placement.group.size, shard.placement.shard_shape(0)[0]
        owners, rows = shard.owners(ids)
        keys, positions = (owners * longest + rows).unique(return_inverse=True)
        return cls(keys % longest, (keys // longest).bincount(minlength=members), positions)


@dataclass
class _Traffic:
    """What went which way in one lookup."""

    shards: Sequence[TableShard]
    group: Group
    wanted: Counts
    served: Counts
    served_rows: Sequence[torch.Tensor]


def fetch(
    shards: Sequence[TableShard], requests: Sequence[Request], group: Group
) -> Sequence[torch.Tensor]:
    """The vectors of each table's request. Backward adds their gradients to the owners' shards."""
    wanted = torch.stack([request.counts.cpu() for request in requests])
    served = collective(_collectives.alltoall, group, wanted.t()).t() if group.size > 1 else wanted
    counts = wanted.tolist(), served.tolist()
    served_rows = _swap([request.rows[:, None] for request in requests], *counts, group)
    traffic = _Traffic(shards, group, *counts, [rows.view(-1) for rows in served_rows])
    # Autograd calls only functions that have an input with a gradient, and shards are buffers.
    anchor = torch.empty(0, requires_grad=any(shard.table.optimizer for shard in shards))
    vectors: Sequence[torch.Tensor] = _Fetch.apply(anchor, traffic)  # type: ignore[no-untyped-call]
    return vectors


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, traffic: _Traffic) -> tuple[torch.Tensor, ...]:
        ctx.traffic = traffic
        pairs = zip(traffic.shards, traffic.served_rows, strict=True)
        found = [shard.weight.index_select(0, rows) for shard, rows in pairs]
        return tuple(_swap(found, traffic.served, traffic.wanted, traffic.group))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[None, None]:
        traffic: _Traffic = ctx.traffic
        trained = [i for i, shard in enumerate(traffic.shards) if shard.table.optimizer]
        arrived = _swap(
            [grads[i] for i in trained],
            [traffic.wanted[i] for i in trained],
            [traffic.served[i] for i in trained],
            traffic.group,
        )
        for i, values in zip(trained, arrived, strict=True):
            # The mean over the ranks, as DistributedOptimizer takes of the dense gradients.
            traffic.shards[i].accumulate(traffic.served_rows[i], values / traffic.group.size)
        return None, None


def _swap(
    matrices: Sequence[torch.Tensor], sent: Counts, received: Counts, group: Group
) -> Sequence[torch.Tensor]:
    """In one alltoall, send member m the next `sent[t][m]` rows of each matrix t."""
    if group.size == 1:
        return matrices
    widths = [matrix.shape[1] for matrix in matrices]
    pieces = [matrix.split(list(counts)) for matrix, counts in zip(matrices, sent, strict=True)]
    by_member = list(zip(*pieces, strict=True))
    flat = torch.cat([piece.reshape(-1) for theirs in by_member for piece in theirs])
    splits = [sum(piece.numel() for piece in theirs) for theirs in by_member]
    arrived, _ = collective(_collectives.alltoall, group, flat, splits)
    shapes = [(row[m], widths[t]) for m in range(group.size) for t, row in enumerate(received)]
    parts = arrived.split([rows * width for rows, width in shapes])
    parts = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
    return [torch.cat(parts[t :: len(widths)]).to(m) for t, m in enumerate(matrices)]
