"""The callbacks that change the learning rate."""

import math
from collections.abc import Callable
from typing import Any

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._keras import Resumption, innermost, is_keras_3, keras_of, wrappers_in
from hvd._keras.api.callbacks import Callback
from hvd._keras.api.elastic import UpdateBatchStateCallback


class LearningRateScheduleCallback(Callback):
    """Sets the rate to `initial_lr * multiplier(epoch)` for `start_epoch <= epoch < end_epoch`.

    - A number `c` as `multiplier` stands for `c ** (epoch - start_epoch)`.
    - With `staircase` the rate changes once an epoch. Without, it changes at every batch, by the
      fractional epoch; `steps_per_epoch` is then by default that of the ranks' longest epoch, and
      must be given if `fit` does not know it.
    - `momentum_correction` rescales the velocity of `SGD` and `RMSprop` from the old rate to the
      new.

    At the end of an epoch it logs the rate as `lr`.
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
        self._fit_steps: int | None = None  # of the latest `fit`
        self._inferred_steps: int | None = None  # tells our `steps_per_epoch` from the user's

    def on_train_begin(self, logs: Any = None) -> None:
        self._restore_momentum()  # an error may have ended the last `fit` within a batch
        if self.staircase or self.steps_per_epoch not in (None, 0, self._inferred_steps):
            return
        params = self.params or {}
        steps = params.get("steps")
        if not steps and params.get("samples") and params.get("batch_size"):
            steps = params["samples"] // params["batch_size"]
        # Replicas need one rate, even if their epochs differ in length.
        lengths: list[Any] = [steps]
        for wrapper in wrappers_in([self.model.optimizer]):
            if (plan := wrapper._hvd_plan).reduces():
                lengths = _collectives.gather_objects(
                    steps, "epoch", plan.process_set, joinable=True
                )
        self._fit_steps = max(lengths) if all(lengths) else self._fit_steps
        if not self._fit_steps:
            raise self._refusal("the length of an epoch is unknown. Pass steps_per_epoch.")
        self.steps_per_epoch = self._inferred_steps = self._fit_steps

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch = self.current_epoch
        if not self.start_epoch <= epoch < (math.inf if self.end_epoch is None else self.end_epoch):
            return
        if not self.staircase:
            plans = (counter._plan for counter in self._peers(UpdateBatchStateCallback))
            left_out, idle, _ = next(plans, Resumption())
            if batch == 0 and self._fit_steps and self.steps_per_epoch == self._inferred_steps:
                self.steps_per_epoch = self._inferred_steps = self._fit_steps + left_out
            if batch >= idle:
                steps = self.steps_per_epoch or math.inf
                # Not beyond the epoch's end, in case the script has left out nothing after all.
                self._set_rate(epoch + max(batch, min(left_out + batch, steps - 1)) / steps)
        elif batch == 0:
            self._set_rate(epoch)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        self._restore_momentum()

    def _restore_momentum(self) -> None:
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
        for velocity in _velocities(optimizer):
            velocity.assign(velocity * (new / old))

    def _read(self, name: str) -> float:
        optimizer = innermost(self.model.optimizer)
        keras, value = keras_of(optimizer), getattr(optimizer, name)
        read = keras.ops.convert_to_numpy if is_keras_3(keras) else keras.backend.get_value
        return float(read(value))

    def _refusal(self, problem: str) -> ValueError:
        return ValueError(explain(type(self).__name__, problem))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate from about `initial_lr / size()` to `initial_lr`, batch by batch.

    With `verbose`, rank 0 prints a line after `warmup_epochs`. The other arguments are those of
    `LearningRateScheduleCallback`.
    """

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


def _velocities(optimizer: Any) -> list[Any]:
    """The slots that hold past gradients times the rate. Others, such as Muon's, hold no rate."""
    optimizers = keras_of(optimizer).optimizers
    if not isinstance(optimizer, optimizers.SGD | optimizers.RMSprop):
        return []
    slots = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [slot for slot in slots if slot is not None]
