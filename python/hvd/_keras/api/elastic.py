"""The callbacks that update and commit an elastic state."""

from typing import Any

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._keras import (
    BatchIndex,
    Progress,
    Resumption,
    batches,
    keras_of,
    optimizers_of,
    pending_passes_in,
    values,
    wrappers_in,
)
from hvd._keras.api.callbacks import Callback
from hvd._keras.api.metrics import MetricAverageCallback
from hvd.elastic import State


class CommitStateCallback(Callback):
    """Commits `state` after every `batches_per_commit` batches, and at the end of each epoch.

    The callbacks that update the state may come before or after it. A commit that is due waits for
    the optimizer's step, and for the epoch's end once a rank has run out of batches.
    """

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
        counters = self._peers(UpdateBatchStateCallback)
        if any(counter._is_idle for counter in counters):
            return
        self._batches += 1
        if self._batches >= self.batches_per_commit and self._can_commit():
            self._batches = 0
            for counter in counters:
                counter._count_batch(batch, logs)
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for averager in self._peers(MetricAverageCallback):
            averager._end_training()
        for batch_counter in self._peers(UpdateBatchStateCallback):
            batch_counter.state.batch = 0
        for epoch_counter in self._peers(UpdateEpochStateCallback):
            epoch_counter._count_epoch(epoch)
        self.state.commit()

    def _can_commit(self) -> bool:
        wrappers = wrappers_in(optimizers_of(self.model)) if self.model is not None else []
        if any(wrapper._hvd_passes and int(wrapper._agg_helper.counter) for wrapper in wrappers):
            return False
        epochs = [averager._epoch for averager in self._peers(MetricAverageCallback)]
        return not any(epoch and epoch.is_over_for_some() for epoch in epochs)


class UpdateBatchStateCallback(Callback):
    """Keeps `state.batch` at the index of the last finished batch, and at 0 between epochs.

    What an interrupted epoch trains on depends on the data that the script then gives `fit`:

    - Only the rest, as in `data.skip(state.batch + 1)`: all of it.
    - The whole epoch: the batches that are left. The finished steps train nothing, though other
      callbacks see them. On another number of ranks, the same share of the epoch counts as
      finished.
    - Data of unknown length counts as the whole epoch if its first batch is the same as before.
    - In a v1 graph, or if the script has set `state.batch` itself: all of it.
    """

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = _with_counter(state, "batch", self)
        self._resumed: Progress | None = None  # where this epoch was interrupted
        self._plan = Resumption()
        self._first: bytes | None = None
        self._is_idle = False
        self._held: Any = None  # data that an idle step has looked at, and must not use up

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        batches.stop_intercepting(self.model)
        self._resumed = Progress.of(self.state.batch)
        self._plan, self._first, self._is_idle, self._held = Resumption(), None, False, None
        if self._resumed:
            self._first = self._resumed.first
            self._follow_rank_0(self._resumed.plan(self._steps(), _runtime.size()))

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._is_idle = False
        if batch <= self._plan.idle and not values.in_v1_graph(keras_of(self.model)):
            batches.intercept(self.model, lambda step, data: self._step(batch, step, data))

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._is_idle:
            self._count_batch(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0
        if self._is_idle and self._resumed and logs is not None:  # no batch was left to measure
            logs |= {
                name: value for name, value in self._resumed.logs.items() if not logs.get(name)
            }

    def _step(self, batch: int, step: Any, data: Any) -> Any:
        """Stands for the model's `train_function`, at an epoch's start."""
        steps, count = self._steps(), batches.per_execution(self.model)
        count = min(count, steps - batch) if steps else count
        if batch == 0 and not batches.is_sized(data, steps):
            first, data = batches.peek(self.model, data, count)
            if self._resumed is None:
                self._first = first
            else:
                self._follow_rank_0(self._resumed.plan(steps, _runtime.size(), first))
        self._is_idle = batch + count <= self._plan.idle
        if self._resumed is None or not self._is_idle:
            held, self._held = self._held, None
            return step(data if held is None else held)
        if self._plan.discards or isinstance(data, list):  # on torch, `fit` has fetched them
            batches.discard(data, count)
        elif batch == 0:
            self._held = data
        for passes in pending_passes_in(optimizers_of(self.model)):
            passes.skip(count)
        return dict(self._resumed.logs)

    def _count_batch(self, batch: int, logs: Any) -> None:
        steps, left_out = self._steps(), self._plan.left_out
        done = left_out + (min(batch + 1, steps) if steps else batch + 1)
        numbers = {name: value for name, value in (logs or {}).items() if isinstance(value, float)}
        whole = steps and left_out + steps
        self.state.batch = BatchIndex.at(
            Progress(done, whole, _runtime.size(), self._first, numbers)
        )

    def _follow_rank_0(self, plan: Resumption) -> None:
        """The state is rank 0's, and other ranks have other data."""
        self._plan = _collectives.broadcast_object(plan)


class UpdateEpochStateCallback(Callback):
    """Keeps `state.epoch` at the number of finished epochs, wherever `fit` starts counting."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = _with_counter(state, "epoch", self)
        self._counted: int | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._counted = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._count_epoch(epoch)

    def _count_epoch(self, epoch: int) -> None:
        if epoch != self._counted:
            self._counted = epoch
            self.state.epoch += 1


def _with_counter(state: Any, name: str, callback: Callback) -> Any:
    if not hasattr(state, name):
        problem = f"the state has no {name!r}. Build it with {name}=0."
        raise ValueError(explain(type(callback).__name__, problem))
    return state
