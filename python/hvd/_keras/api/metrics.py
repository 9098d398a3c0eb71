"""The callback that gives all ranks the metrics of all the data."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from hvd import _collectives, _runtime
from hvd._keras import UnevenEpoch, keras_of, values
from hvd._keras.api.callbacks import BroadcastGlobalVariablesCallback, Callback
from hvd._process_set import global_process_set

Arrays = dict[str, Any]


class _Tally(NamedTuple):
    """A model's metrics after a pass over this rank's data."""

    state: list[Any]  # the values of their variables: totals, counts and so on
    results: Arrays


class MetricAverageCallback(Callback):
    """Replaces each metric with its value on all ranks' data, at the end of each epoch.

    That holds for a loss, an accuracy, an AUC and any other ratio of sums, whatever the sizes of
    the ranks' shards. A sum, a count, or a number that no `Metric` computes becomes its mean over
    the ranks that have it. List this before callbacks that read the logs, save the model or call a
    collective. `device` is ignored.

    A rank whose epoch is shorter joins the others' steps, and takes over their model before
    validation. Its backward passes that missed their step go into the next one.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device
        self._epoch: UnevenEpoch | None = None  # until its training is over
        self._tallies: dict[str, _Tally] = {}  # by the prefix of their names in the logs

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._tallies, self._epoch = {}, None
        if self.model is not None and _runtime.size() > 1:
            broadcasts = self._peers(BroadcastGlobalVariablesCallback)
            local = [variable for peer in broadcasts for variable in peer._local_variables]
            self._epoch = UnevenEpoch(self.model, self._steps(), bool(broadcasts), local)

    def on_test_begin(self, logs: Any = None) -> None:
        self._end_training()

    def on_test_end(self, logs: Any = None) -> None:
        if self._tallies:
            self._tallies["val_"] = _tally(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_training()
        logs = {} if logs is None else logs
        own, tallies, self._tallies = _numbers_in(logs), self._tallies, {}
        everyones = _collectives.gather_objects(
            (own, tallies), "metrics", global_process_set, joinable=True
        )
        results = {
            name: np.mean([theirs[name] for theirs, _ in everyones if name in theirs], axis=0)
            for name in own
        }
        for prefix in tallies:
            reports = [(theirs, some[prefix]) for theirs, some in everyones if prefix in some]
            for name, value in _pooled(self.model, [tally for _, tally in reports]).items():
                # A step or a callback may have logged something else under a metric's name.
                if all(
                    _is_close(log.get(prefix + name), t.results.get(name)) for log, t in reports
                ):
                    results[prefix + name] = value
        logs.update({name: mean if mean.ndim else float(mean) for name, mean in results.items()})

    def _end_training(self) -> None:
        """Before validation, which resets the metrics and needs the final weights."""
        epoch, self._epoch = self._epoch, None
        if epoch is not None:
            epoch.finish()
            if not values.in_v1_graph(keras_of(self.model)):
                self._tallies[""] = _tally(self.model)


def _variables(model: Any) -> list[Any]:
    return list({id(v): v for metric in model.metrics for v in metric.variables}.values())


def _tally(model: Any) -> _Tally:
    state = values.read(keras_of(model), _variables(model))
    # Keras 3 builds metrics at their first update, which a model's own steps may never make.
    is_built = all(getattr(metric, "built", True) for metric in model.metrics)
    has_results = is_built or not hasattr(model, "_compile_metrics")
    return _Tally(state, _numbers_in(model.get_metrics_result()) if has_results else {})


def _pooled(model: Any, tallies: list[_Tally]) -> Arrays:
    """The results of the summed states, for those metrics that are ratios of sums.

    They are the ones that stay the same when all the data counts twice.
    """
    keras, variables = keras_of(model), _variables(model)
    own = values.read(keras, variables)
    layouts = {tuple(a.shape for a in state) for state in (own, *(t.state for t in tallies))}
    if len(layouts) > 1 or any(array.dtype.kind in "OSU" for array in own):
        return {}
    total = [sum(parts[1:], parts[0]) for parts in zip(*(t.state for t in tallies), strict=True)]
    try:
        values.write(keras, variables, total)
        once = _tally(model).results
        values.write(keras, variables, [array + array for array in total])
        twice = _tally(model).results
    finally:
        values.write(keras, variables, own)
    return {name: value for name, value in once.items() if _is_close(value, twice.get(name))}


def _is_close(one: Any, other: Any) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    return bool(np.allclose(one, other, rtol=1e-5, atol=0, equal_nan=True))


def _numbers_in(logs: dict[str, Any]) -> Arrays:
    """As arrays of float64. Text and other objects are left out."""
    arrays = {
        name: np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        for name, value in logs.items()
        if isinstance(value, numbers.Real) or hasattr(value, "dtype")
    }
    return {name: a.astype(np.float64) for name, a in arrays.items() if a.dtype.kind not in "OSU"}
