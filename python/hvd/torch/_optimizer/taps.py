"""How a reducer hears of all that happens to a parameter's gradient.

Autograd has hooks, and the program's every use goes through the attribute `Tensor.grad`, which is
intercepted, since torch's constructors and C++ extensions bypass any check on the gradient itself.
Both are native (csrc/bindings/python/torch.cpp), and call Python only when they must.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hvd import _core
from hvd.exceptions import PeerLostError
from hvd.torch import _patches
from hvd.torch._sharding import parameters_of

T = TypeVar("T")


class Listener(Protocol):
    """What the native code calls, and the `__slots__` that it reads and writes."""

    passes: list[int]  # by index, since the last step
    announced: int  # the pass that completes a gradient
    arrived: dict[int, None]  # the indices that autograd has added to, in its order
    bucket_of: list[int | None]
    missing: list[int]  # how many gradients each bucket lacks
    reduced: dict[int, Tensor]
    guarded: bool  # set by each pass
    awaits_pass: bool
    notes_streams: bool

    def on_pass(self) -> None:
        """Autograd has come to a gradient, and `awaits_pass` is set."""

    def on_further_pass(self, index: int) -> None:
        """It is about to add to one that is in `reduced`, and watched."""

    def on_gradient(self, index: int) -> None:
        """It has added to one, and `notes_streams` is set."""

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

    __slots__ = "_handles", "index", "param", "reducer", "users"

    def __init__(self, param: Tensor) -> None:
        self.param = param
        self.reducer: Any = None
        self.index = 0
        self.users: list[Any] = []  # the live optimizers' `Reducers`
        self._handles: dict[str, RemovableHandle] = {}

    def attach(self, reducer: Listener, index: int) -> None:
        self.reducer, self.index = reducer, index
        if id(self.param) not in attached:
            _install()
            attached[id(self.param)] = self
            self._register("register_post_accumulate_grad_hook", _core.hook_after_accumulation)
            hooks = self.param._post_accumulate_grad_hooks or {}
            for key in list(hooks)[:-1]:  # ours must run before any that reads the gradient
                hooks[key] = hooks.pop(key)

    def watch(self) -> None:
        """Also hear of a pass before autograd adds it, which doubles the hooks' cost."""
        self._register("register_hook", _core.hook_before_accumulation)

    def detach(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()
        if attached.get(id(self.param)) is self:
            del attached[id(self.param)]
        self.reducer = None

    def _register(self, method: str, make_hook: Callable[[object], object]) -> None:
        param, trainable = self.param, self.param.requires_grad
        with torch._C.DisableTorchFunctionSubclass():  # for a lazy module's, which allows little
            is_float = param.is_floating_point() or param.is_complex()
            if method not in self._handles and is_float and not param.is_inference():
                # A frozen parameter may thaw later, but takes hooks only while it is trainable.
                self._handles[method] = getattr(param.requires_grad_(True), method)(make_hook(self))
                param.requires_grad_(trainable)


attached: dict[int, Tap] = {}  # by the parameter's id
listeners: dict[Any, None] = {}  # the reducers of those, in the order of their making


def zero(params: Iterable[Tensor], zero_grad: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `zero_grad` of these, which would otherwise have them reduced by looking at them."""
    indices: dict[Listener, list[int]] = {}
    if [each for each in listeners if each.guarded or each.reduced]:
        for tap in filter(None, map(attached.get, map(id, params))):
            indices.setdefault(tap.reducer, []).append(tap.index)
    for reducer, listed in indices.items():
        reducer.discard(listed, set_to_none=all([*args, *kwargs.values()]))
    guarded = [reducer for reducer in indices if reducer.guarded]  # for their other gradients
    try:
        for reducer in guarded:
            reducer.guarded = False
        return zero_grad(*args, **kwargs)
    finally:
        for reducer in guarded:
            reducer.guarded = True


@functools.cache
def _install() -> None:
    for name in "grad", "_grad":
        _core.intercept_grad(getattr(Tensor, name), attached)
    _patches.wrap(torch.nn.Module, "zero_grad", _zero_module)
    _patches.wrap(torch.nn.Module, "_apply", _convert)
    _patches.wrap(torch.optim.Optimizer, "zero_grad", _zero_optimizer)
    if hasattr(torch.utils, "swap_tensors"):
        _patches.wrap(torch.utils, "swap_tensors", _swap_with_hooks)


def _zero_module(zero_grad: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
    zero(module.parameters(), functools.partial(zero_grad, module), *args, **kwargs)


def _zero_optimizer(zero_grad: Callable[..., None], owner: Any, *args: Any, **kwargs: Any) -> None:
    zero(parameters_of(owner), functools.partial(zero_grad, owner), *args, **kwargs)


def _convert(apply: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """`model.cpu()` reads gradients. One rank may export a model once the others have exited."""
    for param in module.parameters(recurse=False):
        with suppress(PeerLostError):
            _ = id(param) in attached and param.grad
    return apply(module, *args, **kwargs)


def _swap_with_hooks(swap: Callable[[Tensor, Tensor], None], t1: Tensor, t2: Tensor) -> None:
    """A tensor keeps its lists of hooks, but autograd must be told of them again."""
    swap(t1, t2)
    for tensor in t1, t2:
        if id(tensor) in attached:
            for name in "_backward_hooks", "_post_accumulate_grad_hooks":
                setattr(tensor, name, getattr(tensor, name))
