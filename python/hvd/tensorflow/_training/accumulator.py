"""An optimizer's gradients, summed over `backward_passes_per_step` passes and then reduced."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from hvd._gradients import ReductionPlan, identity
from hvd.tensorflow._ops import kernels, provenance
from hvd.tensorflow._training.reducer import Reducer
from hvd.tensorflow._training.scratch import Scratch


class Accumulator:
    """Optimizers that reduce when computing call `computed`, then `apply`; others, `step`."""

    def __init__(self, plan: ReductionPlan) -> None:
        self._plan = plan
        self._reducer = Reducer(plan)
        self.local = self._reducer.local
        self.variables: Sequence[Any] = ()  # those of the latest pass
        self._sums: dict[int, tuple[Any, Scratch]] = {}  # holds the variables, so their ids last

    @property
    def counter(self) -> Any:
        """The variable that counts the passes since the last reduction."""
        return self._passes.variable

    def computed(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Add a pass. Returns the sums: reduced after a step's last pass, and local before."""
        settled = [provenance.is_reduced(g, self._plan.process_set) for g in gradients]
        results = self._add(gradients, variables, settled)
        self._reducer.vouch_for(results, variables)
        return results

    def apply(
        self, pairs: Sequence[tuple[Any, Any]], update: Callable[[], Any], skip: Callable[[], Any]
    ) -> Any:
        """Call `update` if the (gradient, variable) pairs come from a last pass; else `skip`."""
        gradients = [gradient for gradient, _ in pairs]
        self._reducer.warn_if_raw(gradients, [variable for _, variable in pairs])
        return self._if_due(gradients, update, skip)

    def step(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        update: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
    ) -> None:
        """Add a pass. After a step's last, call `update` with the reduced sums; else `skip`."""
        results = self._add(gradients, variables, self._reducer.settled(gradients, variables))
        self._if_due(results, lambda: update(results), skip)

    @cached_property
    def _passes(self) -> Scratch:
        return Scratch([], tf.int32)

    def _add(
        self, gradients: Sequence[Any], variables: Sequence[Any], settled: Sequence[bool]
    ) -> list[Any]:
        self.variables = variables
        passes = self._plan.backward_passes_per_step
        if passes == 1:
            return self._reducer.reduce(gradients, variables, settled)
        sums, totals = self._running_totals(gradients, variables)

        def finish() -> dict[int, Any]:
            sent = [totals.get(i) for i in range(len(variables))]
            if self._plan.average_aggregated_gradients:
                sent = [None if total is None else total / passes for total in sent]
            reduced = self._reducer.reduce(sent, variables, settled)
            with tf.control_dependencies([sum_.write(sum_.zeros()) for sum_ in sums.values()]):
                return {i: tf.identity(g) for i, g in enumerate(reduced) if g is not None}

        def carry_on() -> dict[int, Any]:
            # An overflow stays in the sum until the last pass, where all loss scales see it.
            with tf.control_dependencies([sums[i].write(total) for i, total in totals.items()]):
                return {i: _finite(total) for i, total in totals.items()}

        with tf.control_dependencies(list(totals.values())), kernels.outside_name_scopes():
            count = (self._passes.read() + 1) % passes
            with tf.control_dependencies([self._passes.write(count)]):
                results = tf.cond(tf.equal(count, 0), finish, carry_on, name="horovod_passes")
        return [results.get(i) for i in range(len(variables))]

    def _running_totals(
        self, gradients: Sequence[Any], variables: Sequence[Any]
    ) -> tuple[dict[int, Scratch], dict[int, Any]]:
        """By position, the stored sums and what this pass makes of them."""
        sums, totals = {}, {}
        for i, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            gradient = self._reducer.densified(gradient)
            if isinstance(gradient, tf.IndexedSlices):
                raise self._plan.bad_argument(
                    f"the gradient of {variable.name!r} is IndexedSlices, which "
                    "backward_passes_per_step cannot accumulate. Pass sparse_as_dense=True."
                )
            key = id(identity(variable))
            if gradient is not None and key not in self._sums:
                self._sums[key] = variable, Scratch(variable.shape, variable.dtype)
            if key in self._sums:
                sums[i] = self._sums[key][1]
                totals[i] = sums[i].read() if gradient is None else sums[i].read() + gradient
        return sums, totals

    def _if_due(
        self, gradients: Sequence[Any], update: Callable[[], Any], skip: Callable[[], Any]
    ) -> Any:
        if self._plan.backward_passes_per_step == 1:
            return update()
        with tf.control_dependencies([g for g in gradients if tf.is_tensor(g)]):
            is_due = tf.equal(self._passes.read(), 0)
        return tf.group(tf.cond(is_due, lambda: after(update()), lambda: after(skip())))


def after(effect: Any) -> Any:
    """A tensor for a branch to return, so that a v1 graph runs the branch's op."""
    is_implied = effect is None or tf.compat.v1.executing_eagerly_outside_functions()
    with tf.control_dependencies([] if is_implied else [tf.group(effect)]):
        return tf.identity(True)


def _finite(tensor: Any) -> Any:
    if not tensor.dtype.is_floating:
        return tf.identity(tensor)
    return tf.where(tf.math.is_finite(tensor), tensor, tf.zeros_like(tensor))
