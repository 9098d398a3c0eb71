"""The values of variables as NumPy arrays, in either Keras."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hvd._keras.versions import backend_of, is_keras_3


def read(keras: Any, variables: Sequence[Any]) -> list[Any]:
    """Copies, which later steps do not change."""
    if is_keras_3(keras):
        return [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]
    return list(map(np.array, keras.backend.batch_get_value(variables)))


def write(keras: Any, variables: Sequence[Any], values: Sequence[Any]) -> None:
    pairs = list(zip(variables, values, strict=True))
    if is_keras_3(keras):
        for variable, value in pairs:
            variable.assign(value)
    else:
        keras.backend.batch_set_value(pairs)


def in_v1_graph(keras: Any) -> bool:
    return bool(backend_of(keras).is_v1_graph())
