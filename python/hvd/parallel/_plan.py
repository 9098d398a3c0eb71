"""Converting an existing model, by the names of its submodules."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from hvd import _collectives
from hvd._process_set import ProcessSet
from hvd.parallel._base import ShardedModule, agreement, building, collective
from hvd.parallel._buffers import watch_unsaved_buffers
from hvd.parallel._styles import HeadSplit, LayerStyle, Style, bad_argument
from hvd.torch._sharding import Group, Placement, placement_of, retire

M = TypeVar("M", bound=nn.Module)
_Layers = dict[nn.Module, tuple[str, LayerStyle]]


def parallelize(
    model: M,
    plan: Mapping[str, Style],
    num_partitions: int | None = None,
    *,
    process_set: ProcessSet | None = None,
) -> M:
    """Split the submodules that `plan` names over tensor-parallel groups.

    A group is `num_partitions` consecutive ranks; by default all.
    In a name, `*` matches within one level: "layers.*.mlp.up". The shards are cut from the weights
    of each group's first rank. `model` is changed in place, or on an error not at all, and is
    returned. Build the optimizer afterwards.
    """
    with building("parallelize", num_partitions, process_set) as (group, same):
        styles = _matches(model, plan)
        layers: _Layers = {}
        attributes = {}
        for module, (name, style) in styles.items():
            if isinstance(style, HeadSplit):
                attributes[module] = style._values(name, module, group)
            else:
                layers[module] = name, style
        placements = _placements(model, layers, group)
        same |= {f"the plan for {name}": style for name, style in styles.values()}
        same["the number of planned modules"] = len(styles)
        for name, param in model.named_parameters():
            if param in placements:
                same[name] = tuple(param.shape), param.dtype, "meta" if param.is_meta else "dense"
    shards = {param: _shard(param, placement) for param, placement in placements.items()}
    converted = {}
    for module, (name, style) in layers.items():
        own = {key: shards[param] for key, param in module.named_parameters()}
        weight = placements[module.get_parameter("weight")]
        assert weight is not None
        converted[module] = style._layer(name, module, own, weight).train(module.training)
        _keep_attributes(module, converted[module])
        for key, param in module.named_parameters():
            if shards[param] is not param:
                _keep_attributes(param, shards[param])
                retire(param, f"{name}.{key}")
    _replace(model, converted)
    for module, values in attributes.items():
        for attribute, value in values.items():
            setattr(module, attribute, value)
    if group.size > 1 and any(isinstance(m, _DropoutNd) and m.p for m in model.modules()):
        model.register_forward_pre_hook(_ShareRandomState(group))
    watch_unsaved_buffers(model)
    return model


def _matches(model: nn.Module, plan: Mapping[str, Style]) -> dict[nn.Module, tuple[str, Style]]:
    named = list(model.named_modules(remove_duplicate=False))
    found: dict[nn.Module, tuple[str, Style]] = {}
    for pattern, style in plan.items():
        if not isinstance(style, Style):
            expected = "Pass a ColumnSplit(), RowSplit(), VocabSplit() or HeadSplit(...)."
            raise bad_argument(f"the plan for {pattern} is {style!r}. {expected}")
        hits = [(name, module) for name, module in named if _fits(name, pattern)]
        if not isinstance(style, HeadSplit):  # the model itself cannot be replaced in place
            hits = [(name, module) for name, module in hits if name]
        if not hits:
            raise bad_argument(f"{pattern!r} names no submodule. See model.named_modules().")
        for name, module in hits:
            if isinstance(module, ShardedModule):
                raise bad_argument(f"{name} is a {type(module).__name__} already. Leave it out.")
            earlier = found.setdefault(module, (name, style))[1]
            if earlier != style:
                raise bad_argument(f"{name} is planned as both {earlier} and {style}. Keep one.")
    return found


def _fits(name: str, pattern: str) -> bool:
    levels, wanted = name.split("."), pattern.split(".")
    return len(levels) == len(wanted) and all(map(fnmatchcase, levels, wanted))


def _placements(
    model: nn.Module, layers: _Layers, group: Group
) -> dict[nn.Parameter, Placement | None]:
    """Where the layers' parameters will lie. Every user of a tied one must want the same."""
    found: dict[nn.Parameter, tuple[str, Placement | None]] = {}
    for module, (name, style) in layers.items():
        _check_replaceable(model, name, module)
        wanted = style._placements(name, module, group)
        for key, param in module.named_parameters():
            first, placement = found.setdefault(param, (name, wanted[key]))
            if placement != wanted[key] or placement_of(param):
                raise bad_argument(f"{first} and {name} share a {key}, so split them the same way.")
    for name, module in model.named_modules():
        for param in () if module in layers else module.parameters(recurse=False):
            if param in found and found[param][1] is not None:
                raise bad_argument(f"{name} is tied to {found[param][0]}. Plan both, or neither.")
    return {param: placement for param, (_, placement) in found.items()}


def _check_replaceable(model: nn.Module, name: str, module: nn.Module) -> None:
    if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
        raise bad_argument(
            f"nn.MultiheadAttention reads the weight of {name} itself. Leave it out."
        )
    if "forward" in vars(module):
        raise bad_argument(f"{name} was given a forward, which would be lost. Wrap it afterwards.")
    hooks = [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    ]
    is_layer = isinstance(module, nn.Linear | nn.Embedding) or "weight" in module._parameters
    if is_layer and (any(hooks) or not module.state_dict().keys() <= {"weight", "bias"}):
        raise bad_argument(
            f"{name} has hooks or extra state, which would be lost. Add them afterwards."
        )


def _shard(param: nn.Parameter, placement: Placement | None) -> nn.Parameter:
    """This rank's part of the first member's `param`."""
    if placement is None or placement.group.size == 1:
        return param
    group, full = placement.group, param.detach()
    if full.is_meta:
        return nn.Parameter(placement.take(full), param.requires_grad)
    parts = [
        placement.take(full, member).view(-1) if group.index == 0 else full.new_empty(0)
        for member in range(group.size)
    ]
    own, _ = collective(_collectives.alltoall, group, torch.cat(parts), list(map(len, parts)))
    return nn.Parameter(own.view(placement.shard_shape()).clone(), param.requires_grad)


def _replace(model: nn.Module, converted: dict[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        # torch's fused encoder would read the shards as if they were whole weights.
        if isinstance(parent, nn.TransformerEncoder) and converted.keys() & parent.modules():
            parent.use_nested_tensor = False
        if isinstance(parent, nn.TransformerEncoderLayer) and converted.keys() & parent.modules():
            parent.activation_relu_or_gelu = 0
        for key, child in list(parent._modules.items()):
            if child in converted:
                setattr(parent, key, converted[child])


def _keep_attributes(old: object, new: object) -> None:
    """Programs leave flags on layers and weights, such as that one is initialised already."""
    for key, value in vars(old).items():
        if not callable(value):
            vars(new).setdefault(key, value)


@dataclass(frozen=True)
class _ShareRandomState:
    """A model's pre-hook, for dropout that comes before its first parallel layer."""

    group: Group

    def __call__(self, model: nn.Module, _: object) -> None:
        if model.training:
            agreement.meet(self.group, next(model.parameters()).device, training=True)
