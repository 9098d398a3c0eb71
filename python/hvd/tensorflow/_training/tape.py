"""Gradient tapes whose gradients are reduced over the ranks."""

import functools
from typing import Any

import tensorflow as tf

from hvd._common import ops
from hvd._gradients import ReductionPlan
from hvd._keras import default_keras, patches
from hvd._process_set import ProcessSet, global_process_set
from hvd.tensorflow._training.reducer import Reducer
from hvd.tensorflow.compression import Compression

_Pairs = list[tuple[Any, Any]]

# On import, because a model is compiled before its `train_step` makes the first tape.
patches.install(default_keras())


class _DistributedTape:
    """Shares the `__dict__` of the tape that it wraps, so either may record, before or after."""

    __slots__ = ()
    _local_tape: Any
    _reducer: Reducer

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """The reduced gradients. They are paired by position, whatever `use_generic_names` is."""
        if isinstance(use_generic_names, tf.UnconnectedGradients | str):  # TensorFlow's fourth
            unconnected_gradients = use_generic_names
        variables = tf.nest.flatten(sources)
        local = self._local_tape.gradient(
            target, variables, output_gradients, unconnected_gradients=unconnected_gradients
        )
        reduced = self._reducer.reduce(local, variables)
        self._reducer.vouch_for(reduced, variables)
        gradients = tf.nest.pack_sequence_as(sources, reduced)
        return list(gradients) if type(sources) is tuple else gradients

    def register_local_source(self, source: Any) -> None:
        """Leave the gradient of `source` unreduced."""
        self._reducer.local.add(source)

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[_Pairs, _Pairs]:
        """`gradient` as pairs of variable and gradient: those of local sources, and the others."""
        variables = tf.nest.flatten(sources)
        gradients = self.gradient(target, variables, output_gradients)
        local: _Pairs = []
        shared: _Pairs = []
        for i, is_local in enumerate(self._reducer.local.among(variables)):
            (local if is_local else shared).append((variables[i], gradients[i]))
        return local, shared

    # TensorFlow builds these on `gradient`. They describe this rank's samples, so stay local.
    def jacobian(self, *args: Any, **kwargs: Any) -> Any:
        return self._local_tape.jacobian(*args, **kwargs)

    def batch_jacobian(self, *args: Any, **kwargs: Any) -> Any:
        return self._local_tape.batch_jacobian(*args, **kwargs)


@functools.cache
def _subclass(base: type) -> type:
    return type(base.__name__, (_DistributedTape, base), {"__slots__": ("_local_tape", "_reducer")})


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = ops.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wrap a `tf.GradientTape` so that `gradient` returns gradients reduced over the ranks.

    - `compression` applies to dense gradients. `sparse_as_dense` makes `IndexedSlices` dense first.
    - `gradient_predivide_factor` divides before the sum and multiplies after it, for `Average`.
    - `groups` says which gradients travel as one request: a number of groups, or lists of
      variables. By default they are runs of up to 4 million elements. `num_groups` is Horovod's
      older form.
    - Ranks outside `process_set` keep their own gradients.
    - `scale_local_gradients` divides the gradients of local sources by the number of ranks.

    The tape may record before or after it is wrapped. Its `register_local_source(variable)` leaves
    a variable's gradient unreduced. Its `get_local_and_global_gradients(target, sources)` returns
    two lists of `(variable, gradient)`: the local sources and the others. Jacobians stay local.
    """
    return _distribute(gradtape, ReductionPlan.of("DistributedGradientTape", locals()))


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = ops.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedGradientTape` whose local sources are the weights of `local_layers`."""
    return _distribute(gradtape, ReductionPlan.of("PartialDistributedGradientTape", locals()))


def _distribute(gradtape: Any, plan: ReductionPlan) -> Any:
    if not isinstance(gradtape, tf.GradientTape):
        raise plan.bad_argument(f"got a {type(gradtape).__qualname__}. Pass a tf.GradientTape.")
    local_tape = getattr(gradtape, "_local_tape", gradtape)
    base: type = type(local_tape)
    tape: Any = object.__new__(_subclass(base))
    tape.__dict__ = local_tape.__dict__
    tape._local_tape, tape._reducer = local_tape, Reducer(plan)
    return tape
