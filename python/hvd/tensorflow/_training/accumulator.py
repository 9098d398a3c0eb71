"""An optimizer's gradients, summed over `backward_passes_per_step` passes and then reduced."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from hvd._gradients import ReductionPlan, identity
from hvd.tensorflow._ops import Origin, kernels, provenance
from hvd.tensorflow._training.applied import AppliedGradients, unless
from hvd.tensorflow._training.reducer import Reducer
from hvd.tensorflow._training.scratch import Scratch


class Accumulator:
    """Keras 3's optimizers call `step`. Others call `computed`, `received` and `apply` in turn."""

    def __init__(self, plan: ReductionPlan) -> None:
        self._plan = plan
        self._reducer = Reducer(plan)
        self._applied = AppliedGradients(self._reducer)
        self.local = self._reducer.local
        self.variables: Sequence[Any] = ()  # those of the latest pass
        self.sums_are_reduced = False
        self._sums: dict[int, tuple[Any, Scratch]] = {}  # holds the variables, so their ids last
        self._computes = False

    @property
    def counter(self) -> Any:
        """The variable that counts the passes since the last reduction."""
        return self._passes.variable

    @property
    def passes_taken(self) -> int:
        """Of all steps. Like `sums` and `resume`, this is not for v1 graphs."""
        with tf.init_scope():
            return int(self._all_passes.read())

    def sums(self, variables: Sequence[Any]) -> list[Any]:
        """For each variable, the pending passes as a NumPy array or None."""
        found = (self._sums.get(id(identity(variable))) for variable in variables)
        return [pair and pair[1].read().numpy() for pair in found]

    def resume(self, passes_taken: int, variables: Sequence[Any], sums: Sequence[Any]) -> None:
        """Replace all pending passes."""
        with tf.init_scope():
            self._all_passes.write(passes_taken)
            self._passes.write(passes_taken % self._plan.backward_passes_per_step)
            for _, sum_ in self._sums.values():
                sum_.write(sum_.zeros())
            for variable, value in zip(variables, sums, strict=True):
                if value is not None:
                    self._sum_of(variable).write(tf.cast(value, variable.dtype))

    def computed(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Add a pass. Returns the sums: reduced after a step's last pass, and local before."""
        self._computes = True
        settled = [provenance.is_reduced(g, self._plan.process_set) for g in gradients]
        results = self._add(
            gradients, variables, lambda totals: self._reducer.reduce(totals, variables, settled)
        )
        self._reducer.vouch_for(results, variables)
        return results

    def received(self, pairs: Iterable[Any]) -> list[tuple[Any, Any]]:
        """The (gradient, variable) pairs to apply. Raw gradients fare as in `computed`."""
        pairs = list(pairs)
        gradients, variables = [_as_tensor(*pair) for pair in pairs], [v for _, v in pairs]
        origins = self._applied.origins(gradients, variables, as_in_horovod=True)
        group = [origin is not Origin.SETTLED for origin in origins]
        if not any(group):
            return pairs

        def reduce(sums: Sequence[Any]) -> list[Any]:
            return self._applied.reduce_once(sums, variables, origins)

        if self._plan.backward_passes_per_step == 1:
            return list(zip(reduce(gradients), variables, strict=True))
        gradients = [self._reducer.densified(gradient) for gradient in gradients]
        with tf.control_dependencies([g for g in gradients if tf.is_tensor(g)]):
            is_between_steps = tf.equal(self._passes.read(), 0)
        if self._computes:  # which has counted this pass
            results = unless(~is_between_steps, gradients, lambda: reduce(gradients))
            return list(zip(results, variables, strict=True))

        def are_reduced() -> Any:
            if not self._plan.reduces():
                return tf.constant(Origin.COVERED in origins)
            return self._applied.are_reduced(gradients, variables, origins, group, Origin.RAW)

        # As in Horovod, reduced gradients are applied at once.
        with kernels.outside_name_scopes():
            verdict = tf.cond(
                is_between_steps, are_reduced, lambda: tf.constant(False), name="horovod_first_pass"
            )
        results = unless(verdict, gradients, lambda: self._add(gradients, variables, reduce))
        return list(zip(results, variables, strict=True))

    def apply(
        self, gradients: Sequence[Any], update: Callable[[], Any], skip: Callable[[], Any]
    ) -> Any:
        """Call `update` if `gradients` come from a step's last pass; else `skip`."""
        if self._plan.backward_passes_per_step == 1:
            return update()
        with tf.control_dependencies([g for g in gradients if tf.is_tensor(g)]):
            is_due = tf.equal(self._passes.read(), 0)
        return tf.group(tf.cond(is_due, lambda: after(update()), lambda: after(skip())))

    def step(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        update: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
    ) -> None:
        """Add a pass. After a step's last, call `update` with the reduced sums; else `skip`."""
        gradients = [_as_tensor(*pair) for pair in zip(gradients, variables, strict=True)]
        origins = self._applied.origins(gradients, variables, as_in_horovod=False)
        self.sums_are_reduced = set(origins) == {Origin.SETTLED}
        results = self._add(
            gradients, variables, lambda sums: self._applied.reduce_once(sums, variables, origins)
        )
        self.apply(results, lambda: update(results), skip)

    @cached_property
    def _passes(self) -> Scratch:
        return Scratch([], tf.int32)

    @cached_property
    def _all_passes(self) -> Scratch:
        return Scratch([], tf.int64)

    def _sum_of(self, variable: Any) -> Scratch:
        key = id(identity(variable))
        if key not in self._sums:
            self._sums[key] = variable, Scratch(variable.shape, variable.dtype)
        return self._sums[key][1]

    def _add(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        reduce: Callable[[Sequence[Any]], list[Any]],
    ) -> list[Any]:
        self.variables = variables
        passes = self._plan.backward_passes_per_step
        if passes == 1:
            return reduce(gradients)
        sums, totals = self._running_totals(gradients, variables)

        def finish() -> dict[int, Any]:
            sent = [totals.get(i) for i in range(len(variables))]
            if self._plan.average_aggregated_gradients:
                sent = [None if total is None else total / passes for total in sent]
            reduced = reduce(sent)
            with tf.control_dependencies([sum_.write(sum_.zeros()) for sum_ in sums.values()]):
                return {i: tf.identity(g) for i, g in enumerate(reduced) if g is not None}

        def carry_on() -> dict[int, Any]:
            # An overflow stays in the sum until the last pass, where all loss scales see it.
            with tf.control_dependencies([sums[i].write(total) for i, total in totals.items()]):
                return {i: _finite(total) for i, total in totals.items()}

        with tf.control_dependencies(list(totals.values())), kernels.outside_name_scopes():
            count = (self._passes.read() + 1) % passes
            writes = [
                self._passes.write(count),
                self._all_passes.write(self._all_passes.read() + 1),
            ]
            with tf.control_dependencies(writes):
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
            if gradient is not None or id(identity(variable)) in self._sums:
                sums[i] = self._sum_of(variable)
                totals[i] = sums[i].read() if gradient is None else sums[i].read() + gradient
        return sums, totals


def after(effect: Any) -> Any:
    """A tensor for a branch to return, so that a v1 graph runs the branch's op."""
    is_implied = effect is None or tf.compat.v1.executing_eagerly_outside_functions()
    with tf.control_dependencies([] if is_implied else [tf.group(effect)]):
        return tf.identity(True)


def _finite(tensor: Any) -> Any:
    if not tensor.dtype.is_floating:
        return tf.identity(tensor)
    return tf.where(tf.math.is_finite(tensor), tensor, tf.zeros_like(tensor))


def _as_tensor(gradient: Any, variable: Any) -> Any:
    if gradient is None or isinstance(gradient, tf.Tensor | tf.IndexedSlices):
        return gradient
    return tf.convert_to_tensor(gradient, dtype_hint=tf.as_dtype(variable.dtype).base_dtype)
