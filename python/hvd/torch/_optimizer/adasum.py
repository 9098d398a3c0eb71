"""Adasum training, which combines the ranks' updates instead of their gradients."""

from collections.abc import Callable
from typing import Any

import torch

from hvd.torch._optimizer.hooks import by_parameter
from hvd.torch._optimizer.options import Options, finish
from hvd.torch._optimizer.reducer import wire_names
from hvd.torch._sharding import parameters_of


class AdasumStepper:
    def __init__(self, optimizer: torch.optim.Optimizer, options: Options) -> None:
        self._options = options
        self.names = wire_names(optimizer, options, set())
        for param in parameters_of(optimizer):
            # An earlier optimizer's hooks would average the gradients that must stay local.
            if hooks := by_parameter.get(id(param)):
                hooks.remove()

    def step(self, optimizer: torch.optim.Optimizer, local_step: Callable[[], Any]) -> Any:
        """Step on this rank's gradients, then replace the update by the combination of all.

        This holds one copy of the trainable parameters.
        """
        options = self._options
        self.names |= wire_names(optimizer, options, set(self.names))
        params = {
            self.names[id(param)]: param.detach()
            for param in parameters_of(optimizer)
            if param.requires_grad
        }
        starts = [param.clone() for param in params.values()]
        result = local_step()
        flights = []
        for (name, param), start in zip(params.items(), starts, strict=True):
            update = param - start
            param.copy_(start)  # which is where a failure leaves it
            flights.append(options.start(start.copy_(update), name, options.process_set))
        for flight in flights:
            finish(flight)
        for param, update in zip(params.values(), starts, strict=True):
            param.add_(update)
        return result
