"""The methods by which a distributed Keras optimizer differs from its base class."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from hvd._common import explain
from hvd._gradients import ReductionPlan
from hvd._keras.versions import backend_of, innermost, keras_of


class _Variables(list[Any]):
    """A list in some versions of Keras, and a method in others."""

    def __call__(self) -> "_Variables":
        return self


class Distributed:
    """Its settings belong to the class, so that `from_config` makes a distributed optimizer."""

    _hvd_plan: ClassVar[ReductionPlan]
    _hvd_base: ClassVar[Any]

    @functools.cached_property
    def _agg_helper(self) -> Any:
        return backend_of(keras_of(self)).Accumulator(self._hvd_plan)

    @property
    def variables(self) -> _Variables:
        found = super().variables  # type: ignore[misc]
        return _Variables(found() if callable(found) else found)

    def register_local_var(self, var: Any) -> None:
        """Leave the gradient of `var` unreduced."""
        self._agg_helper.local.add(var)

    def _check_loss_scaling(self, outer: Any, variables: Iterable[Any]) -> None:
        if innermost(outer) is not outer and any(self._agg_helper.local.among(variables)):
            problem = (
                "a local gradient that overflows makes only its rank skip the step and lower its "
                "loss scale, and the ranks then train apart. Use mixed_bfloat16, which needs none."
            )
            warnings.warn(explain(self._hvd_plan.operation, problem), stacklevel=3)

    def _count_iteration(self) -> Any:
        inner = innermost(self)
        # Keras 3's `iterations` may be a quotient of the variable.
        counter = inner._iterations if isinstance(self, ReducesWhenApplying) else inner.iterations
        return counter.assign_add(1)


class ReducesWhenApplying(Distributed):
    """Keras 3, whose optimizers compute no gradients."""

    _hvd_is_applying = False

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        self._reduce_and_apply(self, self._hvd_base.apply, grads, trainable_variables)

    def _reduce_and_apply(
        self, outer: Any, apply: Callable[..., Any], gradients: Sequence[Any], variables: Any
    ) -> None:
        """`outer` is this optimizer or a LossScaleOptimizer around it; `apply` is its method."""
        if variables is None and outer.built:
            variables = outer._trainable_variables
        if self._hvd_is_applying or variables is None or len(gradients) == 0:
            apply(outer, gradients, variables)  # reduced already, or for Keras to refuse or ignore
            return
        variables = list(variables)
        if len(gradients) != len(variables):
            raise self._hvd_plan.bad_argument(
                f"got {len(gradients)} gradients for {len(variables)} variables. Pass one for each."
            )
        if not outer.built:  # here, since variables cannot be made in a branch of a graph
            with keras_of(self).name_scope(outer.name, caller=outer):
                outer.build(variables)
            outer.built = True
        self._check_loss_scaling(outer, variables)
        self._hvd_is_applying = True
        try:
            self._agg_helper.step(
                list(gradients),
                variables,
                lambda reduced: apply(outer, reduced, variables),
                self._count_iteration,
            )
        finally:
            self._hvd_is_applying = False


class ReducesWhenComputing(Distributed):
    """Keras 2, as in Horovod."""

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        # Keras's two kinds of optimizer each have one of these methods.
        base = self._hvd_base
        compute = getattr(base, "compute_gradients", None) or base._compute_gradients
        pairs = compute(self, *args, **kwargs)
        variables = [variable for _, variable in pairs]
        reduced = self._allreduce([gradient for gradient, _ in pairs], variables)
        return list(zip(reduced, variables, strict=True))

    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> list[tuple[Any, Any]]:
        extra = {} if grad_loss is None else {"grad_loss": grad_loss}
        return self.compute_gradients(loss, var_list, tape=tape, **extra)

    def get_gradients(self, loss: Any, params: Any) -> list[Any]:
        return self._allreduce(self._hvd_base.get_gradients(self, loss, params), params)

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        self._check_loss_scaling(self, (variable for _, variable in pairs))
        return self._agg_helper.apply(
            pairs,
            lambda: self._hvd_base.apply_gradients(self, pairs, *args, **kwargs),
            self._count_iteration,
        )

    def _allreduce(self, grads: Sequence[Any], vars: Sequence[Any]) -> list[Any]:
        reduced: list[Any] = self._agg_helper.computed(list(grads), list(vars))
        return reduced


def has_distributed_optimizer(model: Any) -> bool:
    return is_distributed(getattr(model, "optimizer", None))


def is_distributed(optimizer: Any) -> bool:
    return isinstance(optimizer, Distributed) or isinstance(innermost(optimizer), Distributed)
