"""Converting an existing model, by the names of its submodules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from hvd.parallel._base import ShardedModule, agreement
from hvd.parallel._buffers import watch_unsaved_buffers
from hvd.parallel._styles import HeadSplit, LayerStyle, Style, bad_argument
from hvd.torch._sharding import Group, Placement, placement_of, retire

Styles = dict[nn.Module, tuple[str, Style]]  # with each module's name
_Layers = dict[nn.Module, tuple[str, LayerStyle]]


class Conversion:
    """A plan that is known to fit a model, which stays as it is until `apply`."""

    def __init__(self, model: nn.Module, styles: Styles, group: Group) -> None:
        self._model, self._group = model, group
        self._layers: _Layers = {}
        self._attributes = {}
        for module, (name, style) in styles.items():
            if isinstance(style, HeadSplit):
                self._attributes[module] = style._values(name, module, group)
            else:
                self._layers[module] = name, style
        self._placements = _placements(model, self._layers, group)
        # What all ranks must have found alike.
        self.facts: dict[str, object] = {
            f"the plan for {name}": style for name, style in styles.values()
        }
        self.facts["the number of planned modules"] = len(styles)
        for name, param in model.named_parameters():
            if param in self._placements:
                kind = "meta" if param.is_meta else "dense"
                self.facts[name] = tuple(param.shape), param.dtype, kind

    def apply(self, cut: Callable[[Tensor, Placement], Tensor]) -> None:
        """`cut` gives this rank's shard of a full tensor."""
        model, group = self._model, self._group
        shards = {
            param: nn.Parameter(cut(param.detach(), placement), param.requires_grad)
            for param, placement in self._placements.items()
            if placement is not None and group.size > 1
        }
        converted = {}
        for module, (name, style) in self._layers.items():
            own = {key: shards.get(param, param) for key, param in module.named_parameters()}
            weight = self._placements[module.get_parameter("weight")]
            assert weight is not None
            converted[module] = style._layer(name, module, own, weight).train(module.training)
            _keep_attributes(module, converted[module])
            for key, param in module.named_parameters():
                if param in shards:
                    _keep_attributes(param, shards[param])
                    retire(param, f"{name}.{key}")
        _replace(model, converted, shards)
        for module, values in self._attributes.items():
            for attribute, value in values.items():
                setattr(module, attribute, value)
        if group.size > 1 and any(isinstance(m, _DropoutNd) and m.p for m in model.modules()):
            model.register_forward_pre_hook(_ShareRandomState(group))
        watch_unsaved_buffers(model)


def matches(model: nn.Module, plan: Mapping[str, Style]) -> Styles:
    found: Styles = {}
    for pattern, style in plan.items():
        if not isinstance(style, Style):
            expected = "Pass a ColumnSplit(), RowSplit(), VocabSplit() or HeadSplit(...)."
            raise bad_argument(f"the plan for {pattern} is {style!r}. {expected}")
        hits = named(model, pattern)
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


def named(model: nn.Module, pattern: str) -> list[tuple[str, nn.Module]]:
    """The modules whose names fit, where `*` matches within one level."""
    modules = model.named_modules(remove_duplicate=False)
    return [(name, module) for name, module in modules if _fits(name, pattern)]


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
        for key, param in () if module in layers else module.named_parameters(recurse=False):
            # BERT's head holds its output layer's bias a second time, only so as to name it.
            is_alias = key == "bias" and param in found and _holds(module, param)
            if param in found and found[param][1] is not None and not is_alias:
                raise bad_argument(f"{name} is tied to {found[param][0]}. Plan both, or neither.")
    return {param: placement for param, (_, placement) in found.items()}


def _holds(module: nn.Module, bias: nn.Parameter) -> bool:
    return any(child._parameters.get("bias") is bias for child in module.children())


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


def _replace(
    model: nn.Module,
    converted: dict[nn.Module, nn.Module],
    shards: dict[nn.Parameter, nn.Parameter],
) -> None:
    for parent in list(model.modules()):
        # torch's fused encoder would read the shards as if they were whole weights.
        if isinstance(parent, nn.TransformerEncoder) and converted.keys() & parent.modules():
            parent.use_nested_tensor = False
        if isinstance(parent, nn.TransformerEncoderLayer) and converted.keys() & parent.modules():
            parent.activation_relu_or_gelu = 0
        for key, child in list(parent._modules.items()):
            if child in converted:
                setattr(parent, key, converted[child])
        if parent not in converted and (alias := parent._parameters.get("bias")) in shards:
            parent.bias = shards[alias]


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
