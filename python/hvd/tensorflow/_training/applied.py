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

    def origins(
        self, gradients: Sequence[Any], variables: Sequence[Any], *, as_in_horovod: bool
    ) -> list[Origin]:
        """Horovod applies what it is handed, so its scripts may have reduced that in any way."""
        local = self._reducer.local.among(variables)
        arguments = gradients, variables, local, self._plan.process_set, self._since
        found = provenance.origins(*arguments, any_set=as_in_horovod)
        if self._plan.op == ops.Sum and {Origin.ELSEWHERE, Origin.RAW} <= set(found):
            # Another function's tape has covered only some, which need a verdict of their own.
            found = [Origin.COVERED if o is Origin.ELSEWHERE else o for o in found]
        if as_in_horovod:
            found = [Origin.BY_HAND if o in (Origin.RAW, Origin.ELSEWHERE) else o for o in found]
        # A graph has no gradient for these in any step, and needs no exchange for them alone.
        present = {o for o, gradient in zip(found, gradients, strict=True) if gradient is not None}
        is_settled = present == {Origin.SETTLED} and not tf.executing_eagerly()
        return [Origin.SETTLED] * len(found) if is_settled else found

    def reduce_once(
        self, gradients: Sequence[Any], variables: Sequence[Any], origins: Sequence[Origin]
    ) -> list[Any]:
        results = [self._reducer.densified(gradient) for gradient in gradients]
        if not self._plan.reduces():
            return results
        for origin in (Origin.COVERED, Origin.BY_HAND):
            if origin in origins:
                group = [each is origin for each in origins]
                verdict = self.are_reduced(results, variables, origins, group, origin)
                results = self._reduce_unless(verdict, results, variables, group)
        group = [each in (Origin.ELSEWHERE, Origin.RAW) for each in origins]
        if not any(group):
            return results
        # A second average changes nothing, but a second sum does.
        if self._plan.op != ops.Sum or tf.executing_eagerly():
            return self._reducer.reduce(results, variables, [not each for each in group])
        # Whether or not there is anything elsewhere, the graph must have the same collectives.
        compared = results if Origin.ELSEWHERE in origins else [kernels.query("rank")] * len(group)
        verdict = self.are_reduced(compared, variables, origins, group, Origin.ELSEWHERE)
        return self._reduce_unless(verdict, results, variables, group)

    def are_reduced(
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
        return self._comparisons[kind].are_reduced(
            [gradients[i] for i in shared],
            [variables[i] for i in shared],
            beside_reduced=Origin.SETTLED in origins and Origin.RAW not in origins,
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
