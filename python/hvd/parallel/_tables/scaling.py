"""Tables under a GradScaler, which by itself knows only an optimizer's parameters.

A scaled backward pass divides by the scale before it sends gradients, so a shard never holds scaled
ones. What is left is to skip a step after an overflow, which for a shard is to drop its gradients.
Shards do so together with the next optimizer that the scaler checks, or else at their own step.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import Variable

from hvd import _collectives
from hvd._common import explain, ops
from hvd._process_set import ProcessSet
from hvd.parallel._base import collective
from hvd.parallel._tables.shard import TableShard

Flags = dict[torch.device, torch.Tensor]  # not zero where the scaler has found an overflow

_passes: "weakref.WeakSet[_Pass]" = weakref.WeakSet()  # under way
# The shards that the next optimizer's check will cover, and their scalers; alike on all ranks.
_unchecked: "weakref.WeakKeyDictionary[TableShard, Any]" = weakref.WeakKeyDictionary()


def is_scaled() -> bool:
    """Within a backward pass: whether a scaler has multiplied its loss."""
    return bool(_passes)


def unscaled(shard: TableShard, grad: torch.Tensor) -> torch.Tensor:
    """A gradient for `shard` from a scaled pass, as it would be from a plain one."""
    scaler = _unchecked[shard] = next(iter(_passes)).scaler
    scale: torch.Tensor = scaler._scale
    return grad.to(shard.precision()) / scale.to(grad.device)


def check_before_step(shards: Sequence[TableShard]) -> None:
    """Do for `shards` what the scaler's `step` does for an optimizer, unless that is done."""
    own = {s: _unchecked[s] for s in shards if s.has_scaled_passes and s in _unchecked}
    if own:
        found = _drop_together(list(own))
        for scaler in set(own.values()):
            flag = torch.full_like(scaler._scale, found)
            # As one more optimizer's, so that `update` lowers the scale.
            scaler._per_optimizer_states[id(flag)]["found_inf_per_device"] = {flag.device: flag}


def scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    """`GradScaler.scale`, after which a backward pass knows that it is scaled."""
    scaled = original(scaler, outputs)
    return _watched(scaler, scaled) if scaler.is_enabled() else scaled


def unscale(
    original: Callable[..., Flags],
    scaler: Any,
    optimizer: Any,
    inverse_scale: torch.Tensor,
    found: torch.Tensor,
    *args: Any,
) -> Flags:
    """`GradScaler._unscale_grads_`, in which the optimizer and the tables skip together.

    Cost: one allreduce of one number, if any table has had a scaled pass.
    """
    shards = [shard for shard, its in _unchecked.items() if its is scaler]
    if not hasattr(optimizer, "param_groups"):  # as in `scaler.step(tables)`
        own = set(optimizer.modules())
        check_before_step([shard for shard in shards if shard in own])
        return {found.device: found}
    if not shards:
        return original(scaler, optimizer, inverse_scale, found, *args)
    for shard in shards:
        del _unchecked[shard]
        _require_one_scale(shard, getattr(optimizer, "process_set", None))
    flags = original(scaler, optimizer, inverse_scale, found, *args)
    overflowed = _drop_together(shards, any(flags.values()))
    return {device: flag.fill_(overflowed) for device, flag in flags.items()}


class _Pass:
    """A scaled backward pass. Only autograd holds it, so it is gone even if the pass raises."""

    def __init__(self, scaler: Any) -> None:
        self.scaler = scaler

    def __call__(self) -> None:
        _passes.discard(self)


def _watched(scaler: Any, scaled: Any) -> Any:
    """`scaled`, which is a loss, or any iterable of them."""
    if isinstance(scaled, list | tuple):
        return type(scaled)(_watched(scaler, part) for part in scaled)
    if not isinstance(scaled, torch.Tensor):
        return (_watched(scaler, part) for part in scaled)
    if scaled.requires_grad:
        scaled.register_hook(functools.partial(_enter, scaler))
    return scaled


def _enter(scaler: Any, _: torch.Tensor) -> None:
    _passes.add(running := _Pass(scaler))
    Variable._execution_engine.queue_callback(running)


def _drop_together(shards: Sequence[TableShard], overflowed: bool = False) -> bool:
    """Drop the gradients if on any rank they, or others, have overflowed. Says if that is so."""
    overflowed = overflowed or not all(shard.gradients()[1].isfinite().all() for shard in shards)
    for group in dict.fromkeys(shard.placement.group for shard in shards):
        if group.size > 1:
            overflowed = collective(_collectives.allreduce, group, int(overflowed), op=ops.Max) > 0
    if overflowed:
        for shard in shards:
            shard.zero_grad()
    return overflowed


def _require_one_scale(shard: TableShard, reducing: ProcessSet | None) -> None:
    """Ranks that average their gradients must all hear of an overflow, to keep the same scale."""
    holders = shard.placement.group.ranks
    if reducing is not None and reducing.included() and set(reducing.ranks or ()) - set(holders):
        problem = (
            f"the table {shard.table.name!r} is on ranks {list(holders)}, and the optimizer on "
            f"{reducing.ranks}, so they could not keep one scale. Give both the same process set, "
            "or use bfloat16 without a scaler."
        )
        raise ValueError(explain("GradScaler", problem))
