"""Wraps the methods where Keras has no hook that hvd could use. A lone process sees no change."""

import functools
from collections.abc import Callable
from typing import Any

from hvd import _runtime
from hvd._keras import loss_scaling, records
from hvd._keras.state import optimizers_of
from hvd._keras.versions import is_keras_3, overrides_train_step
from hvd._keras.wrappers import has_distributed_optimizer, pending_passes_in


@functools.cache
def install(keras: Any) -> None:
    loss_scaling.install(keras)
    records.install(keras)
    _tell_passes_of_epochs(keras.callbacks.CallbackList)
    if is_keras_3(keras):
        _keep_xla_from_collectives(keras.Model)


def _tell_passes_of_epochs(callbacks: Any) -> None:
    """Before any callback can save the model."""

    def before(event: str, tell: Callable[[Any, Any], None]) -> None:
        original = getattr(callbacks, event)

        @functools.wraps(original)
        def announce(self: Any, *args: Any, **kwargs: Any) -> Any:
            model = getattr(self, "model", None)
            for passes in pending_passes_in(() if model is None else optimizers_of(model)):
                tell(passes, getattr(self, "params", None) or {})
            return original(self, *args, **kwargs)

        setattr(callbacks, event, announce)

    before(
        "on_train_begin", lambda passes, fit: passes.begin_fit(fit.get("steps"), fit.get("epochs"))
    )
    before("on_epoch_begin", lambda passes, _: passes.begin_epoch())
    before("on_epoch_end", lambda passes, _: passes.end_epoch())


def _keep_xla_from_collectives(model: Any) -> None:
    """jit_compile="auto" picks XLA wherever there is a GPU, and XLA cannot compile a collective."""
    original = getattr(model, "_resolve_auto_jit_compile", None)
    if original is None:
        return

    @functools.wraps(original)
    def resolve(self: Any) -> bool:
        if (
            _runtime.is_initialized()
            and _runtime.size() == 1
            and not _runtime.recovery.may_resize()
        ):
            return bool(original(self))
        # A step of the model's own may use a distributed tape, or optimizers that it gets later.
        may_reduce = has_distributed_optimizer(self) or overrides_train_step(self)
        return not may_reduce and bool(original(self))

    model._resolve_auto_jit_compile = resolve
