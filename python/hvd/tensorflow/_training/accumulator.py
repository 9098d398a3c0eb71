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

_BLOCKED = (
    "DistributedOptimizer: the loaded backward passes that await a step are only one rank's. Have "
    "each rank load its own file, or call the optimizer's drop_pending_passes() on every rank."
)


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
        self._computes = self._has_applied = False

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

    def block(self) -> None:
        """Until `resume`, fail each pass. A step that has been traced runs no Python that could."""
        with tf.init_scope():
            self._all_passes.write(-1)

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
        origins = self._applied.origins_in_horovod(gradients, variables)
        settled = [origin is Origin.SETTLED for origin in origins]
        if all(settled) or self.only_builds(pairs):
            return pairs
        gradients = [self._reducer.densified(gradient) for gradient in gradients]

        def reduce(sums: Sequence[Any] = gradients) -> list[Any]:
            return self._reducer.reduce(sums, variables, settled)

        def are_reduced() -> Any:
            return self._applied.verdict_in_horovod(gradients, variables, origins)

        def between_steps(otherwise: bool) -> Any:
            is_due = self._is_between_steps(gradients)
            with kernels.outside_name_scopes():
                branches = are_reduced, lambda: tf.constant(otherwise)
                return tf.cond(is_due, *branches, name="horovod_between_steps")

        if self._plan.backward_passes_per_step == 1:
            results = unless(are_reduced(), gradients, reduce)
        elif self._computes:  # which has counted this pass
            results = unless(between_steps(otherwise=True), gradients, reduce)
        else:  # as in Horovod, reduced gradients are applied at once
            verdict = between_steps(otherwise=False)
            results = unless(verdict, gradients, lambda: self._add(gradients, variables, reduce))
        return list(zip(results, variables, strict=True))

    def only_builds(self, pairs: Sequence[tuple[Any, Any]]) -> bool:
        """Whether these are the zeros by which a program, often on one rank, makes the slots."""
        if self._has_applied or not tf.executing_eagerly():
            return False
        given = [(_as_tensor(g, variable), variable) for g, variable in pairs if g is not None]
        return bool(given) and all(
            isinstance(gradient, tf.Tensor)
            and not provenance.has_had_a_gradient(variable)
            and not gradient.numpy().any()
            for gradient, variable in given
        )

    def apply(
        self, gradients: Sequence[Any], update: Callable[[], Any], skip: Callable[[], Any]
    ) -> Any:
        """Call `update` if `gradients` come from a step's last pass; else `skip`."""
        self._has_applied = True
        if self._plan.backward_passes_per_step == 1:
            return update()
        is_due = self._is_between_steps(gradients)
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
        origins = self._applied.origins(gradients, variables)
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

    def _is_between_steps(self, gradients: Sequence[Any]) -> Any:
        with tf.control_dependencies([g for g in gradients if tf.is_tensor(g)]):
            return tf.equal(self._passes.read(), 0)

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
            taken = self._all_passes.read()
            with tf.control_dependencies([tf.Assert(taken >= 0, [_BLOCKED])]):
                writes = [self._passes.write(count), self._all_passes.write(taken + 1)]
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
