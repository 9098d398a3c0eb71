"""Taking back a load that has failed, on this rank or on another.

Only `load_state_dict` knows whether a model takes a state dict, and it tells after it has written.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from hvd.train._checkpoint import randomness

Undo = Callable[[], object]


@contextmanager
def on_failure() -> Iterator[Callable[[Undo], object]]:
    """Gives a function that lists what to call, last first, if the block raises."""
    with ExitStack() as stack:
        yield stack.callback
        stack.pop_all()


def steps(
    model: nn.Module, optimizer: Optimizer | None, generators: Sequence[torch.Generator]
) -> Iterator[Undo]:
    """Together they bring back the present state. They hold a host copy of the model."""
    yield partial(randomness.restore, randomness.capture(generators), generators)
    tensors = [*model.parameters(), *model.buffers()]
    if optimizer is not None:
        tensors += [param for group in optimizer.param_groups for param in group["params"]]
        # Loading replaces the state's tensors, and does not write to them.
        yield from map(_contents, [vars(optimizer), optimizer.state, *optimizer.param_groups])
        yield partial(optimizer.param_groups.__setitem__, slice(None), [*optimizer.param_groups])
    yield from map(_values, dict.fromkeys(tensors))
    for module in model.modules():
        members = vars(module), module._parameters, module._buffers, module._modules
        yield from (_contents(each) for each in members if isinstance(each, dict))
        kind = type(module)
        if (
            getattr(kind, "get_extra_state", None) is not nn.Module.get_extra_state
            and getattr(kind, "set_extra_state", None) is not nn.Module.set_extra_state
        ):
            yield _extra_state(module)


def _contents(mapping: Any) -> Undo:
    before = dict(mapping)

    def undo() -> None:
        mapping.clear()
        mapping.update(before)

    return undo


def _values(tensor: Tensor) -> Undo:
    """Loading may also resize a tensor, or give a lazy one its memory and another class."""
    kind, memory, requires_grad = type(tensor), tensor.data, tensor.requires_grad
    before = None if is_lazy(tensor) or tensor.is_meta else memory.to("cpu", copy=True)

    def undo() -> None:
        with suppress(RuntimeError):  # what cannot be written has not been
            if before is not None:
                memory.copy_(before)
            tensor.data, tensor.requires_grad = memory, requires_grad
            tensor.__class__ = kind

    return undo


def _extra_state(module: nn.Module) -> Undo:
    state = tree_map(_copy, module.get_extra_state())

    def undo() -> None:
        with suppress(Exception):  # it may be what failed, and the first error says more
            module.set_extra_state(state)

    return undo


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
