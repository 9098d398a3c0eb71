"""Adasum training, which combines the ranks' updates instead of their gradients."""

from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakSet

import torch

from hvd._runtime import recovery
from hvd.torch._optimizer.names import name_parameters, wire_names
from hvd.torch._optimizer.options import Options
from hvd.torch._optimizer.reducers import release
from hvd.torch._optimizer.taps import attached
from hvd.torch._sharding import parameters_of

_steppers: "WeakSet[AdasumStepper]" = WeakSet()


class AdasumStepper:
    def __init__(self, optimizer: torch.optim.Optimizer, options: Options) -> None:
        self._options = options
        self.names: dict[int, str] = {}
        _steppers.add(self)
        params = self._follow(optimizer)
        # An earlier optimizer's reducer would average the gradients that must stay local.
        release([attached[id(param)] for param in params if id(param) in attached], detach=True)

    def name(self, optimizer: torch.optim.Optimizer) -> Collection[str]:
        """Its requests' names, which a recovery has it take anew."""
        if not self.names:
            self._follow(optimizer)
        return self.names.values()

    def step(self, optimizer: torch.optim.Optimizer, local_step: Callable[[], Any]) -> Any:
        """Step on this rank's gradients, then replace the update by the combination of all.

        This holds one copy of the trainable parameters.
        """
        listed = self._follow(optimizer)
        trainable = {self.names[id(param)]: param for param in listed if param.requires_grad}
        params = [trainable[name].detach() for name in sorted(trainable)]
        starts = [param.clone() for param in params]
        result = local_step()
        for param, start in zip(params, starts, strict=True):
            update = param - start
            param.copy_(start)  # which is where a failure leaves it
            start.copy_(update)
        if params:
            self._options.reduction(self._options.process_set).start(starts, min(trainable))()
        for param, update in zip(params, starts, strict=True):
            param.add_(update)
        return result

    def _follow(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        name_parameters(optimizer, self._options)
        params = parameters_of(optimizer)
        self.names = wire_names(params, self._options, self.names)
        return params


def _forget_names() -> None:
    for stepper in _steppers:
        stepper.names = {}


recovery.fresh_starts.append(_forget_names)
