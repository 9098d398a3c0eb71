"""The callback that makes ranks alike, and the one that keeps the best model."""

import hashlib
import weakref
from typing import Any, TypeVar

from hvd import _collectives
from hvd._common import explain
from hvd._keras import (
    broadcast_model,
    default_keras,
    has_distributed_optimizer,
    ids_of,
    keras_of,
    overrides_train_step,
    values,
    without,
)
from hvd._runtime import recovery, size

T = TypeVar("T")

_keras = default_keras()
_in_use: "weakref.WeakSet[Callback]" = weakref.WeakSet()


class Callback(_keras.callbacks.Callback):  # type: ignore[name-defined]
    """Serves Keras 2's `fit` even when it derives from Keras 3's class, which lacks these."""

    def set_params(self, params: Any) -> None:
        super().set_params(params)
        _in_use.add(self)

    def _peers(self, kind: type[T]) -> list[T]:
        """The callbacks of that kind in the same `fit`, which gives all one `params`."""
        params = getattr(self, "params", None)
        return [peer for peer in _in_use if isinstance(peer, kind) and peer.params is params]

    def _steps(self) -> int | None:
        """Those of an epoch, if they are known."""
        return (getattr(self, "params", None) or {}).get("steps")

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
    """Gives every rank the root's model, before training and again after the first batch.

    It sends the weights, the optimizers' state, and what layers have adapted to, such as a
    vocabulary. The second broadcast is for whatever the first batch has built. Each rank keeps its
    `local_variables` and their optimizer slots. `device` is ignored.

    If nothing reduces the gradients, and the ranks end an epoch with different weights, it raises
    `ValueError` on all of them. Leave it out if they should differ, as in federated averaging.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self._local_variables: list[Any] = []
        self._watches = False  # whether it is yet to be seen that anything reduces the gradients
        self._initial: bytes | None = None  # the digest before the first step
        self._drifts = False  # they are not reduced, though the script may average the weights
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
        model = self.model
        if not self.broadcast_done:
            broadcast_model(model, self.root_rank, self._local_variables)
        may_reduce = has_distributed_optimizer(model) or overrides_train_step(model)
        self._watches, self._drifts = size() > 1 and not may_reduce, False
        self._initial = self._digest() if self._watches and model.built else None

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._watches and self._initial is not None:
            digests = _collectives.allgather_object(self._digest())
            self._drifts = len(set(digests)) > 1
            self._watches = set(digests) == {self._initial}
        if not self.broadcast_done:
            broadcast_model(self.model, self.root_rank, self._local_variables)
            self.broadcast_done = True
        if self._watches and self._initial is None:
            self._initial = self._digest()
            self._watches = self._initial is not None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._check_ranks_alike()

    def on_train_end(self, logs: Any = None) -> None:
        self._check_ranks_alike()

    def _check_ranks_alike(self) -> None:
        """Once all callbacks have ended the epoch."""
        digests = _collectives.allgather_object(self._digest()) if self._drifts else []
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            problem = (
                f"the model's optimizer is not distributed, and ranks 0 and {others[0]} train "
                "apart. Wrap it in DistributedOptimizer, or load the model with hvd's load_model. "
                "If they should, drop this callback, and build the model from one seed."
            )
            raise ValueError(explain("BroadcastGlobalVariablesCallback", problem))

    def _digest(self) -> bytes | None:
        """Of the weights that all ranks should train alike; None if there are none."""
        shared = without(self.model.trainable_weights, ids_of(self._local_variables))
        digest = hashlib.sha256()
        for weight in shared:
            digest.update(values.read(keras_of(self.model), [weight])[0].tobytes())
        return digest.digest() if shared else None


def _broadcast_again() -> None:
    """A newcomer's callback has yet to, and the survivors' must take part."""
    for callback in _in_use:
        if isinstance(callback, BroadcastGlobalVariablesCallback):
            callback.broadcast_done = False


recovery.fresh_starts.append(_broadcast_again)


class BestModelCheckpoint(_keras.callbacks.ModelCheckpoint):  # type: ignore[name-defined]
    """A `ModelCheckpoint` that keeps only the best model. Assign its `filepath` before training."""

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
