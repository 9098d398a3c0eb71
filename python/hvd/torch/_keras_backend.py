"""Keras 3 on PyTorch. TensorFlow's has the same interface."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hvd import _collectives
from hvd._common import ops
from hvd._compression import Compression
from hvd._gradients import LocalVariables, ReductionPlan

__all__ = ["Accumulator", "Compression", "broadcast_variables", "collective", "global_variables"]


def collective(keras: Any, kind: str, value: Any, **arguments: Any) -> Any:
    """Run a collective of `hvd` on any value that Keras takes for a tensor."""
    return getattr(_collectives, kind)(keras.ops.convert_to_tensor(value).detach(), **arguments)


def broadcast_variables(keras: Any, variables: Sequence[Any], root_rank: int) -> None:
    _collectives.broadcast_global_variables(
        root_rank, [variable.value.data for variable in variables]
    )


def global_variables() -> None:
    """There are none."""


class Accumulator:
    """An optimizer's gradients, summed over `backward_passes_per_step` passes and then reduced."""

    def __init__(self, plan: ReductionPlan) -> None:
        self._plan = plan
        self.local = LocalVariables(plan)
        self.counter = 0
        self._sums: dict[int, torch.Tensor] = {}

    def step(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        update: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
    ) -> None:
        """Add a pass. After a step's last, call `update` with the reduced sums; else `skip`."""
        passes = self._plan.backward_passes_per_step
        self.counter = (self.counter + 1) % passes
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
        shared = []
        for i, is_local in enumerate(self.local.among(variables)):
            if not is_local:
                shared.append(i)
            elif gradients[i] is not None and plan.scale_local_gradients:
                gradients[i] = gradients[i] / plan.process_set.size()
        # A gradient that only some ranks have counts as zeros on the others.
        own = torch.tensor([gradients[i] is not None for i in shared], dtype=torch.int8)
        anywhere = _collectives.allreduce(own, op=ops.Max, process_set=plan.process_set).tolist()
        shared = [i for i, is_present in zip(shared, anywhere, strict=True) if is_present]
        sent = [
            torch.zeros_like(variables[i].value) if gradients[i] is None else gradients[i]
            for i in shared
        ]
        # The backward pass is over, so there is nothing to gain from several requests.
        arguments = plan.compression, plan.op, *plan.scale_factors(), plan.process_set
        for i, gradient in zip(
            shared, _collectives.grouped_allreduce(sent, None, None, *arguments), strict=True
        ):
            gradients[i] = gradient
