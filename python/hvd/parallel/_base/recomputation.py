"""Following a walk into and out of checkpoints, whose graphs exist only during backward."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from hvd._common import explain
from hvd.parallel._base.randomness import SplitActivation
from hvd.parallel._base.roles import INSIDE, ROLE, SHARED, STRAY, Walk, is_python_function
from hvd.torch._patches import wrap

# The functions, innermost first, that are in a backward pass of their own.
_enclosing: ContextVar[tuple[Any, ...]] = ContextVar("enclosing", default=())
# The node for which a non-reentrant checkpoint is recomputing what it saved.
_unpacking: ContextVar[object] = ContextVar("unpacking", default=None)


def recomputing() -> list[Any]:
    """The functions, innermost first, whose backward calls the layers and that no walk has met."""
    running: Any = torch._C._current_autograd_node()
    if not is_python_function(running) or running is _unpacking.get():
        return []
    nodes: list[Any] = [running, *_enclosing.get()]
    return list(takewhile(lambda node: ROLE not in node.metadata, nodes))


def outside(walk: Walk, source: Any, around: list[Any]) -> tuple[Any, list[Any]]:
    """An edge's end, or the origin of a checkpoint's detached input, and what lies round it."""
    leaf = getattr(source[0], "variable", None)
    if not around or leaf is None or isinstance(leaf, nn.Parameter) or SHARED in source[0].metadata:
        return source, around
    with suppress(RuntimeError):  # within a non-reentrant checkpoint, they unpack only once
        inputs = list(zip(around[0].saved_tensors, around[0].next_functions, strict=False))
        for is_same in Tensor.is_set_to, Tensor.equal:  # offloading makes copies
            for saved, origin in inputs:
                if origin[0] and saved.dtype == leaf.dtype and is_same(saved, leaf):
                    return outside(walk, origin, around[1:])
    origins = {(node, output) for node, output in around[0].next_functions if node}
    if has_shapes := hasattr(source[0], "_input_metadata"):  # which older releases lack
        origins = {(n, i) for n, i in origins if tuple(n._input_metadata[i].shape) == leaf.shape}
    if len(origins) > 1 or (origins and not has_shapes):
        problem = (
            f"this layer lies in a reentrant checkpoint, and a tensor of shape {tuple(leaf.shape)} "
            "cannot be traced to one of its inputs, to find the whole tensors behind it. "
            "Pass use_reentrant=False."
        )
        raise RuntimeError(explain(walk.label, problem))
    return outside(walk, origins.pop(), around[1:]) if origins else (source, around)


@cache
def follow_unpacking() -> None:
    """A function's backward may call the layers merely by reading its saved tensors."""

    @contextmanager
    def recomputation_hook(original: Any, *args: Any) -> Iterator[None]:
        token = _unpacking.set(torch._C._current_autograd_node())
        try:
            with original(*args):
                yield
        finally:
            _unpacking.reset(token)

    wrap(checkpoint, "_recomputation_hook", recomputation_hook)


@cache
def follow_nested_backward() -> None:
    """A checkpoint without `run_function` shows what is in it only by calling `backward` again."""

    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        running: Any = torch._C._current_autograd_node()
        if not is_python_function(running):
            return original(tensors, *args, **kwargs)
        if walked := running.metadata.get(INSIDE):
            is_stray = STRAY in running.metadata
            with torch.enable_grad():
                tensors = [
                    walked(each, is_stray=is_stray and type(each) is not SplitActivation)
                    for each in ([tensors] if isinstance(tensors, Tensor) else tensors)
                ]
        token = _enclosing.set((running, *_enclosing.get()))
        try:
            return original(tensors, *args, **kwargs)
        finally:
            _enclosing.reset(token)

    wrap(torch.autograd, "backward", backward)
