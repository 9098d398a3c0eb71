"""Reduces the gradients that an optimizer is handed, unless something has done so already."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hvd._common import ops
from hvd.tensorflow._ops import Origin, kernels, provenance
from hvd.tensorflow._training.comparison import Comparison
from hvd.tensorflow._training.reducer import Reducer


class AppliedGradients:
    """Where an origin leaves it open, the ranks compare the values."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer, self._plan = reducer, reducer.plan
        self._since = provenance.now()
        self._comparisons: dict[Origin, Comparison] = collections.defaultdict(self._comparison)
        self._has_had_reduced = False

    def origins(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Origin]:
        """For Keras 3, whose optimizers are meant to get raw gradients."""
        found = self._origins(gradients, variables, any_set=False)
        if self._plan.op == ops.Sum:
            found = _with_covers_apart(found)
        # A graph has no gradient for the others in any step, and needs no exchange for them alone.
        is_settled = _present(found, gradients) == {Origin.SETTLED} and not tf.executing_eagerly()
        return [Origin.SETTLED] * len(found) if is_settled else found

    def origins_in_horovod(
        self, gradients: Sequence[Any], variables: Sequence[Any]
    ) -> list[Origin]:
        """Horovod applies what it is handed, so its scripts may have reduced that in any way.

        One that reduces only some gradients means the others to stay local.
        """
        found = self._origins(gradients, variables, any_set=True)
        present = _present(found, gradients)
        has_reduced = any(
            origin is Origin.SETTLED
            and gradient is not None
            and not provenance.was_left_local(variable)
            for origin, gradient, variable in zip(found, gradients, variables, strict=True)
        )
        self._has_had_reduced |= has_reduced
        if present == {Origin.SETTLED} or (has_reduced and Origin.COVERED not in present):
            return [Origin.SETTLED] * len(found)
        known = Origin.SETTLED, Origin.COVERED
        return [o if o in known else Origin.BY_HAND for o in _with_covers_apart(found)]

    def verdict_in_horovod(
        self, gradients: Sequence[Any], variables: Sequence[Any], origins: Sequence[Origin]
    ) -> Any:
        """Whether to apply all as they are. Those that a tape has covered speak for the rest."""
        if not self._plan.reduces():
            return tf.constant(Origin.COVERED in origins)
        kind = Origin.COVERED if Origin.COVERED in origins else Origin.BY_HAND
        return self._are_reduced(gradients, variables, origins, [o is kind for o in origins], kind)

    def reduce_once(
        self, gradients: Sequence[Any], variables: Sequence[Any], origins: Sequence[Origin]
    ) -> list[Any]:
        """For `origins`, with a verdict for each kind."""
        results = [self._reducer.densified(gradient) for gradient in gradients]
        if not self._plan.reduces():
            return results
        for origin in (Origin.COVERED, Origin.BY_HAND):
            if origin in origins:
                group = [each is origin for each in origins]
                verdict = self._are_reduced(results, variables, origins, group, origin)
                results = self._reduce_unless(verdict, results, variables, group)
        group = [each in (Origin.ELSEWHERE, Origin.RAW) for each in origins]
        if not any(group):
            return results
        # A second average changes nothing, but a second sum does.
        if self._plan.op != ops.Sum or tf.executing_eagerly():
            return self._reducer.reduce(results, variables, [not each for each in group])
        # Whether or not there is anything elsewhere, the graph must have the same collectives.
        compared = results if Origin.ELSEWHERE in origins else [kernels.query("rank")] * len(group)
        verdict = self._are_reduced(compared, variables, origins, group, Origin.ELSEWHERE)
        return self._reduce_unless(verdict, results, variables, group)

    def _origins(
        self, gradients: Sequence[Any], variables: Sequence[Any], *, any_set: bool
    ) -> list[Origin]:
        local = self._reducer.local.among(variables)
        arguments = gradients, variables, local, self._plan.process_set, self._since
        return provenance.origins(*arguments, any_set=any_set)

    def _are_reduced(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        origins: Sequence[Origin],
        group: Sequence[bool],
        kind: Origin,
    ) -> Any:
        """One verdict for the whole `group`, since a raw gradient can be alike by chance."""
        local = self._reducer.local.among(variables)
        shared = [i for i, is_member in enumerate(group) if is_member and not local[i]]
        if not shared:
            return tf.constant(Origin.RAW not in origins)
        is_beside_reduced = Origin.SETTLED in origins and Origin.RAW not in origins
        return self._comparisons[kind].are_reduced(
            [gradients[i] for i in shared],
            [variables[i] for i in shared],
            beside_reduced=is_beside_reduced or self._has_had_reduced,
        )

    def _comparison(self) -> Comparison:
        return Comparison(self._plan.process_set)

    def _reduce_unless(
        self, verdict: Any, gradients: list[Any], variables: Sequence[Any], group: Sequence[bool]
    ) -> list[Any]:
        others = [not each for each in group]
        return unless(
            verdict, gradients, lambda: self._reducer.reduce(gradients, variables, others)
        )


def unless(condition: Any, gradients: list[Any], replace: Callable[[], list[Any]]) -> list[Any]:
    """`gradients` if `condition` holds when the step runs, and otherwise `replace()`."""
    if tf.executing_eagerly():
        return gradients if condition else replace()

    def present(results: list[Any]) -> dict[int, Any]:
        return {i: results[i] for i, gradient in enumerate(gradients) if gradient is not None}

    with kernels.outside_name_scopes():
        branches = lambda: present(gradients), lambda: present(replace())
        chosen = tf.cond(condition, *branches, name="horovod_unless")
    return [chosen.get(i) for i in range(len(gradients))]


def _present(origins: Sequence[Origin], gradients: Sequence[Any]) -> set[Origin]:
    return {o for o, gradient in zip(origins, gradients, strict=True) if gradient is not None}


def _with_covers_apart(origins: list[Origin]) -> list[Origin]:
    """If another function's tape has covered only some, they need a verdict of their own."""
    if Origin.RAW not in origins:
        return origins
    return [Origin.COVERED if origin is Origin.ELSEWHERE else origin for origin in origins]
