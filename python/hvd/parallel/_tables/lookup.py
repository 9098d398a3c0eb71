"""Fetching rows from their owners, and sending the gradients back.

However many tables there are, a lookup is three alltoalls (counts, rows, vectors) and its backward
pass is one. A rank asks for each distinct id once.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hvd import _collectives
from hvd._common import explain
from hvd.parallel._base import collective
from hvd.parallel._tables import scaling
from hvd.parallel._tables.shard import TableShard
from hvd.torch._checksum import digest
from hvd.torch._sharding import Group

Counts = Sequence[Sequence[int]]  # by table, then by member

NAME = "ShardedEmbeddingTables"
_NUMBERS = 128  # after which lookups' numbers repeat: bfloat16 holds twice that exactly
_numbers = itertools.count()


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
    trained: list[int]  # the tables that get gradients
    number: int  # by which all members know this lookup


def fetch(
    shards: Sequence[TableShard], requests: Sequence[Request], group: Group
) -> Sequence[torch.Tensor]:
    """The vectors of each table's request. Backward adds their gradients to the owners' shards."""
    trained = [i for i, shard in enumerate(shards) if shard.trains and torch.is_grad_enabled()]
    wanted = torch.stack([request.counts.cpu() for request in requests]).tolist()
    served, number = _announce(shards, trained, wanted, group)
    rows = _swap([request.rows[:, None] for request in requests], wanted, served, group)
    traffic = _Traffic(shards, group, wanted, served, [r.view(-1) for r in rows], trained, number)
    # Autograd calls only functions that have an input with a gradient, and shards are buffers.
    anchor = torch.empty(0, requires_grad=bool(trained))
    vectors: Sequence[torch.Tensor] = _Fetch.apply(  # type: ignore[no-untyped-call]
        traffic, anchor, *(shard.weight for shard in shards)
    )
    return vectors


def _announce(
    shards: Sequence[TableShard], trained: list[int], wanted: Counts, group: Group
) -> tuple[Counts, int]:
    """How many rows each member wants of this rank, and the lookup's number.

    Digests travel along, so that members who differ in the tables all raise.
    """
    if group.size == 1:
        return wanted, 0
    own = [
        digest([shard.table.name for shard in shards]),
        digest(trained) if torch.is_grad_enabled() else -1,
        next(_numbers) % _NUMBERS,
    ]
    sent = torch.tensor([[*own, *counts] for counts in zip(*wanted, strict=True)], device="cpu")
    names, training, numbers, *served = collective(_collectives.alltoall, group, sent).t().tolist()
    _require_alike(group, names, "looked up different tables. Make the lookups in one order.")
    reference = max(training)
    training = [reference if each == -1 else each for each in training]
    _require_alike(group, training, "have frozen different tables. Call requires_grad_ on all.")
    return served, numbers[0]


class _Fetch(torch.autograd.Function):
    """A lookup is linear, and its gradients go to no graph. So it needs no second derivative."""

    @staticmethod
    def forward(
        ctx: Any, traffic: _Traffic, _: torch.Tensor, *weights: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.traffic = traffic
        pairs = zip(weights, traffic.served_rows, strict=True)
        found = [weight.index_select(0, rows) for weight, rows in pairs]
        return tuple(_swap(found, traffic.served, traffic.wanted, traffic.group))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[None, ...]:
        if ctx.traffic.trained:
            _send_back(ctx.traffic, grads)
        return (None,) * (2 + len(grads))

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> Any:
        problem = "its weights have no forward-mode derivative. Differentiate by the vectors."
        raise NotImplementedError(explain(NAME, problem))


@torch.no_grad()
def _send_back(traffic: _Traffic, grads: Sequence[torch.Tensor]) -> None:
    shards, group, trained = traffic.shards, traffic.group, traffic.trained
    scaled = scaling.is_scaled()
    sent = [scaling.unscaled(shards[i], grads[i]) if scaled else grads[i] for i in trained]
    # One number for each member says which lookup these belong to.
    ones = [1] * group.size
    labels, *arrived = _swap(
        [sent[0].new_full((group.size, 1), 2 * traffic.number + scaled), *sent],
        [ones, *(traffic.wanted[i] for i in trained)],
        [ones, *(traffic.served[i] for i in trained)],
        group,
    )
    problem = (
        "ran backward through different lookups, or only one with a GradScaler. Have every rank's "
        "loss use every lookup, if need be times zero."
    )
    _require_alike(group, labels.view(-1).tolist(), problem)
    for i, values in zip(trained, arrived, strict=True):
        if shards[i].trains:
            # The mean over the ranks, as DistributedOptimizer takes of the dense gradients.
            shards[i].add_pass(traffic.served_rows[i], values / group.size, scaled=scaled)


def _require_alike(group: Group, values: Sequence[float], problem: str) -> None:
    for rank, value in zip(group.ranks, values, strict=True):
        if value != values[0]:
            raise RuntimeError(explain(NAME, f"ranks {group.ranks[0]} and {rank} {problem}"))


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
