"""Giving every rank the root's model and optimizer, even if only the root has loaded them."""

from collections.abc import Iterable
from typing import Any

from hvd._collectives import allgather_object, broadcast_object
from hvd._gradients import identity
from hvd._keras.versions import backend_of, innermost, is_optimizer, keras_of
from hvd._keras.wrappers import wrapper_in


def variables_of(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def variables_stepped_by(optimizer: Any) -> list[Any]:
    """The weights that an optimizer trains, as far as it has been told of them."""
    if hasattr(optimizer, "_trainable_variables"):
        return list(optimizer._trainable_variables)
    return list(optimizer._agg_helper.variables) if hasattr(optimizer, "_agg_helper") else []


def broadcast_model(model: Any, root_rank: int, local_variables: Iterable[Any] = ()) -> None:
    """Overwrite the weights and the optimizers' state, unless some rank cannot build them yet."""
    if not _build_like_root(model, root_rank):
        return
    local = {id(identity(variable)) for variable in local_variables}
    # Not `variables`, which in Keras 3 would give every rank the same dropout masks.
    variables = [weight for weight in model.weights if id(identity(weight)) not in local]
    for optimizer in optimizers_of(model):
        if optimizer is getattr(model, "optimizer", None):
            build_like_others(optimizer, model.trainable_variables)
        state = state_of(optimizer)
        # Only its first step can build another optimizer, whose variables are unknown. And the
        # slots of local variables may differ in shape.
        layouts = allgather_object([tuple(variable.shape) for variable in state])
        if len(set(map(len, layouts))) == 1:
            variables += [
                v for v, *shapes in zip(state, *layouts, strict=True) if len(set(shapes)) == 1
            ]
    for passes in pending_passes_of(model):
        passes.broadcast(root_rank)
    keras = keras_of(model)
    backend_of(keras).broadcast_variables(keras, variables, root_rank)


def build_like_others(optimizer: Any, variables: list[Any]) -> None:
    """Create the optimizer's slots for `variables`, if another rank has them."""
    count = len(variables_of(optimizer))
    if count < max(allgather_object(count)):
        build(optimizer, variables)


def build(optimizer: Any, variables: list[Any]) -> None:
    (getattr(optimizer, "build", None) or optimizer._create_all_weights)(variables)


def state_of(optimizer: Any) -> list[Any]:
    """Its variables, and the learning rate, which Keras 2 does not count among them."""
    if optimizer is None:
        return []
    state = variables_of(optimizer)
    rate = getattr(innermost(optimizer), "learning_rate", None)
    is_missing = hasattr(rate, "assign") and not any(variable is rate for variable in state)
    return [*state, rate] if is_missing else state


def _build_like_root(model: Any, root_rank: int) -> bool:
    """Whether the model now has its weights on every rank."""
    if all(allgather_object(model.built)):
        return True
    config = broadcast_object(model.get_build_config() if model.built else None, root_rank)
    if config and not model.built:
        model.build_from_config(config)
    return all(allgather_object(model.built))


def optimizers_of(model: Any) -> list[Any]:
    """A model with its own `compile`, such as a GAN, has several."""
    candidates = [getattr(model, "optimizer", None), *(v for _, v in sorted(vars(model).items()))]
    return list({id(value): value for value in candidates if is_optimizer(value)}.values())


def pending_passes_of(model: Any) -> list[Any]:
    """The `PendingPasses` of each of its wrappers that has `backward_passes_per_step`."""
    wrappers = map(wrapper_in, optimizers_of(model) if model is not None else ())
    return [passes for wrapper in wrappers if (passes := getattr(wrapper, "_hvd_passes", None))]
