"""Epochs whose length differs between the ranks."""

from collections.abc import Sequence
from typing import Any

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._keras import extras, slots, values
from hvd._keras.broadcast import broadcast_model
from hvd._keras.state import optimizers_of
from hvd._keras.versions import innermost, keras_of, overrides_train_step
from hvd._keras.wrappers import wrappers_in
from hvd._process_set import global_process_set

_OPERATION = "MetricAverageCallback"


class UnevenEpoch:
    """Made by all ranks when an epoch begins. It joins only if their lengths may differ.

    `was_broadcast` says that a model with a step of its own is meant to be the same on all ranks.
    Cost: one small allgather, and after unequal epochs a broadcast of the model.
    """

    def __init__(
        self, model: Any, steps: int | None, was_broadcast: bool, local_variables: Sequence[Any]
    ) -> None:
        self._model, self._steps, self._local_variables = model, steps, local_variables
        self._wrappers = wrappers_in(optimizers_of(model))
        if self._wrappers:
            sets = [wrapper._hvd_plan.process_set for wrapper in self._wrappers]
            is_replica = all(len(each.ranks or ()) == _runtime.size() for each in sets)
        else:
            is_replica = was_broadcast and overrides_train_step(model)
        everyones = _from_those_present((steps, is_replica))
        lengths = {length for length, _ in everyones}
        may_differ = all(is_one for _, is_one in everyones) and lengths != {steps or -1}
        # A rank that is missing has joined for good, and another join would end its wait.
        self._joins = may_differ and len(everyones) == _runtime.size()
        if may_differ and not self._joins and None not in lengths:
            problem = (
                f"the epoch has {sorted(filter(None, lengths))} steps on different ranks, while "
                "others have called join. Give all ranks the same number of epochs."
            )
            raise ValueError(explain(_OPERATION, problem))
        self._start = self._iterations() if self._joins else 0

    def is_over_for_some(self) -> bool:
        """Whether a rank has run out of batches. The others ask after the same batch."""
        return self._joins and len(_from_those_present(None)) < _runtime.size()

    def finish(self) -> None:
        """Wait for the ranks that have more batches, and take over what they have learnt."""
        if not self._joins:
            return
        _collectives.join()
        counts = _collectives.allgather_object(self._steps or self._iterations() - self._start)
        if len(set(counts)) == 1:
            return
        # Not the last rank to join: among equals, that depends on timing.
        root = counts.index(max(counts))
        for wrapper in self._wrappers:
            _catch_up(wrapper, root, counts)
        weights = extras.variables_among(self._model.weights)
        local = [*self._local_variables, *slots.unreduced(optimizers_of(self._model), weights)]
        broadcast_model(self._model, root, local)

    def _iterations(self) -> int:
        inner = map(innermost, optimizers_of(self._model))
        # Keras 3's `iterations` may be a quotient of the variable. Keras 2's may create it.
        counters = [getattr(o, "_iterations", None) for o in inner]
        arrays = values.read(keras_of(self._model), [c for c in counters if c is not None])
        return int(sum(arrays))


def _from_those_present(value: Any) -> list[Any]:
    return _collectives.gather_objects(value, "epoch.steps", global_process_set, joinable=True)


def _catch_up(wrapper: Any, root: int, counts: list[int]) -> None:
    """Count backward passes as `root` does. Those that missed their step go into the next one."""
    passes, per_step = wrapper._hvd_passes, wrapper._hvd_plan.backward_passes_per_step
    if passes is not None:
        own = passes.save()
        roots = _collectives.broadcast_object(own, root)
        has_all = wrapper._agg_helper.sums_are_reduced  # as after a distributed tape
        passes.restore(roots if has_all else own | {"taken": roots["taken"]})
        passes.share()
    elif len({count % per_step for count in counts}) > 1:  # a v1 graph's count is out of reach
        problem = (
            f"the ranks' epochs had {counts} steps, so with backward_passes_per_step={per_step} "
            "they would update at different times. Pass fit a steps_per_epoch."
        )
        raise ValueError(explain(_OPERATION, problem))
