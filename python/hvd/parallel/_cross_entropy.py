"""Cross entropy on logits whose classes are split among ranks."""

from typing import Any

import torch

from hvd import _collectives
from hvd._common import explain
from hvd._process_set import ProcessSet
from hvd.parallel._base import (
    agreement,
    as_plain,
    check_ids,
    check_integers,
    checking,
    chosen_group,
    collective,
    locate,
    primitives,
    summing_parts,
)
from hvd.torch._sharding import Group

_OPERATION = "vocab_parallel_cross_entropy"


def vocab_parallel_cross_entropy(
    logits: torch.Tensor,
    target: torch.Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    num_partitions: int | None = None,
    process_set: ProcessSet | None = None,
) -> torch.Tensor:
    """torch's `cross_entropy`, on the logits of a `ColumnParallelLinear` that does not gather.

    `logits` is [..., own classes], and `target` is [...] and the same on all members. Name the
    layer's group by `num_partitions` or `process_set`; by default it is all ranks. The loss is in
    float32 at least.

    Cost: two allgathers of a few numbers per target, and no communication in backward.
    """
    group = chosen_group(_OPERATION, num_partitions, process_set)
    with checking(group, "allgather", grouped=True):
        _check(logits, target, reduction, label_smoothing)
    logits = summing_parts(as_plain(logits), group, _OPERATION)
    flat = target.reshape(-1).long()
    counted = flat != ignore_index
    own, classes = _classes(group, logits.shape[-1], flat, ignore_index)
    rows = logits.reshape(len(flat), len(own))
    arguments = flat, counted, own, classes, label_smoothing, group
    losses: torch.Tensor = _Losses.apply(rows, *arguments)  # type: ignore[no-untyped-call]
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / counted.sum()


def _check(logits: torch.Tensor, target: torch.Tensor, reduction: str, smoothing: float) -> None:
    check_integers(_OPERATION, "the targets", target)
    if not logits.ndim or logits.shape[:-1] != target.shape:
        problem = (
            f"the logits have shape {tuple(logits.shape)} and the targets {tuple(target.shape)}. "
            "Put the classes last, and pass one target for each row."
        )
    elif reduction not in ("mean", "sum", "none"):
        problem = f"reduction is {reduction!r}. Pass 'mean', 'sum' or 'none'."
    elif not 0 <= smoothing <= 1:
        problem = f"label_smoothing is {smoothing}. Pass 0 to 1."
    else:
        return
    raise ValueError(explain(_OPERATION, problem))


def _from_all(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """The members' tensors, stacked."""
    return (
        collective(_collectives.allgather, group, tensor[None]) if group.size > 1 else tensor[None]
    )


def _classes(group: Group, width: int, target: torch.Tensor, ignored: int) -> tuple[range, int]:
    """This rank's classes, and the number of all. Every member checks every one's targets."""
    everyones = torch.cat([target.new_tensor([width]), target])[None]
    if group.size > 1:  # this may be the first exchange since the layer
        gather = _collectives.grouped_allgather
        everyones = agreement.exchange(gather, group, everyones, training=False)
    widths, targets = everyones[:, 0].tolist(), everyones[:, 1:]
    check_ids(_OPERATION, "the targets", targets[targets != ignored], sum(widths))
    if (targets != target).any():
        problem = (
            f"the targets differ among ranks {list(group.ranks)}. Pass the layer's num_partitions "
            "or process_set, and one batch to all of a group."
        )
        raise ValueError(explain(_OPERATION, problem))
    start = sum(widths[: group.index])
    return range(start, start + width), sum(widths)


def _check_split(peaks: torch.Tensor, masses: torch.Tensor, classes: int, group: Group) -> None:
    """Raise if all members have the same logits, unless those are constant, as zeros are."""
    alike = group.size > 1 and (masses == masses[0]).all() and (peaks == peaks[0]).all()
    if alike and (masses.frac() > 0).any():
        problem = (
            f"ranks {list(group.ranks)} all passed the same {classes // group.size} logits. Set "
            "the layer's gather_out to False, or use torch's cross_entropy."
        )
        raise ValueError(explain(_OPERATION, problem))


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: torch.Tensor,
        target: torch.Tensor,
        counted: torch.Tensor,
        own: range,
        classes: int,
        smoothing: float,
        group: Group,
    ) -> torch.Tensor:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        # Finite even if this rank has no classes, or all of them are masked out with -inf.
        peak = logits.new_full(target.shape, torch.finfo(dtype).min, dtype=dtype)
        if own:
            peak = peak.maximum(logits.amax(1))
        owned, columns = locate(target, own)
        chosen = torch.zeros_like(peak)
        chosen[owned] = logits[owned, columns].to(dtype)
        mass = (logits - peak[:, None]).exp_().sum(1)
        parts = [peak, mass, chosen, *([logits.sum(1, dtype=dtype)] if smoothing else [])]

        peaks, masses, chosens, *sums = _from_all(torch.stack(parts), group).unbind(1)
        _check_split(peaks, masses, classes, group)
        peak = peaks.amax(0)
        log_mass = (masses * (peaks - peak).exp()).sum(0).log()
        losses = log_mass - (1 - smoothing) * (chosens.sum(0) - peak)
        if smoothing:
            losses -= smoothing * (sums[0].sum(0) / classes - peak)
        ctx.save_for_backward(logits, peak, log_mass, counted, owned, columns)
        ctx.smoothing, ctx.classes, ctx.group = smoothing, classes, group
        return losses.where(counted, 0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        logits, peak, log_mass, counted, owned, columns = ctx.saved_tensors
        if torch.is_grad_enabled():  # the same values, by steps that autograd can follow
            masses = (logits - peak[:, None]).exp()
            mass = primitives.copy(primitives.reduce(masses.sum(1), ctx.group), ctx.group)
            slope, grad = masses / mass[:, None], primitives.copy(grad, ctx.group)
        else:
            slope = (logits - peak[:, None]).sub_(log_mass[:, None]).exp_()
        slope[owned, columns] -= 1 - ctx.smoothing
        if ctx.smoothing:
            slope -= ctx.smoothing / ctx.classes
        return slope.mul_(grad.where(counted, 0)[:, None]).to(logits.dtype), *[None] * 6
