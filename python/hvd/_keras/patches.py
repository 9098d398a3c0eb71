"""Two places where Keras 3 decides without asking the optimizer. A lone process sees no change."""

import functools
from typing import Any

from hvd import _runtime
from hvd._keras.versions import is_keras_3, overrides_train_step
from hvd._keras.wrappers import ReducesWhenApplying, has_distributed_optimizer


@functools.cache
def install(keras: Any) -> None:
    if is_keras_3(keras):
        _reduce_before_loss_scaling(keras.optimizers.LossScaleOptimizer)
        _keep_xla_from_collectives(keras.Model)


def _reduce_before_loss_scaling(scaler: Any) -> None:
    """`compile` puts a LossScaleOptimizer around ours, which skips ours after an overflow.

    It must judge the reduced gradients, or one rank would skip a step that the others wait in.
    """
    original = scaler.apply

    @functools.wraps(original)
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        inner = self.inner_optimizer
        if not isinstance(inner, ReducesWhenApplying):
            return original(self, grads, trainable_variables)
        return inner._reduce_and_apply(self, original, grads, trainable_variables)

    scaler.apply = apply


def _keep_xla_from_collectives(model: Any) -> None:
    """jit_compile="auto" picks XLA wherever there is a GPU, and XLA cannot compile a collective."""
    original = getattr(model, "_resolve_auto_jit_compile", None)
    if original is None:
        return

    @functools.wraps(original)
    def resolve(self: Any) -> bool:
        if _runtime.is_initialized() and _runtime.size() == 1:
            return bool(original(self))
        # A step of the model's own may use a distributed tape, or optimizers that it gets later.
        may_reduce = has_distributed_optimizer(self) or overrides_train_step(self)
        return not may_reduce and bool(original(self))

    model._resolve_auto_jit_compile = resolve
