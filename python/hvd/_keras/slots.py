"""What an optimizer keeps, and for which weights."""

import itertools
from collections.abc import Sequence
from typing import Any

from hvd._keras.state import ids_of, positions_in
from hvd._keras.versions import innermost
from hvd._keras.wrappers import wrappers_in


def slots_of(optimizer: Any, weights: Sequence[Any]) -> list[Any]:
    """The moments, averages and so on that `optimizer` keeps for `weights`."""
    optimizer = innermost(optimizer)
    if hasattr(optimizer, "get_slot"):  # a legacy optimizer
        return [slot for w in weights for slot in optimizer._slots.get(_legacy_key(w), {}).values()]
    # The others have a list for each kind of slot, with an item for each weight, or else a dict.
    positions = positions_in(optimizer)
    keys = {optimizer._var_key(weight) for weight in weights}
    paths = {getattr(weight, "path", None) for weight in weights}
    found = []
    for name, kind in vars(optimizer).items():
        if isinstance(kind, dict):
            found += [slot for key, slot in kind.items() if key in keys or key in paths]
        elif isinstance(kind, list) and len(kind) == len(positions) and name != "_variables":
            found += [kind[positions[key]] for key in keys if key in positions]
    return [slot for slot in found if hasattr(slot, "assign")]


def weights_built_for(optimizer: Any, weights: Sequence[Any]) -> list[Any]:
    """Those of `weights` that `optimizer` has slots for, in its own order."""
    optimizer = innermost(optimizer)
    if hasattr(optimizer, "get_slot"):
        by_key = {_legacy_key(weight): weight for weight in weights}
        return [by_key[key] for key in optimizer._slots if key in by_key]
    by_key = {optimizer._var_key(weight): weight for weight in weights}
    return [by_key[key] for key in positions_in(optimizer) if key in by_key]


def unlisted(optimizer: Any) -> dict[str, Any]:
    """By name, the state that Keras 2 leaves out of an optimizer's `variables`."""
    scale, inner = getattr(optimizer, "_loss_scale", None), innermost(optimizer)
    found = {
        "rate": getattr(inner, "learning_rate", None),
        "nadam_product": getattr(inner, "_u_product", None),
        "loss_scale": getattr(scale, "current_loss_scale", None),
        "good_steps": getattr(scale, "counter", None),
    }
    return {name: variable for name, variable in found.items() if hasattr(variable, "assign")}


def unreduced(optimizers: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
    """Those of `weights` that learn from this rank's data alone, by gradients or otherwise."""
    local: list[Any] = []
    for wrapper in wrappers_in(optimizers):
        local += itertools.compress(weights, wrapper._agg_helper.local.among(weights))
        layers = (layer for layer in wrapper._hvd_plan.local_layers if layer.trainable_weights)
        local += (weight for layer in layers for weight in layer.weights)
    ids = set(map(id, local))
    return [weight for weight in weights if id(weight) in ids]


def with_slots(optimizers: Sequence[Any], weights: Sequence[Any]) -> set[int]:
    """The ids of `weights` and of their slots."""
    slots = [slot for optimizer in optimizers for slot in slots_of(optimizer, weights)]
    return ids_of((*weights, *slots))


def _legacy_key(weight: Any) -> Any:
    return weight._shared_name if weight._in_graph_mode else weight._unique_id
