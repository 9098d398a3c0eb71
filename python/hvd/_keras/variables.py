"""The part of `hvd.broadcast_global_variables` for TensorFlow and Keras. Imports neither."""

import sys
from collections.abc import Sequence
from typing import Any

from hvd import _frameworks
from hvd._gradients import identity
from hvd._keras import extras, versions
from hvd._keras.broadcast import broadcast_model
from hvd._keras.state import state_of, variables_of, variables_stepped_by
from hvd._keras.versions import backend_of, keras_of


def is_state(value: object) -> bool:
    """Whether `value` is a variable, or a module, layer or optimizer that holds some."""
    if keras_of(value) is not None:
        return hasattr(value, "assign") or hasattr(type(value), "variables")
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(
        value, (tf.Variable, tf.Module, tf.compat.v1.train.Optimizer)
    )


def is_optimizer(value: object) -> bool:
    return versions.is_optimizer(value) or (is_state(value) and hasattr(value, "apply_gradients"))


def global_variables() -> list[Any]:
    """Those of the v1 graph that is being built, if one is."""
    tf = sys.modules.get("tensorflow")
    if tf is None or tf.compat.v1.executing_eagerly_outside_functions():
        return []
    return list(tf.compat.v1.global_variables())


def hides_its_model(optimizer: object) -> bool:
    """Whether this is a Keras optimizer that has yet to be told which variables it trains."""
    return versions.is_optimizer(optimizer) and not variables_stepped_by(optimizer)


def broadcast(owners: Sequence[Any], root_rank: int) -> Any:
    """Overwrite the variables of `owners` with the root's. In a v1 graph, return that op."""
    found: dict[int, Any] = {}
    for owner in owners:
        if _needs_more_than_variables(owner) and not global_variables():
            broadcast_model(owner, root_rank)
        else:
            found |= {id(identity(variable)): variable for variable in _variables_in(owner)}
    variables = list(found.values())
    if not variables:
        return None
    keras = keras_of(variables[0])
    if keras is not None and keras.backend.backend() != "tensorflow":
        return backend_of(keras).broadcast_variables(keras, variables, root_rank)
    return _frameworks.load("front end", "tensorflow").broadcast_variables(variables, root_rank)


def _needs_more_than_variables(owner: Any) -> bool:
    is_layer = keras_of(owner) is not None and hasattr(owner, "_flatten_layers")
    return hasattr(owner, "fit") or (is_layer and bool(extras.layers_of(owner)))


def _variables_in(owner: Any) -> list[Any]:
    if versions.is_optimizer(owner):
        return [*variables_stepped_by(owner), *state_of(owner)]
    if hasattr(owner, "assign"):
        return [owner]
    return variables_of(owner) if keras_of(owner) is None else list(owner.weights)
