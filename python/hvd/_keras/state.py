"""Where a model keeps its optimizers, and they their state."""

from collections.abc import Iterable
from typing import Any

from hvd._common import explain
from hvd._gradients import identity
from hvd._keras.versions import innermost, is_optimizer


def ids_of(variables: Iterable[Any]) -> set[int]:
    return {id(identity(variable)) for variable in variables}


def without(variables: Iterable[Any], ids: set[int]) -> list[Any]:
    """Those of `variables` that are not among `ids`, which come from `ids_of`."""
    return [variable for variable in variables if id(identity(variable)) not in ids]


def variables_of(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def variables_stepped_by(optimizer: Any) -> list[Any]:
    """The weights that an optimizer trains, as far as it has been told of them."""
    if hasattr(optimizer, "_trainable_variables"):
        return list(optimizer._trainable_variables)
    return list(optimizer._agg_helper.variables) if hasattr(optimizer, "_agg_helper") else []


def positions_in(optimizer: Any) -> dict[Any, int]:
    """By `_var_key`, the order of the weights that it was built for. A legacy one has none."""
    own = vars(optimizer)
    return dict(own.get("_trainable_variables_indices") or own.get("_index_dict") or {})


def build(optimizer: Any, variables: list[Any]) -> None:
    (getattr(optimizer, "build", None) or optimizer._create_all_weights)(variables)


def misfit(optimizer: Any, count: int) -> ValueError:
    problem = (
        f"the {count} saved variables of {type(optimizer).__name__} do not suit the model's "
        "trainable weights. To start the optimizer afresh, load with "
        "keras.models.load_model(path, compile=False), and compile."
    )
    return ValueError(explain("load_model", problem))


def state_of(optimizer: Any) -> list[Any]:
    """Its variables, and the learning rate, which Keras 2 does not count among them."""
    if optimizer is None:
        return []
    state = variables_of(optimizer)
    rate = getattr(innermost(optimizer), "learning_rate", None)
    is_missing = hasattr(rate, "assign") and not any(variable is rate for variable in state)
    return [*state, rate] if is_missing else state


def optimizers_of(model: Any) -> list[Any]:
    """A model with its own `compile`, such as a GAN, has several."""
    candidates = [getattr(model, "optimizer", None), *(v for _, v in sorted(vars(model).items()))]
    return list({id(value): value for value in candidates if is_optimizer(value)}.values())
