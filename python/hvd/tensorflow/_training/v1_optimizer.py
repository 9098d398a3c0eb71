"""The wrappers of `tf.compat.v1.train` optimizers."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from hvd._gradients import ReductionPlan, check_adasum
from hvd.tensorflow._ops import kernels
from hvd.tensorflow._training.accumulator import Accumulator, after
from hvd.tensorflow._training.reducer import Reducer
from hvd.tensorflow._training.scratch import Scratch

_Pairs = list[tuple[Any, Any]]


class _Wrapper(tf.compat.v1.train.Optimizer):
    """Leaves the slots to the optimizer that it wraps."""

    def __init__(self, optimizer: Any, name: str | None, use_locking: bool) -> None:
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer = optimizer

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


class GradientOptimizer(_Wrapper):
    """Reduces gradients when it computes them, or else when it is handed them."""

    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, plan: ReductionPlan
    ) -> None:
        if plan.backward_passes_per_step > 1 and tf.executing_eagerly():
            raise plan.bad_argument(
                "backward_passes_per_step needs a graph with a v1 optimizer. Wrap a Keras one."
            )
        super().__init__(optimizer, name, use_locking)
        self._agg_helper = Accumulator(plan)

    def register_local_var(self, var: Any) -> None:
        """Leave the gradient of `var` unreduced."""
        self._agg_helper.local.add(var)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> _Pairs:
        pairs = self._optimizer.compute_gradients(*args, **kwargs)
        variables = [variable for _, variable in pairs]
        reduced = self._agg_helper.computed([gradient for gradient, _ in pairs], variables)
        return list(zip(reduced, variables, strict=True))

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = self._agg_helper.received(grads_and_vars)
        return self._agg_helper.apply(
            [gradient for gradient, _ in pairs],
            lambda: self._optimizer.apply_gradients(pairs, global_step=global_step, name=name),
            lambda: None if global_step is None else global_step.assign_add(1),
        )


class AdasumOptimizer(_Wrapper):
    """Steps on local gradients, then combines the changes that the ranks made to the weights."""

    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, plan: ReductionPlan
    ) -> None:
        if plan.average_aggregated_gradients:
            raise plan.bad_argument("Adasum takes no average_aggregated_gradients. Leave it False.")
        check_adasum(plan.process_set)
        super().__init__(optimizer, name, use_locking)
        self._steps_per_round = plan.backward_passes_per_step
        self._reducer = Reducer(plan)
        self._rounds: dict[tuple[Any, ...], tuple[Scratch, list[Scratch]]] = {}

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        variables = [variable for gradient, variable in pairs if gradient is not None]
        steps, starts = self._round_of(variables)
        both = list(zip(variables, starts, strict=True))

        def begin() -> Any:
            # The sum makes a copy, where a v1 variable's value would share its memory.
            return after([start.write(start.zeros() + v.read_value()) for v, start in both])

        def combine() -> Any:
            changes = self._reducer.reduce(
                [v.read_value() - start.read() for v, start in both], variables
            )
            pairs = zip(both, changes, strict=True)
            return after([v.assign(start.read() + change) for (v, start), change in pairs])

        taken = steps.read()
        with tf.control_dependencies([tf.cond(tf.equal(taken, 0), begin, lambda: after(None))]):
            stepped = after(self._optimizer.apply_gradients(pairs, global_step, name))
        count = (taken + 1) % self._steps_per_round
        with tf.control_dependencies([stepped, steps.write(count)]), kernels.outside_name_scopes():
            is_due = tf.equal(count, 0)
            return tf.group(tf.cond(is_due, combine, lambda: after(None), name="horovod_adasum"))

    def _round_of(self, variables: list[Any]) -> tuple[Scratch, list[Scratch]]:
        """The steps taken since the ranks last agreed, and the weights that they agreed on."""
        key = tuple(variable.ref() for variable in variables)
        if key not in self._rounds:
            self._rounds[key] = (
                Scratch([], tf.int32),
                [Scratch(v.shape, v.dtype) for v in variables],
            )
        return self._rounds[key]
