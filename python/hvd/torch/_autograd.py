"""Autograd's view of a collective: a function of some tensors, with a rule for their gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C import _is_tracing
from torch.autograd import forward_ad

from hvd._common import explain

Tensors = Sequence[torch.Tensor]
Rule = Callable[[Tensors], Sequence[torch.Tensor | None]]  # the outputs' gradients to the inputs'
# A trace repeats it on other inputs, so each run makes a rule of its own.
Run = Callable[[Tensors], tuple[Tensors, Rule]]


def is_recorded(tensor: Any) -> bool:
    """Whether autograd or torch.jit.trace must see what is done with `tensor`."""
    if getattr(tensor, "requires_grad", False) and torch.is_grad_enabled():
        return True
    if not (_is_tracing() or forward_ad._current_level >= 0) or not torch.is_tensor(tensor):
        return False
    return _is_tracing() or forward_ad.unpack_dual(tensor).tangent is not None


def differentiable(operation: str, tensors: Tensors, run: Run) -> list[torch.Tensor]:
    """The outputs of `run(tensors)`, as one operation with the rule that comes with them."""
    refuse_transforms(operation)
    return list(_Collective.apply(_Call(operation, run), *tensors))  # type: ignore[no-untyped-call]


def compressed(operation: str, compression: Any, tensors: Tensors, run: Run) -> list[torch.Tensor]:
    """`differentiable` on compressed tensors. Autograd sees that, so gradients travel small too."""
    sent, contexts = zip(*map(compression.compress, tensors), strict=True)
    return list(map(compression.decompress, differentiable(operation, sent, run), contexts))


def refuse_transforms(operation: str) -> None:
    """torch would refuse too, but with advice for the author of the autograd function."""
    if torch._C._are_functorch_transforms_active():
        problem = "it cannot run under torch.func's transforms. Use torch.autograd.grad, or a loop."
        raise NotImplementedError(explain(operation, problem))


def no_forward_mode(operation: str) -> Exception:
    problem = "it has no forward-mode derivative. Differentiate in reverse mode, or detach."
    return NotImplementedError(explain(operation, problem))


@contextmanager
def untraced() -> Iterator[None]:
    """For the inside of an autograd function, which torch.jit.trace repeats as a whole."""
    state = torch._C._get_tracing_state()
    # ONNX would take the inside for the whole, and so the result for a constant.
    if state is None or torch.onnx.is_in_onnx_export():
        yield
        return
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


@dataclass(slots=True)
class _Call:
    operation: str
    run: Run = field(repr=False)  # torch checks a trace by printing it twice, addresses and all


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: torch.Tensor) -> Tensors:
        ctx.operation = call.operation
        with untraced():
            outputs, ctx.rule = call.run(inputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.rule(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> Any:
        # A collective here would miss the ranks whose inputs have no tangent.
        raise no_forward_mode(ctx.operation)
