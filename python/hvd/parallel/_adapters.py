"""PEFT's LoRA on parallel layers.

An adapter is small, so every member holds the whole of it, and PEFT saves and loads it as ever.
Beside a split activation, a member computes with its own features of one factor. That costs a
column layer two small allreduces in backward, and a row layer one each way.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hvd import _collectives
from hvd._common import explain
from hvd.parallel._base import ShardedModule, collective
from hvd.torch._patches import wrap
from hvd.torch._sharding import placement_of

_LORA_LAYERS = "peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.Embedding"


@functools.cache
def guard_adapters() -> None:
    """By a hook of torch's, since PEFT may be imported at any time, or never."""
    nn.modules.module.register_module_module_registration_hook(_notice_adapter)


def _notice_adapter(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    kind: Any = type(parent)
    if name == "base_layer" and kind.__module__.startswith("peft.") and _is_split(child):
        if f"{kind.__module__}.{kind.__name__}" not in _LORA_LAYERS:
            raise _refusal(child, f"{kind.__module__}.{kind.__name__}")
        _teach(kind)


@functools.cache
def _teach(kind: type) -> None:
    wrap(kind, "update_layer", _add_adapter)
    wrap(kind, "get_delta_weight", _own_delta)


def _add_adapter(update: Callable[..., None], lora: Any, *args: Any, **kwargs: Any) -> None:
    layer = lora.get_base_layer()
    if not _is_split(layer):
        return update(lora, *args, **kwargs)
    given = inspect.signature(update).bind(lora, *args, **kwargs).arguments
    name, config = given["adapter_name"], given["config"]
    if config.init_lora_weights not in (True, False, "gaussian"):
        raise _refusal(layer, f"init_lora_weights={config.init_lora_weights!r}")
    if variant := lora.resolve_lora_variant(config=config):
        raise _refusal(layer, type(variant).__name__)
    if config.lora_bias:
        raise _refusal(layer, "lora_bias")
    update(lora, *args, **kwargs)
    group = layer.placement.group
    for key, param in lora.named_parameters():
        if key.split(".")[1:2] == [name] and not (param.is_meta or key.startswith("base_layer.")):
            collective(_collectives.broadcast_, group, param.detach(), group.ranks[0])
    if hasattr(layer, "_up_projection"):
        lora.lora_B[name].forward = functools.partial(layer._up_projection, lora.lora_B[name])
    if hasattr(layer, "_down_projection"):
        lora.lora_A[name].forward = functools.partial(layer._down_projection, lora.lora_A[name])
    return None


def _own_delta(delta_of: Callable[..., Tensor], lora: Any, *args: Any, **kwargs: Any) -> Tensor:
    """What merging adds to this rank's shard."""
    delta, layer = delta_of(lora, *args, **kwargs), lora.get_base_layer()
    placement = placement_of(layer.weight)
    if placement is None:
        return delta
    return placement.take(delta.T if getattr(layer, "_transposed", False) else delta)


def _is_split(layer: object) -> bool:
    return isinstance(layer, ShardedModule) and bool(layer._placements)


def _refusal(layer: Any, what: str) -> TypeError:
    problem = (
        f"PEFT would adapt this {type(layer).__name__} by {what}, as if its weight were whole. Use "
        "plain LoRA, or leave the layer out of target_modules or of the plan."
    )
    return TypeError(explain(layer._label(), problem))
