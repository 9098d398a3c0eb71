"""The callbacks that keep ranks alike."""

import numbers
import warnings
from typing import Any

import numpy as np

from hvd import _collectives
from hvd._common import explain
from hvd._keras import (
    broadcast_model,
    default_keras,
    has_distributed_optimizer,
    overrides_train_step,
)
from hvd._process_set import global_process_set
from hvd._runtime import size

_keras = default_keras()


class Callback(_keras.callbacks.Callback):  # type: ignore[name-defined]
    """Serves Keras 2's `fit` even when it derives from Keras 3's class, which lacks these."""

    def _implements_train_batch_hooks(self) -> bool:
        return self._overrides("on_batch_", "on_train_batch_")

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides("on_test_batch_")

    def _implements_predict_batch_hooks(self) -> bool:
        return self._overrides("on_predict_batch_")

    def _overrides(self, *prefixes: str) -> bool:
        subclasses = [cls for cls in type(self).__mro__ if issubclass(cls, Callback)]
        return any(name.startswith(prefixes) for cls in subclasses for name in vars(cls))


class BroadcastGlobalVariablesCallback(Callback):
    """Gives every rank the root's weights and optimizer state, except for `local_variables`.

    It does so before training, so that the first step counts, and again after the first batch, for
    whatever that has built.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self._local_variables: list[Any] = []
        if local_variables is not None:
            is_list = isinstance(local_variables, list | tuple)
            for variable in local_variables if is_list else [local_variables]:
                self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leave `var` as each rank has it."""
        if not hasattr(var, "assign"):
            problem = f"local_variables holds a {type(var).__qualname__}. Pass variables."
            raise ValueError(explain("BroadcastGlobalVariablesCallback", problem))
        self._local_variables.append(var)

    def on_train_begin(self, logs: Any = None) -> None:
        if not (
            size() == 1 or has_distributed_optimizer(self.model) or overrides_train_step(self.model)
        ):
            problem = (
                "the model's optimizer is not distributed, so the ranks will train apart. Wrap it "
                "in DistributedOptimizer, or load the model with hvd's load_model."
            )
            warnings.warn(explain("BroadcastGlobalVariablesCallback", problem), stacklevel=2)
        if not self.broadcast_done:
            broadcast_model(self.model, self.root_rank, self._local_variables)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.broadcast_done:
            broadcast_model(self.model, self.root_rank, self._local_variables)
            self.broadcast_done = True


class MetricAverageCallback(Callback):
    """Replaces each metric with its mean over the ranks that have it, at the end of each epoch.

    Put it before the callbacks that should see the means.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs = {} if logs is None else logs
        own = {name: array for name in logs if (array := _as_numbers(logs[name])) is not None}
        everyones = _collectives.gather_objects(own, "metrics", global_process_set, joinable=True)
        for name in own:
            mean = np.mean([metrics[name] for metrics in everyones if name in metrics], axis=0)
            logs[name] = mean if mean.ndim else float(mean)


class BestModelCheckpoint(_keras.callbacks.ModelCheckpoint):  # type: ignore[name-defined]
    """A ModelCheckpoint that keeps only the best model. Assign its `filepath` before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__(
            "best.weights.h5" if save_weights_only else "best.keras",  # Keras 3 checks the ending
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath = None


def _as_numbers(value: Any) -> Any:
    """`value` as an array of float64; None if it is text or some other object."""
    if not isinstance(value, numbers.Real) and not hasattr(value, "dtype"):
        return None
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    return None if array.dtype.kind in "OSU" else array.astype(np.float64)
