"""Reduces the gradients of one tape or optimizer."""

import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvd._common import explain, ops
from hvd._gradients import LocalVariables, ReductionPlan
from hvd.tensorflow._ops import Origin, kernels, provenance, reduce_dense, reduce_slices
from hvd.tensorflow.compression import Compression

# A gradient's form. Where ranks differ, all take the highest.
_ABSENT, _SPARSE, _DENSE = range(3)

_ADVICE = (
    " These are gradients, in the order of their variables; shape [0] stands for None and [0, 0]"
    " for IndexedSlices. If only some ranks have a gradient, pass unconnected_gradients='zero' to"
    " the tape, or add 0 * the variable to the loss."
)


class Reducer:
    """Gradients are paired by position, so ranks need not agree on any name."""

    def __init__(self, plan: ReductionPlan) -> None:
        self.plan = plan
        self.local = LocalVariables(plan)

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], settled: Sequence[bool] = ()
    ) -> list[Any]:
        """The reduced gradients. Those that are `settled` are handed back as they are."""
        results = [self.densified(gradient) for gradient in gradients]
        if not self.plan.reduces():
            return results
        shared = []
        for i, is_local in enumerate(self.local.among(variables)):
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
        with kernels.outside_name_scopes():
            for bucket in self.plan.buckets([variables[i] for i in shared]):
                positions = [shared[i] for i in bucket]
                reduced = self._reduce_bucket([results[i] for i in positions])
                for i, gradient in zip(positions, reduced, strict=True):
                    results[i] = gradient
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
                provenance.note_reduced(gradient, process_set)

    def settled(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[bool]:
        """Which of the gradients that are being applied need no reduction."""
        origins = self._origins(gradients, variables)
        # A second average changes nothing, but a second sum does.
        if Origin.DOUBTFUL in origins and self.plan.op == ops.Sum and self.plan.reduces():
            raise self.plan.bad_argument(
                "a DistributedGradientTape in another tf.function covered these variables, so with "
                "op=Sum their gradients might be summed twice. Apply them in the tape's function, "
                "or with an optimizer that is not wrapped."
            )
        return [origin is Origin.SETTLED for origin in origins]

    def warn_if_raw(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        """For the optimizers that, as in Horovod, reduce only the gradients that they compute."""
        facts = gradients, self._origins(gradients, variables), self.local.among(variables)
        raw = [
            variable.name
            for variable, gradient, origin, is_local in zip(variables, *facts, strict=True)
            if gradient is not None and origin is Origin.RAW and not is_local
        ]
        if raw and self.plan.reduces():
            problem = (
                f"nothing is known to have reduced the gradients of {len(raw)} variables, such as "
                f"{raw[0]!r}, so the ranks will train apart. Get them from this optimizer's "
                "compute_gradients or minimize, or from a DistributedGradientTape."
            )
            warnings.warn(explain("apply_gradients", problem), stacklevel=4)

    def _origins(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Origin]:
        pairs = zip(gradients, variables, strict=True)
        return [provenance.take_origin(*pair, self.plan.process_set) for pair in pairs]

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
