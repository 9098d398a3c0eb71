"""A LossScaleOptimizer must judge reduced gradients, or one rank would skip a step alone."""

import functools
import weakref
from typing import Any

from hvd._keras.versions import is_keras_3
from hvd._keras.wrappers import Distributed

_scalers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_in_use() -> bool:
    """Whether this process has a loss scale. A tape cannot know which optimizer it serves."""
    return bool(_scalers)


def install(keras: Any) -> None:
    """`compile` puts a LossScaleOptimizer around a wrapper, and it does not ask the wrapper."""
    public = keras.mixed_precision.LossScaleOptimizer
    # Keras 2 has a subclass for each of its two kinds of optimizer.
    built_in = [c for c in public.__subclasses__() if c.__module__ == public.__module__]
    for scaler in [public] if is_keras_3(keras) else built_in:
        _note_instances(scaler)
        _reduce_first(scaler, "apply" if is_keras_3(keras) else "apply_gradients")


def _note_instances(scaler: Any) -> None:
    original = scaler.__init__

    @functools.wraps(original)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _scalers.add(self)

    scaler.__init__ = initialize


def _reduce_first(scaler: Any, method: str) -> None:
    original = getattr(scaler, method)

    @functools.wraps(original)
    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        inner = self.inner_optimizer
        if not isinstance(inner, Distributed):
            return original(self, *args, **kwargs)
        return inner._reduce_and_apply(self, original, *args, **kwargs)  # type: ignore[attr-defined]

    setattr(scaler, method, apply)
