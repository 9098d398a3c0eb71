"""The autograd hooks of one parameter. They run in every backward pass, so they do little."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from hvd.torch._optimizer.gradient import Gradient
from hvd.torch._optimizer.options import Options

by_parameter: dict[int, "Hooks"] = {}  # keyed by id


class Owner(Protocol):
    """What the hooks need of their `Reducer`."""

    options: Options
    world: Any
    on_use: Callable[[], None]
    in_backward: bool
    sends: bool
    synchronized: bool

    def enter_backward(self) -> bool: ...


class Hooks:
    """Optimizers that share a parameter share these. They serve the one built or stepped last."""

    def __init__(self, gradient: Gradient, reducer: Owner) -> None:
        self.gradient = gradient
        self.reducer = reducer
        self.group: list[Gradient] | None = None  # gradients that wait for each other
        self.users = 0
        self._handles = []
        param = gradient.param
        if (param.is_floating_point() or param.is_complex()) and not param.is_inference():
            # A frozen parameter may thaw later, but takes hooks only while it is trainable.
            trainable = param.requires_grad
            param.requires_grad_(True)
            self._handles.append(param.register_hook(self._before_accumulation))
            self._handles.append(param.register_post_accumulate_grad_hook(self._after_accumulation))
            param.requires_grad_(trainable)
        by_parameter[id(param)] = self

    def remove(self) -> None:
        self.gradient.abandon()
        for handle in self._handles:
            handle.remove()
        if by_parameter.get(id(self.gradient.param)) is self:
            del by_parameter[id(self.gradient.param)]

    def _before_accumulation(self, _: torch.Tensor) -> None:
        gradient, reducer = self.gradient, self.reducer
        if gradient.shown is not None:
            gradient.make_room(reducer.on_use)
            if gradient.withdrawn and reducer.sends:
                reducer.in_backward = False  # a pass that raised has never left

    def _after_accumulation(self, _: torch.Tensor) -> None:
        gradient, reducer = self.gradient, self.reducer
        gradient.passes += 1
        reducer.synchronized = False
        passes = reducer.options.backward_passes_per_step
        if gradient.passes < passes:
            if gradient.shown is not None:
                gradient.show(reducer.on_use)
            return
        if not (reducer.in_backward or reducer.enter_backward()):
            return
        if reducer.sends:
            if self.group is None:
                gradient.send()
            # Backward tends to finish with a group's first member, which ends the search at once.
            elif all(g.passes >= passes or not g.param.requires_grad for g in self.group):
                for member in self.group:
                    if member.passes:
                        member.send()
                        member.show(reducer.on_use)
        gradient.show(reducer.on_use)
