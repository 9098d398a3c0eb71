"""The methods by which a distributed Keras optimizer differs from its base class."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from hvd._gradients import ReductionPlan
from hvd._keras.passes import PendingPasses
from hvd._keras.state import positions_in
from hvd._keras.versions import backend_of, innermost, keras_of

_PASSES_KEY = "horovod_passes"  # in a tf.train.Checkpoint


class _Variables(list[Any]):
    """A list in some versions of Keras, and a method in others."""

    def __call__(self) -> "_Variables":
        return self


class Distributed:
    """Its settings belong to the class, so that `from_config` makes a distributed optimizer."""

    _hvd_plan: ClassVar[ReductionPlan]
    _hvd_base: ClassVar[Any]
    _hvd_is_applying = False
    # Set while it has the state of the optimizer that it wraps, and has not yet stepped.
    _hvd_fresh_state: Callable[[], dict[str, Any]] | None = None

    @functools.cached_property
    def _agg_helper(self) -> Any:
        return backend_of(keras_of(self)).Accumulator(self._hvd_plan)

    @functools.cached_property
    def _hvd_passes(self) -> PendingPasses | None:
        is_v1_graph = backend_of(keras_of(self)).is_v1_graph()
        if self._hvd_plan.backward_passes_per_step == 1 or is_v1_graph:
            return None
        return PendingPasses(self._hvd_plan, self._agg_helper)

    @property
    def variables(self) -> _Variables:
        found = super().variables  # type: ignore[misc]
        return _Variables(found() if callable(found) else found)

    def register_local_var(self, var: Any) -> None:
        """Leave the gradient of `var` unreduced."""
        self._agg_helper.local.add(var)

    def drop_pending_passes(self) -> None:
        """Forget the backward passes since the last step, such as those of a saved model."""
        if self._hvd_passes is not None:
            self._hvd_passes.drop()

    def _before_pass(self, variables: Sequence[Any], *, is_alone: bool = False) -> None:
        if self._hvd_fresh_state is not None:
            fresh_state = vars(self).pop("_hvd_fresh_state")
            if not _can_step(innermost(self), variables):  # its state is another model's
                for name in [name for name in vars(self) if not is_wrappers_own(name)]:
                    del vars(self)[name]
                vars(self).update(fresh_state())
        if self._hvd_passes is not None and not is_alone:
            self._hvd_passes.before_pass(variables)
        clips = getattr(innermost(self), "global_clipnorm", None)
        is_mixed = clips and len(set(self._agg_helper.local.among(variables))) > 1
        if is_mixed and self._hvd_plan.reduces():
            raise self._hvd_plan.bad_argument(
                "with local variables, global_clipnorm would scale the shared gradients "
                "differently on each rank. Use clipnorm, or give those their own optimizer."
            )

    @functools.cached_property
    def _hvd_checkpoint_entry(self) -> Any:
        passes = self._hvd_passes
        return passes and backend_of(keras_of(self)).CheckpointEntry(passes)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **kwargs))  # type: ignore[misc]
        if save_type == "checkpoint" and self._hvd_passes and self._hvd_passes.is_started():
            children[_PASSES_KEY] = self._hvd_checkpoint_entry
        return children

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == _PASSES_KEY and self._hvd_passes:
            return self._hvd_checkpoint_entry
        return super()._lookup_dependency(name, *args, **kwargs)  # type: ignore[misc]

    def _count_iteration(self) -> Any:
        inner = innermost(self)
        # Keras 3's `iterations` may be a quotient of the variable.
        counter = inner._iterations if isinstance(self, ReducesWhenApplying) else inner.iterations
        return counter.assign_add(1)


class ReducesWhenApplying(Distributed):
    """Keras 3, whose optimizers compute no gradients."""

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        self._reduce_and_apply(self, self._hvd_base.apply, grads, trainable_variables)

    def _reduce_and_apply(
        self,
        outer: Any,
        apply: Callable[..., Any],
        grads: Sequence[Any],
        trainable_variables: Any = None,
    ) -> None:
        """`outer` is this optimizer or a LossScaleOptimizer around it; `apply` is its method."""
        gradients, variables = grads, trainable_variables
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
        self._before_pass(variables)
        if not outer.built:  # here, since variables cannot be made in a branch of a graph
            with keras_of(self).name_scope(outer.name, caller=outer):
                outer.build(variables)
            outer.built = True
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
    """Keras 2, as in Horovod. Unlike there, it also reduces raw gradients that it is handed."""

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
        pairs = list(grads_and_vars) if self._hvd_is_applying else self._received(grads_and_vars)
        return self._agg_helper.apply(
            [gradient for gradient, _ in pairs],
            lambda: self._hvd_base.apply_gradients(self, pairs, *args, **kwargs),
            self._count_iteration,
        )

    def _reduce_and_apply(
        self, outer: Any, apply: Callable[..., Any], grads_and_vars: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """`outer` is a LossScaleOptimizer around this optimizer, and `apply` is its method."""
        pairs = self._received(grads_and_vars)
        self._hvd_is_applying = True
        try:
            return apply(outer, pairs, *args, **kwargs)
        finally:
            self._hvd_is_applying = False

    def _received(self, grads_and_vars: Iterable[Any]) -> list[tuple[Any, Any]]:
        pairs = list(grads_and_vars)
        self._before_pass([v for _, v in pairs], is_alone=self._agg_helper.only_builds(pairs))
        received: list[tuple[Any, Any]] = self._agg_helper.received(pairs)
        return received

    def _allreduce(self, grads: Sequence[Any], vars: Sequence[Any]) -> list[Any]:
        self._before_pass(list(vars))
        reduced: list[Any] = self._agg_helper.computed(list(grads), list(vars))
        return reduced


def has_distributed_optimizer(model: Any) -> bool:
    return wrapper_in(getattr(model, "optimizer", None)) is not None


def wrapper_in(optimizer: Any) -> Any:
    """Whichever of `optimizer` and the one inside its loss scale is distributed; else None."""
    return next((o for o in (optimizer, innermost(optimizer)) if isinstance(o, Distributed)), None)


def wrappers_in(optimizers: Sequence[Any]) -> list[Any]:
    """The distributed ones, which may be inside a LossScaleOptimizer."""
    return [wrapper for wrapper in map(wrapper_in, optimizers) if wrapper is not None]


def pending_passes(optimizer: Any) -> Any:
    """The backward passes that await its step, if it accumulates them."""
    return getattr(wrapper_in(optimizer), "_hvd_passes", None)


def pending_passes_in(optimizers: Sequence[Any]) -> list[Any]:
    return list(filter(None, map(pending_passes, optimizers)))


def is_wrappers_own(attribute: str) -> bool:
    return attribute.startswith(("_hvd_", "_agg_helper"))


def _can_step(optimizer: Any, variables: Sequence[Any]) -> bool:
    """Once built, any optimizer but a legacy one takes only the variables that it was built for."""
    known = positions_in(optimizer)
    return not known or all(optimizer._var_key(variable) in known for variable in variables)
