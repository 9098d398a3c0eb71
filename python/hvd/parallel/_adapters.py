"""PEFT's LoRA on parallel layers.

An adapter is small, so every member holds the whole of it, and PEFT saves and loads it as ever.
Beside a split activation, a member computes with its own features of one factor. That costs a
column layer two small allreduces in backward, and a row layer one each way.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import nn

from hvd import _collectives
from hvd._common import explain
from hvd.parallel._base import ShardedModule, collective
from hvd.torch._patches import wrap

_LORA_LAYERS = "peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.Embedding"


@functools.cache
def guard_adapters() -> None:
    """By a hook of torch's, since PEFT may be imported at any time, or never."""
    nn.modules.module.register_module_module_registration_hook(_notice_adapter)


def _notice_adapter(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    kind: Any = type(parent)
    if kind.__module__.startswith("peft.") and _is_split(child):
        if name == "base_layer":
            if (path := f"{kind.__module__}.{kind.__name__}") not in _LORA_LAYERS:
                raise _refusal(child, path)
            _teach_lora(kind)
        elif kind.__name__ == "ModulesToSaveWrapper":
            _teach_copier(kind)


@functools.cache
def _teach_lora(kind: type) -> None:
    wrap(kind, "update_layer", _add_adapter)
    wrap(kind, "merge", _with_own_deltas)
    wrap(kind, "unmerge", _with_own_deltas)
    wrap(kind, "_mixed_batch_forward", _with_one_adapter)


@functools.cache
def _teach_copier(kind: type) -> None:
    wrap(kind, "update", _copy_tied)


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


def _with_own_deltas(merge: Callable[..., None], lora: Any, *args: Any, **kwargs: Any) -> None:
    """A shard takes only its part of what an adapter adds to the weight."""
    layer, delta_of = lora.get_base_layer(), lora.get_delta_weight
    if not _is_split(layer):
        return merge(lora, *args, **kwargs)

    def own_delta(name: str) -> Any:
        delta = delta_of(name)
        return layer.placement.take(delta.T if getattr(layer, "_transposed", False) else delta)

    with mock.patch.dict(vars(lora), get_delta_weight=own_delta):
        return merge(lora, *args, **kwargs)


def _with_one_adapter(forward: Callable[..., Any], lora: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT runs a batch's adapters in the order of a set, which differs between processes."""
    layer = lora.get_base_layer()
    if _is_split(layer) and len(names := set(kwargs["adapter_names"]) - {"__base__"}) > 1:
        problem = f"one batch uses the adapters {sorted(names)}. Pass a batch for each."
        raise ValueError(explain(layer._label(), problem))
    return forward(lora, *args, **kwargs)


def _copy_tied(update: Callable[..., None], wrapper: Any, adapter_name: str, **given: Any) -> None:
    """For `ensure_weight_tying`, PEFT would put the embedding's shard in a plain nn.Linear."""
    tied, original = given.get("tied_module"), wrapper.original_module
    if tied and _is_split(original) and adapter_name not in wrapper.modules_to_save:
        head = copy.deepcopy(original, {id(original.weight): tied.weight})
        wrapper.modules_to_save[adapter_name] = head
    update(wrapper, adapter_name, **given)


def _is_split(layer: object) -> bool:
    return isinstance(layer, ShardedModule) and bool(layer._placements)


def _refusal(layer: Any, what: str) -> TypeError:
    problem = (
        f"PEFT would adapt this {type(layer).__name__} by {what}, as if its weight were whole. Use "
        "plain LoRA, or leave the layer out of target_modules or of the plan."
    )
    return TypeError(explain(layer._label(), problem))
