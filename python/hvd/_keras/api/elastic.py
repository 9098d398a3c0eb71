"""The callbacks that update and commit an elastic state."""

from typing import Any

from hvd._common import explain
from hvd._keras.api.callbacks import Callback
from hvd.elastic import State

# True for `fit`, and told apart from another callback's True.
_END_OF_EPOCH = object()


class CommitStateCallback(Callback):
    """Commits `state` after every `batches_per_commit` batches, and at the end of each epoch."""

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        if not batches_per_commit >= 1:
            problem = f"batches_per_commit is {batches_per_commit!r}. Pass 1 or more."
            raise ValueError(explain("CommitStateCallback", problem))
        self.state = state
        self.batches_per_commit = batches_per_commit
        self._batches = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches = 0

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        if self._batches >= self.batches_per_commit:
            self._batches = 0
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(Callback):
    """Keeps `state.batch` at the index of the last finished batch, and at 0 between epochs.

    An epoch that resumes has that many steps fewer.
    """

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = _with_counter(state, "batch", self)
        self._skipped = 0
        self._steps: int | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._skipped, self._steps = self.state.batch, (self.params or {}).get("steps")
        if self._steps:
            self.params["steps"] = max(self._steps - self._skipped, 1)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = self._skipped + batch
        # `fit` does not read its `params` back. Told to stop, it first finishes the epoch.
        if self._skipped and self._steps and self.state.batch + 1 >= self._steps:
            self.model.stop_training = self.model.stop_training or _END_OF_EPOCH

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0
        if self._steps:
            self.params["steps"] = self._steps
        if getattr(self.model, "stop_training", None) is _END_OF_EPOCH:
            self.model.stop_training = False


class UpdateEpochStateCallback(Callback):
    """Keeps `state.epoch` at the number of finished epochs, wherever `fit` starts counting."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = _with_counter(state, "epoch", self)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1


def _with_counter(state: Any, name: str, callback: Callback) -> Any:
    if not hasattr(state, name):
        problem = f"the state has no {name!r}. Build it with {name}=0."
        raise ValueError(explain(type(callback).__name__, problem))
    return state
