"""Where hvd reaches into torch, for want of a public hook. Each has a test that notices a change.

A *guarded* tensor has its class swapped, so torch reports every operation on it from Python. This
costs an assignment each way, and the tensor keeps its identity and its memory.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._compile import _disable_dynamo

_callbacks: dict[int, Callable[[], None]] = {}


class _Guarded(torch.Tensor):
    @classmethod
    @_disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in _guarded_in([args, list(kwargs.values())]):
            _callbacks[id(tensor)]()
            release(tensor)
        return func(*args, **kwargs)


def _guarded_in(value: object) -> Iterator[torch.Tensor]:
    if type(value) is _Guarded:
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _guarded_in(item)


def guard(tensor: torch.Tensor, callback: Callable[[], None]) -> None:
    """Call `callback` before `tensor` is next used. Keep the tensor alive until `release`."""
    if type(tensor) is torch.Tensor:  # a subclass has behaviour of its own to keep
        _callbacks[id(tensor)] = callback
        tensor.__class__ = _Guarded


def release(tensor: torch.Tensor | None) -> None:
    """Undo `guard`, if it is in force."""
    if type(tensor) is _Guarded:
        tensor.__class__ = torch.Tensor  # type: ignore[assignment]
        del _callbacks[id(tensor)]


@functools.cache
def install() -> None:
    """Make the two adjustments to torch itself that a distributed optimizer needs."""
    _reduce_before_unscaling()
    _exempt_from_compilation()


def _reduce_before_unscaling() -> None:
    """Let GradScaler see reduced gradients, so that all ranks skip the same steps.

    The scaler checks for infinities before it calls the optimizer, and offers no hook there. So
    the one method in which it reads the gradients is wrapped. Other optimizers pass through.
    """
    scaler: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    unscale = scaler._unscale_grads_

    @functools.wraps(unscale)
    def unscale_reduced(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(unscale, self, optimizer, *args, **kwargs)
        around = getattr(optimizer, "_around_unscaling", None)
        return run() if around is None else around(run)

    scaler._unscale_grads_ = unscale_reduced


def _exempt_from_compilation() -> None:
    """Keep torch.compile out of hvd's code, which a compiled `backward()` reaches through hooks.

    Unlike `torch.compiler.disable`, this costs nothing per call.
    """
    from torch import _dynamo  # slow to import, but torch's optimizers have done so

    rules = getattr(_dynamo, "skipfiles", None) or _dynamo.trace_rules  # renamed in torch 2.3
    rules.add("hvd")
