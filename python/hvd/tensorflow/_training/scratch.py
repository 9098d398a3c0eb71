"""Variables for a wrapper's own use, which no checkpoint, broadcast or initialiser need know of."""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable


class Scratch:
    """A variable that starts as zeros."""

    def __init__(self, shape: Any, dtype: Any) -> None:
        self._shape, self._dtype = shape, tf.as_dtype(dtype).base_dtype
        # Not tf.Variable, which a tf.function allows only in its first trace.
        with tf.init_scope():
            self.variable = ResourceVariable(
                self.zeros,
                trainable=False,
                collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
                name="horovod_scratch",
            )

    def zeros(self) -> Any:
        return tf.zeros(self._shape, self._dtype)

    def read(self) -> Any:
        if tf.compat.v1.executing_eagerly_outside_functions():
            return self.variable.read_value()
        # Many v1 programs initialise only the global variables.
        return tf.cond(self.variable.is_initialized(), self.variable.read_value, self.zeros)

    def write(self, value: Any) -> Any:
        return self.variable.assign(value, read_value=False)
