"""Giving every rank the root's model and optimizer, even if only the root has loaded them."""

from collections.abc import Sequence
from typing import Any

from hvd import _runtime
from hvd._collectives import all_or_none, allgather_object, broadcast_object
from hvd._gradients import identity
from hvd._keras import extras, slots, values
from hvd._keras.state import build, ids_of, optimizers_of, state_of, variables_of, without
from hvd._keras.versions import backend_of, keras_of
from hvd._keras.wrappers import pending_passes


def broadcast_model(model: Any, root_rank: int, local_variables: Sequence[Any] = ()) -> None:
    """Overwrite the weights and the optimizers' state, unless some rank cannot build them yet.

    Each rank keeps `local_variables` and their slots. `model` may be a mere layer.
    """
    if hasattr(model, "fit") and not _build_like_root(model, root_rank):
        return
    if (optimizer := getattr(model, "optimizer", None)) in optimizers_of(model):
        _build_like_others(optimizer, model.trainable_variables)
    # Not `variables`, which in Keras 3 would give every rank the same dropout masks.
    weights = extras.variables_among(model.weights)
    named = ids_of(local_variables)
    own = [weight for weight in weights if id(identity(weight)) in named]
    local = slots.with_slots(optimizers_of(model), [*own, *local_variables])
    shared = without(weights, local)
    for optimizer in optimizers_of(model):
        found = {
            id(identity(v)): v for v in (*state_of(optimizer), *slots.unlisted(optimizer).values())
        }
        state = without(found.values(), local)
        # Only its first step can build another optimizer, whose variables are unknown.
        if len(set(allgather_object(len(state)))) == 1:
            shared += state
        if passes := pending_passes(optimizer):
            passes.broadcast(root_rank)
    keras = keras_of(model)
    fixed = [variable for variable in shared if not _is_resizable(variable)]
    backend_of(keras).broadcast_variables(keras, fixed, root_rank)
    _broadcast_by_value(model, list(filter(_is_resizable, shared)), root_rank, local_variables)


def _broadcast_by_value(model: Any, variables: list[Any], root: int, kept: Sequence[Any]) -> None:
    """For `variables` and the layers' extras, which may differ in size between the ranks."""
    keras, is_root = keras_of(model), _runtime.rank() == root
    layers = extras.layers_of(model)
    if any(allgather_object(bool(kept))):  # local parts need not have the same layers
        layers = [layer for layer in layers if layer.weights]
    own = (values.read(keras, variables), list(map(extras.read, layers))) if is_root else ([], [])
    arrays, contents = broadcast_object(own, root)
    with all_or_none("broadcasting a model") as same:
        same["the number of preprocessing layers"] = len(layers)
        if not is_root and len(layers) == len(contents):
            values.write(keras, variables, arrays)
            extras.write(model, layers, contents, kept)


def _is_resizable(variable: Any) -> bool:
    return not getattr(variable.shape, "is_fully_defined", lambda: True)()


def _build_like_root(model: Any, root_rank: int) -> bool:
    """Whether the model now has its weights on every rank."""
    if all(allgather_object(model.built)):
        return True
    config = broadcast_object(model.get_build_config() if model.built else None, root_rank)
    if config and not model.built:
        model.build_from_config(config)
    return all(allgather_object(model.built))


def _build_like_others(optimizer: Any, variables: list[Any]) -> None:
    """Create the optimizer's slots for `variables`, if another rank has them."""
    count = len(variables_of(optimizer))
    if count < max(allgather_object(count)):
        build(optimizer, variables)
