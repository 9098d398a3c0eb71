"""Following a walk into and out of checkpoints, whose graphs exist only during backward."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from hvd._common import explain
from hvd.parallel._base.randomness import SplitActivation
from hvd.parallel._base.roles import INSIDE, ROLE, SHARED, STRAY, Walk
from hvd.torch._patches import in_backward, replace_everywhere, wrap

# The functions, innermost first, that are in a backward pass of their own.
_enclosing: ContextVar[tuple[Any, ...]] = ContextVar("enclosing", default=())
# The node for which a non-reentrant checkpoint is recomputing what it saved.
_unpacking: ContextVar[object] = ContextVar("unpacking", default=None)


def recomputing() -> list[Any]:
    """The functions, innermost first, whose backward calls the layers and that no walk has met."""
    running: Any = torch._C._current_autograd_node()
    if not isinstance(running, BackwardCFunction) or running is _unpacking.get():
        return []
    nodes: list[Any] = [running, *_enclosing.get()]
    return list(takewhile(lambda node: ROLE not in node.metadata, nodes))


def is_outermost(around: list[Any]) -> bool:
    """Whether `around` has all that is recomputing, so that a leaf beyond it is the program's."""
    return not in_backward() or len(around) > len(_enclosing.get())


def edge_of(function: Any, detached: Tensor) -> int | None:
    """The edge of the input that a checkpoint has `detached`, if its saved tensors show that."""
    with suppress(RuntimeError):  # within a non-reentrant checkpoint, they unpack only once
        saved = [each for each in function.saved_tensors if each is not None and each.requires_grad]
        for is_same in Tensor.is_set_to, Tensor.equal:  # offloading makes copies
            for each in saved:
                if each.dtype == detached.dtype and is_same(each, detached):
                    origin = each.view_as(each).grad_fn.next_functions[0]
                    if origin in function.next_functions:
                        return int(function.next_functions.index(origin))
    return None


def outside(walk: Walk, source: Any, around: list[Any]) -> tuple[Any, list[Any]]:
    """An edge's end, or the origin of a checkpoint's detached input, and what lies round it."""
    leaf = getattr(source[0], "variable", None) if around else None
    if leaf is None or isinstance(leaf, nn.Parameter) or SHARED in source[0].metadata:
        return source, around
    if (edge := edge_of(around[0], leaf)) is not None:
        return outside(walk, around[0].next_functions[edge], around[1:])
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

    def nested(original: Any, *args: Any, **kwargs: Any) -> Any:
        running = torch._C._current_autograd_node()
        if not isinstance(running, BackwardCFunction):
            return original(*args, **kwargs)
        token = _enclosing.set((running, *_enclosing.get()))
        try:
            return original(*args, **kwargs)
        finally:
            _enclosing.reset(token)

    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        running: Any = torch._C._current_autograd_node()
        if running is not None and (walked := running.metadata.get(INSIDE)):
            is_stray = STRAY in running.metadata
            with torch.enable_grad():
                tensors = [
                    walked(each, is_stray=is_stray and type(each) is not SplitActivation)
                    for each in ([tensors] if isinstance(tensors, Tensor) else tensors)
                ]
        return nested(original, tensors, *args, **kwargs)

    originals = torch.autograd.backward, torch.autograd.grad
    wrap(torch.autograd, "backward", backward)
    wrap(torch.autograd, "grad", nested)
    replace_everywhere({each: getattr(torch.autograd, each.__name__) for each in originals})
