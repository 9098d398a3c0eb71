"""Which Keras an object belongs to: `keras`, version 2 or 3, or `tf_keras`, version 2."""

import importlib
import os
import sys
from typing import Any

from hvd import _frameworks

_PACKAGES = ("keras", "tf_keras")


def default_keras() -> Any:
    """The Keras that `tf.keras` stands for."""
    is_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    return importlib.import_module("tf_keras" if is_legacy else "keras")


def keras_of(value: object) -> Any:
    """The Keras that defines the class of `value` or one of its bases; None if there is none."""
    packages = (base.__module__.partition(".")[0] for base in reversed(type(value).__mro__))
    return next((sys.modules[package] for package in packages if package in _PACKAGES), None)


def is_keras_3(keras: Any) -> bool:
    return not keras.__version__.startswith("2.")


def is_optimizer(value: object) -> bool:
    return keras_of(value) is not None and hasattr(value, "apply_gradients")


def innermost(optimizer: Any) -> Any:
    """The optimizer that does the work, inside any LossScaleOptimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def overrides_train_step(model: Any) -> bool:
    return type(model).train_step.__module__.partition(".")[0] not in _PACKAGES


def backend_of(keras: Any) -> Any:
    """The module that computes with the tensors of `keras`."""
    name = keras.backend.backend()
    if name not in _frameworks.having("keras backend"):
        raise ImportError(
            f"hvd cannot use Keras's {name} backend. Set KERAS_BACKEND to tensorflow or torch."
        )
    return _frameworks.load("keras backend", name)
