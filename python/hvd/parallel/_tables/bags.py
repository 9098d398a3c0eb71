"""Ragged lists of ids, each of which is pooled into one vector."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from hvd._common import explain
from hvd.parallel._base import check_integers


@dataclass(frozen=True, eq=False)
class Bags:
    """Lists of ids, each of which a lookup pools into one vector.

    Pass 1-D `ids` with either `lengths` or `offsets`, which are where the bags start, as for
    torch's `EmbeddingBag`; or 2-D `ids`, with a bag in each row. `weights` has the shape of `ids`.
    `combiner` overrides the table's.
    """

    ids: torch.Tensor
    lengths: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    combiner: str | None = None


def check_combiner(operation: str, combiner: object) -> None:
    if combiner not in ("sum", "mean", "sqrtn"):
        problem = f"combiner is {combiner!r}. Pass 'sum', 'mean' or 'sqrtn'."
        raise ValueError(explain(operation, problem))


def checked_lengths(operation: str, bags: Bags) -> torch.Tensor:
    """The number of ids in each bag. Raises unless the parts of `bags` fit together."""
    ids, weights = bags.ids, bags.weights
    if bags.combiner is not None:
        check_combiner(operation, bags.combiner)
    if weights is not None and (not torch.is_tensor(weights) or weights.shape != ids.shape):
        found = tuple(weights.shape) if torch.is_tensor(weights) else type(weights).__qualname__
        problem = f"got {found} for the weights. Pass a tensor of shape {tuple(ids.shape)}."
        raise ValueError(explain(operation, problem))
    given = [cuts for cuts in (bags.lengths, bags.offsets) if cuts is not None]
    if ids.ndim == 2 and not given:
        return torch.full((len(ids),), ids.shape[1])
    if ids.ndim != 1 or len(given) != 1:
        problem = (
            f"the ids have shape {tuple(ids.shape)}. Pass 1-D ids with either lengths or offsets, "
            "or 2-D ids with neither."
        )
        raise ValueError(explain(operation, problem))
    what = "the offsets" if bags.lengths is None else "the lengths"
    check_integers(operation, what, given[0])
    lengths = given[0].long()
    if bags.lengths is None and lengths.ndim == 1:
        lengths = lengths.diff(append=lengths.new_tensor([len(ids)]))
    in_range = (lengths >= 0) & (lengths <= len(ids))
    if lengths.ndim != 1 or not in_range.all() or lengths.sum() != len(ids):
        problem = (
            f"{what} are {given[0]}. Pass a 1-D tensor that cuts all {len(ids)} ids into bags."
        )
        raise ValueError(explain(operation, problem))
    return lengths


def pooled(
    vectors: torch.Tensor,
    rows: torch.Tensor,
    lengths: torch.Tensor,
    weights: torch.Tensor | None,
    combiner: str,
) -> torch.Tensor:
    """Each bag's weighted sum of `vectors[rows]`, divided as `combiner` says; 0 if that is by 0."""
    lengths = lengths.to(vectors.device)
    weights = None if weights is None else weights.reshape(-1).to(vectors)
    offsets = lengths.cumsum(0) - lengths
    sums = functional.embedding_bag(rows, vectors, offsets, mode="sum", per_sample_weights=weights)
    if combiner == "sum":
        return sums
    totals = lengths.to(torch.promote_types(sums.dtype, torch.float32))
    if weights is not None:
        terms = weights.to(totals) ** (1 if combiner == "mean" else 2)
        totals = torch.zeros_like(totals).index_add(0, torch.repeat_interleave(lengths), terms)
    valid = totals != 0
    totals = totals.where(valid, 1)  # ahead of the root, whose slope at 0 is infinite
    factors = valid / (totals if combiner == "mean" else totals.sqrt())
    return sums * factors.to(sums)[:, None]
