"""The callbacks that change the learning rate."""

import math
from collections.abc import Callable
from typing import Any

from hvd import _runtime
from hvd._common import explain
from hvd._keras import innermost, is_keras_3, keras_of
from hvd._keras.api.callbacks import Callback


class LearningRateScheduleCallback(Callback):
    """Sets the rate to `initial_lr * multiplier(epoch)` for `start_epoch <= epoch < end_epoch`.

    A number c as `multiplier` stands for `c ** (epoch - start_epoch)`. With `staircase` the rate
    changes once an epoch; without, at every batch, by the fractional epoch. `momentum_correction`
    scales the momentum that was gathered at the old rate to the new one.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise self._refusal("initial_lr is None. Pass the rate that the multiplier scales.")
        self.initial_lr = initial_lr
        self.multiplier: Callable[[float], float] = (
            multiplier
            if callable(multiplier)
            else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._usual_momentum: float | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self.staircase or self.steps_per_epoch:
            return
        params = self.params or {}
        if params.get("steps"):
            self.steps_per_epoch = params["steps"]
        elif params.get("samples") and params.get("batch_size"):
            self.steps_per_epoch = params["samples"] // params["batch_size"]
        else:
            raise self._refusal("the length of an epoch is unknown. Pass steps_per_epoch.")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch = self.current_epoch
        if not self.start_epoch <= epoch < (math.inf if self.end_epoch is None else self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(epoch + batch / (self.steps_per_epoch or math.inf))
        elif batch == 0:
            self._set_rate(epoch)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._usual_momentum is not None:
            innermost(self.model.optimizer).momentum = self._usual_momentum
            self._usual_momentum = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = self._read("learning_rate")

    def _set_rate(self, epoch: float) -> None:
        optimizer = innermost(self.model.optimizer)
        old, new = self._read("learning_rate"), float(self.initial_lr * self.multiplier(epoch))
        optimizer.learning_rate = new
        if not self.momentum_correction or not hasattr(optimizer, "momentum") or old == 0:
            return
        if hasattr(optimizer, "_hyper"):  # a legacy optimizer, whose momentum is a variable
            self._usual_momentum = self._read("momentum")
            optimizer.momentum = self._usual_momentum * new / old
            return
        # Here it is a constant of the traced step, and scaling what it multiplies does as well.
        for velocity in getattr(optimizer, "momentums", None) or getattr(
            optimizer, "_momentums", ()
        ):
            if velocity is not None:
                velocity.assign(velocity * (new / old))

    def _read(self, name: str) -> float:
        optimizer = innermost(self.model.optimizer)
        keras, value = keras_of(optimizer), getattr(optimizer, name)
        read = keras.ops.convert_to_numpy if is_keras_3(keras) else keras.backend.get_value
        return float(read(value))

    def _refusal(self, problem: str) -> ValueError:
        return ValueError(explain(type(self).__name__, problem))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate from `initial_lr / size()` to `initial_lr`, batch by batch."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # Counted to the batch's end, so that the last batch has the full rate.
            progress = (epoch + 1 / (self.steps_per_epoch or math.inf)) / warmup_epochs
            return (1 + progress * (_runtime.size() - 1)) / _runtime.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if epoch + 1 == self.end_epoch and self.verbose and _runtime.rank() == 0:
            rate = self._read("learning_rate")
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {rate:g}.")
