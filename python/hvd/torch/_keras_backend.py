"""Keras 3 on PyTorch. TensorFlow's has the same interface."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hvd import _collectives
from hvd._compression import Compression
from hvd._gradients import LocalVariables, ReductionPlan
from hvd._keras import loss_scaling
from hvd.torch._optimizer import Reduction

__all__ = [
    "LAYERS",
    "Accumulator",
    "Compression",
    "broadcast_variables",
    "collective",
    "global_variables",
    "is_v1_graph",
]

LAYERS = ()


def collective(keras: Any, kind: str, value: Any, **arguments: Any) -> Any:
    """Run a collective of `hvd` on any value that Keras takes for a tensor."""
    return getattr(_collectives, kind)(keras.ops.convert_to_tensor(value).detach(), **arguments)


def broadcast_variables(keras: Any, variables: Sequence[Any], root_rank: int) -> None:
    _collectives.broadcast_global_variables(
        root_rank, [variable.value.data for variable in variables]
    )


def global_variables() -> None:
    """There are none."""


def is_v1_graph() -> bool:
    return False


class Accumulator:
    """An optimizer's gradients, summed over `backward_passes_per_step` passes and then reduced."""

    def __init__(self, plan: ReductionPlan) -> None:
        self._plan = plan
        self.local = LocalVariables(plan)
        self.passes_taken = 0
        self.sums_are_reduced = False
        self._sums: dict[int, torch.Tensor] = {}

    @property
    def counter(self) -> int:
        return self.passes_taken % self._plan.backward_passes_per_step

    def sums(self, variables: Sequence[Any]) -> list[Any]:
        """For each variable, the pending passes as a NumPy array or None."""
        found = (self._sums.get(id(variable)) for variable in variables)
        return [
            None if x is None else x.to("cpu", torch.promote_types(x.dtype, torch.float32)).numpy()
            for x in found
        ]

    def resume(self, passes_taken: int, variables: Sequence[Any], sums: Sequence[Any]) -> None:
        """Replace all pending passes."""
        self.passes_taken = passes_taken
        pairs = zip(variables, sums, strict=True)
        self._sums = {id(v): torch.tensor(x).to(v.value) for v, x in pairs if x is not None}

    def block(self) -> None:
        """Each pass runs the Python that refuses it."""

    def step(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        update: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
    ) -> None:
        """Add a pass. After a step's last, call `update` with the reduced sums; else `skip`."""
        passes = self._plan.backward_passes_per_step
        self.passes_taken += 1
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is None:
                continue
            gradient = torch.as_tensor(gradient).detach().to_dense()
            if id(variable) in self._sums:
                self._sums[id(variable)] += gradient
            else:  # a copy, where the next backward pass could overwrite it
                self._sums[id(variable)] = gradient.clone() if passes > 1 else gradient
        if self.counter:
            skip()
            return
        totals: list[Any] = [self._sums.pop(id(variable), None) for variable in variables]
        if self._plan.average_aggregated_gradients:
            totals = [None if total is None else total / passes for total in totals]
        if self._plan.reduces():
            self._reduce(totals, variables)
        update(totals)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _reduce(self, gradients: list[Any], variables: Sequence[Any]) -> None:
        plan = self._plan
        shared, local = [], self.local.among(variables)
        for i, is_local in enumerate(local):
            if not is_local:
                shared.append(i)
            elif gradients[i] is not None and plan.scale_local_gradients:
                gradients[i] = gradients[i] / plan.process_set.size()
        grads, values = [gradients[i] for i in shared], [variables[i].value for i in shared]
        kept = (g for g, is_local in zip(gradients, local, strict=True) if is_local)
        overflows = (not g.isfinite().all() for g in kept if g is not None)
        reduction = Reduction(plan.process_set, plan.op, *plan.scale_factors(), plan.compression)
        forms = reduction.agree(grads, None)
        if any(forms) and loss_scaling.is_in_use() and any(overflows):
            first = forms.index(max(forms))
            grads[first] = torch.full_like(values[first], torch.nan)  # for all loss scales to see
        for i, gradient in zip(shared, reduction.run(grads, values, forms, None), strict=True):
            gradients[i] = gradient
