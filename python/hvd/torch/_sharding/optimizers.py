"""What any of torch's optimizers, wrapped or not, must do otherwise when it holds a shard."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from hvd import _collectives
from hvd._common import explain, ops
from hvd._process_set import ProcessSet
from hvd.torch._patches import GradScaler, wrap
from hvd.torch._placement import Placement, placement_of
from hvd.torch._sharding.elementwise import check_elementwise, parameters_of
from hvd.torch._sharding.tensors import MARK, check_own, mark, unmarked

_retired: Any = WeakIdKeyDictionary()  # the name of each parameter that shards have replaced


def guard_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_step)
    wrap(Optimizer, "state_dict", _marked_state)
    wrap(Optimizer, "load_state_dict", _load_own_state)
    wrap(GradScaler, "_unscale_grads_", _overflow_together)


def retire(param: Tensor, name: str) -> None:
    """Note that the model no longer uses `param`, though one that shared its layer still may."""
    _retired[param], param.grad = name, None


def share_overflow(flags: Mapping[Any, Tensor], among: ProcessSet) -> None:
    """Raise all of a GradScaler's `flags` if any member has raised one."""
    own = float(any(flags.values()))
    found = _collectives.allreduce(own, name="found_inf", op=ops.Max, process_set=among)
    for flag in flags.values():
        flag.fill_(found)


def _check_step(optimizer: Optimizer, *_: object) -> None:
    for param in parameters_of(optimizer) if _retired else ():
        if param in _retired and (param.grad is None or not param.grad.any()):
            problem = (
                f"the optimizer holds {_retired[param]} as it was before parallelize, and would "
                "never train its shards. Build the optimizer afterwards."
            )
            raise ValueError(explain("step", problem))
    check_elementwise(optimizer)


def _marked_state(save: Callable[..., dict[str, Any]], optimizer: Optimizer) -> dict[str, Any]:
    saved = save(optimizer)
    for key, placement in _shards_in(optimizer, saved):
        saved["state"][key] = {
            name: mark(value.detach(), placement) if _lies_as(value, placement) else value
            for name, value in saved["state"][key].items()
        }
    return saved


def _load_own_state(
    load: Callable[..., None], optimizer: Optimizer, state_dict: dict[str, Any]
) -> None:
    mend = "Load each rank's own file, or use hvd.train's checkpoints."
    own = {}
    for key, placement in _shards_in(optimizer, state_dict):
        entry = state_dict["state"][key]
        for name, value in entry.items():
            check_own(f"{name} of parameter {key}", getattr(value, MARK, None), placement, mend)
        own[key] = {name: unmarked(value) for name, value in entry.items()}
    load(optimizer, {**state_dict, "state": {**state_dict["state"], **own}} if own else state_dict)


def _shards_in(optimizer: Optimizer, saved: Mapping[str, Any]) -> Iterator[tuple[Any, Placement]]:
    """The key in `saved["state"]`, and the placement, of each shard that has state there."""
    keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
    for param, key in zip(parameters_of(optimizer), keys, strict=False):
        if (placement := placement_of(param)) and key in saved.get("state", ()):
            yield key, placement


def _lies_as(value: object, placement: Placement) -> bool:
    return isinstance(value, Tensor) and value.shape == placement.shard_shape()


def _overflow_together(unscale: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any) -> Any:
    """An overflow in one shard has its whole group skip the step, for one small allreduce."""
    flags = unscale(scaler, optimizer, *args)
    params = parameters_of(optimizer) if hasattr(optimizer, "param_groups") else ()
    for group in dict.fromkeys(each.group for each in map(placement_of, params) if each):
        share_overflow(flags, group.process_set)
    return flags
