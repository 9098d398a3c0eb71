"""Reduces the gradients of one tape or optimizer."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hvd import _runtime
from hvd._common import ops
from hvd._gradients import LocalVariables, ReductionPlan
from hvd._keras import loss_scaling
from hvd._process_set import ProcessSet
from hvd.tensorflow._ops import kernels, provenance, reduce_dense, reduce_slices
from hvd.tensorflow.compression import Compression

# A gradient's form. Where ranks differ, all take the highest.
_ABSENT, _SPARSE, _DENSE = range(3)

_ADVICE = (
    " These are gradients, in the order of their variables; shape [0] stands for None and [0, 0]"
    " for IndexedSlices. If only some ranks have a gradient, pass unconnected_gradients='zero' to"
    " the tape, or add 0 * the variable to the loss."
)

# What graphs have been built for, which a recovery cannot change.
_traced_as_member: dict[ProcessSet, bool | None] = {}
_counts_passes_in_session = False


class Reducer:
    """Gradients are paired by position, so ranks need not agree on any name."""

    def __init__(self, plan: ReductionPlan) -> None:
        global _counts_passes_in_session
        is_v1 = not tf.compat.v1.executing_eagerly_outside_functions()
        _counts_passes_in_session |= is_v1 and plan.backward_passes_per_step > 1
        self.plan = plan
        self.local = LocalVariables(plan)

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], settled: Sequence[bool] = ()
    ) -> list[Any]:
        """The reduced gradients. Those that are `settled` are handed back as they are."""
        results = [self.densified(gradient) for gradient in gradients]
        if _runtime.recovery.may_resize() and not tf.executing_eagerly():
            _traced_as_member[self.plan.process_set] = self.plan.process_set.included()
        if not self.plan.reduces():
            return results
        shared, local = [], self.local.among(variables)
        for i, is_local in enumerate(local):
            if settled and settled[i]:
                continue
            if not is_local:
                shared.append(i)
            elif results[i] is not None and self.plan.scale_local_gradients:
                results[i] = self._divided_by_size(results[i])
        if tf.executing_eagerly() and shared:
            forms = self._agreed_forms([results[i] for i in shared])
            for i, form in zip(shared, forms, strict=True):
                results[i] = _in_form(form, results[i], variables[i])
        own = [g for g in itertools.compress(results, local) if g is not None]
        carriers = [i for i in shared if results[i] is not None]
        if own and carriers and loss_scaling.is_in_use():
            carrier = max(carriers, key=lambda i: _form_of(results[i]))
            results[carrier] = _overflowing_with(results[carrier], own)
        buckets = self.plan.buckets([variables[i] for i in shared])
        # Fenced gradients all travel after the backward pass, and so are all in memory at once.
        is_fenced = len(buckets) > 1 and _has_no_core_to_overlap(self.plan.process_set)
        fenced = [i for i in shared if is_fenced and _form_of(results[i]) == _DENSE]

        def replace(positions: list[int], change: Callable[[list[Any]], list[Any]]) -> None:
            for i, gradient in zip(positions, change([results[i] for i in positions]), strict=True):
                results[i] = gradient

        with kernels.outside_name_scopes():
            replace(fenced, kernels.together)
            for bucket in buckets:
                replace([shared[i] for i in bucket], self._reduce_bucket)
            replace(fenced, kernels.together)
        return results

    def densified(self, gradient: Any) -> Any:
        is_wanted = self.plan.sparse_as_dense and isinstance(gradient, tf.IndexedSlices)
        return tf.convert_to_tensor(gradient) if is_wanted else gradient

    def vouch_for(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        """Let whichever optimizer applies these gradients know that they need no more."""
        process_set = self.plan.process_set
        for gradient, variable, is_local in zip(
            gradients, variables, self.local.among(variables), strict=True
        ):
            provenance.cover(variable, process_set, is_local=is_local)
            if gradient is not None:
                provenance.note_reduced(gradient, process_set, is_local=is_local)

    def _agreed_forms(self, gradients: Sequence[Any]) -> list[int]:
        """A graph cannot ask this, since one rank may trace it alone."""
        own = tf.constant([_form_of(gradient) for gradient in gradients], tf.int8)
        arguments = Compression.none, ops.Max, (1, 1), None, self.plan.process_set
        advice = " That is the number of variables whose gradients are being reduced."
        forms: list[int] = (
            reduce_dense("Allreduce", [own], *arguments, advice=advice)[0].numpy().tolist()
        )
        return forms

    def _reduce_bucket(self, gradients: Sequence[Any]) -> list[Any]:
        plan, name = self.plan, f"{self.plan.operation}_gradients"
        forms = [_form_of(gradient) for gradient in gradients]
        # Each keeps its place, or ranks that lack different ones would pair the rest wrongly.
        sent = [
            gradient if form == _DENSE else tf.zeros([0] if form == _ABSENT else [0, 0])
            for gradient, form in zip(gradients, forms, strict=True)
        ]
        with kernels.on_device(plan.device_dense):
            arguments = plan.compression, plan.op, plan.scale_factors(), name, plan.process_set
            results = reduce_dense("Allreduce", sent, *arguments, advice=_ADVICE)
        for i, form in enumerate(forms):
            if form == _ABSENT:
                results[i] = None
            elif form == _SPARSE:
                with kernels.on_device(plan.device_sparse), tf.control_dependencies([results[i]]):
                    results[i] = reduce_slices(
                        gradients[i], plan.op, (1, 1), name, plan.process_set, joinable=True
                    )
        return results

    def _divided_by_size(self, gradient: Any) -> Any:
        if isinstance(gradient, tf.IndexedSlices):
            values = self._divided_by_size(gradient.values)
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        size = kernels.query("size", None, self.plan.process_set.process_set_id or 0)
        return gradient / tf.cast(size, gradient.dtype)


def _obstacle() -> str | None:
    if _counts_passes_in_session:
        return "a v1 graph holds backward passes that no commit does"
    for process_set, was_member in _traced_as_member.items():
        if process_set.included() != was_member:
            return f"a graph was traced for another membership of the set {process_set.ranks}"
    return None


_runtime.recovery.obstacles.append(_obstacle)


def _has_no_core_to_overlap(process_set: ProcessSet) -> bool:
    """Whether a transfer would only interrupt the step's other work: on one host it needs a core.

    This changes when a graph's collectives start and nothing else, so ranks need not agree.
    """
    world = _runtime.require_world("allreduce")
    if len({world.hosts[rank] for rank in process_set.ranks or ()}) > 1:
        return False
    return world.spare_cores <= 0 and not tf.config.get_visible_devices("GPU")


def _form_of(gradient: Any) -> int:
    if gradient is None:
        return _ABSENT
    return _SPARSE if isinstance(gradient, tf.IndexedSlices) else _DENSE


def _in_form(form: int, gradient: Any, variable: Any) -> Any:
    """`gradient` in a form that is at least its own. An absent one counts as zeros."""
    if form == _form_of(gradient):
        return gradient
    if gradient is not None:
        return tf.convert_to_tensor(gradient)
    if form == _DENSE:
        return tf.zeros(variable.shape, variable.dtype)
    no_rows = tf.zeros([0, *variable.shape[1:]], variable.dtype)
    return tf.IndexedSlices(no_rows, tf.zeros([0], tf.int64), tf.shape(variable, tf.int64))


def _overflowing_with(gradient: Any, others: Sequence[Any]) -> Any:
    """`gradient`, or NaNs if one of `others` is not finite, so that all loss scales see that."""
    if isinstance(gradient, tf.IndexedSlices):
        values = _overflowing_with(gradient.values, others)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    finite = [tf.reduce_all(tf.math.is_finite(getattr(g, "values", g))) for g in others]
    return gradient * tf.cast(tf.where(tf.reduce_all(finite), 1.0, math.nan), gradient.dtype)
