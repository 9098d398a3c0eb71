"""The `decay` of Keras 2's legacy optimizers, for those of Keras 3.

The classes keep their names, their variables and a rate that callbacks can set.
"""

import functools
from typing import Any

from hvd._keras import keras_of


@functools.cache
def with_decay(keras: Any, cls: Any) -> Any:
    """A subclass of `cls` that takes `decay`."""
    mixin = _NadamDecay if issubclass(cls, keras.optimizers.Nadam) else _RateDecay
    return type(cls.__name__, (mixin, cls), {"__module__": cls.__module__})


class _Decay:
    iterations: Any

    def __init__(self, *, decay: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.decay = decay

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "decay": self.decay}  # type: ignore[misc]


class _RateDecay(_Decay):
    """The rate is divided by `1 + decay * iterations`."""

    def _backend_update_step(self: Any, grads: Any, variables: Any, learning_rate: Any) -> None:
        ops = keras_of(self).ops
        rate = ops.divide(learning_rate, 1 + self.decay * ops.cast(self.iterations, "float32"))
        super()._backend_update_step(grads, variables, rate)  # type: ignore[misc]


class _NadamDecay(_Decay):
    """Here `decay` is the pace of the momentum's schedule, which Keras 3 fixes at 1."""

    def _backend_update_step(self: Any, grads: Any, variables: Any, learning_rate: Any) -> None:
        self.assign(self._u_product, self._u_product * self._momentum(1, self._u_product.dtype))
        keras_of(self).optimizers.Optimizer._backend_update_step(
            self, grads, variables, learning_rate
        )

    def update_step(self: Any, gradient: Any, variable: Any, learning_rate: Any) -> None:
        ops, dtype, index = keras_of(self).ops, variable.dtype, self._get_variable_index(variable)
        m, v = self._momentums[index], self._velocities[index]
        gradient = ops.add(ops.zeros_like(m), ops.cast(gradient, dtype))  # dense
        self.assign(m, self.beta_1 * m + (1 - self.beta_1) * gradient)
        self.assign(v, self.beta_2 * v + (1 - self.beta_2) * ops.square(gradient))
        now, then = self._momentum(1, dtype), self._momentum(2, dtype)
        product = ops.cast(self._u_product, dtype)
        m_hat = then * m / (1 - product * then) + (1 - now) * gradient / (1 - product)
        v_hat = v / (1 - ops.power(self.beta_2, ops.cast(self.iterations + 1, dtype)))
        rate = ops.cast(learning_rate, dtype)
        self.assign_sub(variable, rate * m_hat / (ops.sqrt(v_hat) + self.epsilon))

    def _momentum(self: Any, ahead: int, dtype: Any) -> Any:
        ops = keras_of(self).ops
        step = ops.cast(self.iterations + ahead, dtype)
        return self.beta_1 * (1 - 0.5 * ops.power(0.96, self.decay * step))
