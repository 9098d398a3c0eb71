"""How a reducer hears of all that happens to a parameter's gradient.

Autograd has hooks, and the program's every use goes through the attribute `Tensor.grad`, which is
replaced. Both are native (csrc/bindings/python/torch.cpp), and call Python only when they must.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from hvd import _core
from hvd.torch import _patches


class Listener(Protocol):
    """What the native code reads and writes. An index is a parameter's position in the reducer."""

    passes: list[int]  # by index, since the last step
    announced: int  # the pass that completes a gradient
    arrived: dict[int, None]  # the indices that autograd has added to, in its order
    bucket_of: list[int | None]
    missing: list[int]  # how many gradients each bucket lacks
    reduced: dict[int, Tensor]
    guarded: bool  # set by each pass
    awaits_pass: bool

    def on_pass(self) -> None:
        """Autograd is about to add to a gradient, and `awaits_pass` is set."""

    def on_further_pass(self, index: int) -> None:
        """It is about to add to one that is in `reduced`."""

    def on_bucket(self, number: int) -> None:
        """It has completed a bucket."""

    def on_read(self, index: int) -> None:
        """The program is about to read `.grad`, and `guarded` is set."""

    def on_write(self, index: int, value: Tensor | None) -> None:
        """It is about to assign to it, and `guarded` is set or the gradient is in `reduced`."""

    def discard(self, indices: list[int], set_to_none: bool) -> None:
        """A `zero_grad` is about to run."""


class Tap:
    """Optimizers that share a parameter share this, and so one reducer."""

    def __init__(self, param: Tensor) -> None:
        self.param = param
        self.reducer: Any = None
        self.index = 0
        self.users: list[Any] = []  # the live optimizers' `Reducers`
        self._handles: list[RemovableHandle] = []

    def attach(self, reducer: Listener, index: int) -> None:
        self.reducer, self.index, param = reducer, index, self.param
        if id(param) in attached:
            return
        _install()
        attached[id(param)] = self
        if (param.is_floating_point() or param.is_complex()) and not param.is_inference():
            # A frozen parameter may thaw later, but takes hooks only while it is trainable.
            trainable = param.requires_grad
            param.requires_grad_(True)
            before, after = (
                unserializable_hook(functools.partial(hook, self))  # type: ignore[no-untyped-call]
                for hook in (_core.before_accumulation, _core.after_accumulation)
            )
            self._handles = [
                param.register_hook(before),
                param.register_post_accumulate_grad_hook(after),
            ]
            param.requires_grad_(trainable)
            hooks = param._post_accumulate_grad_hooks
            for key in list(hooks)[:-1]:  # ours must run before any that reads the gradient
                hooks[key] = hooks.pop(key)

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        if attached.get(id(self.param)) is self:
            del attached[id(self.param)]
        self.reducer = None


attached: dict[int, Tap] = {}  # by the parameter's id


def before_zero_grad(params: Iterable[Tensor], *args: object, **kwargs: object) -> None:
    """Drop these gradients, which `zero_grad` would otherwise have reduced by looking at them."""
    indices: dict[Listener, list[int]] = {}
    for tap in filter(None, map(attached.get, map(id, params))):
        if tap.reducer.guarded or tap.reducer.reduced:
            indices.setdefault(tap.reducer, []).append(tap.index)
    for reducer, listed in indices.items():
        reducer.discard(listed, set_to_none=all([*args, *kwargs.values()]))


@functools.cache
def _install() -> None:
    for name in "grad", "_grad":
        setattr(Tensor, name, _core.grad_attribute(getattr(Tensor, name), attached))
    _patches.wrap(torch.nn.Module, "zero_grad", _zero_module)
    _patches.wrap(torch.optim.Optimizer, "zero_grad", _zero_optimizer)
    if hasattr(torch.utils, "swap_tensors"):
        _patches.wrap(torch.utils, "swap_tensors", _swap_with_hooks)


def _zero_module(zero_grad: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
    before_zero_grad(module.parameters(), *args, **kwargs)
    zero_grad(module, *args, **kwargs)


def _zero_optimizer(zero_grad: Callable[..., None], owner: Any, *args: Any, **kwargs: Any) -> None:
    params = [param for group in owner.param_groups for param in group["params"]]
    before_zero_grad(params, *args, **kwargs)
    zero_grad(owner, *args, **kwargs)


def _swap_with_hooks(swap: Callable[[Tensor, Tensor], None], t1: Tensor, t2: Tensor) -> None:
    """A tensor keeps its lists of hooks, but autograd must be told of them again."""
    swap(t1, t2)
    for tensor in t1, t2:
        if id(tensor) in attached and tensor._backward_hooks is not None:
            tensor._backward_hooks = tensor._backward_hooks
            tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks
