"""One parameter's gradient, on its way from local to reduced.

Until a step, the gradient is the sum of up to three parts, of which `param.grad` is the newest:

- *sent*: reduced in place while backward runs. A rank sends once between two agreements.
- *reduced*: already the same on all ranks, because it was needed before the step.
- *local*: all else. It goes in a second round, once the ranks agree that there is any.

Autograd only ever adds to the local part, so it neither waits nor writes what is in flight.
"""

from collections.abc import Callable
from typing import Final

import torch

from hvd._collectives import start_sparse_allreduce
from hvd._common import ops
from hvd.torch._optimizer.options import Options, Reduction, finish
from hvd.torch._patches import guard, release

# What a rank reports of a gradient. The ranks act on the union of their reports.
SENT: Final = 1
WITHDRAWN: Final = 2  # sent, then discarded
DENSE: Final = 4  # has a local part of this layout
SPARSE_ROWS: Final = 8
SPARSE_ELEMENTS: Final = 16
EDITED: Final = 32  # the program has changed the reduced values, as clipping does
INTACT: Final = 64
LOCAL: Final = DENSE | SPARSE_ROWS | SPARSE_ELEMENTS


class Gradient:
    """Optimizers that share a parameter share its Gradient."""

    def __init__(self, param: torch.Tensor, name: str, options: Options) -> None:
        self.param = param
        self.name = name
        self.options = options
        self.process_set = options.process_set  # narrower for a shard
        self.scale = 1.0
        self.sparse_dim = 0  # of the last reduced gradient; 0 if that was dense
        self.scattered = False  # whether only this rank's slice has been reduced
        self.passes = 0
        self.sent: torch.Tensor | None = None
        self.withdrawn = False  # discarded once complete; if sent, others must still match it
        self.reduced: torch.Tensor | None = None
        self.shown: torch.Tensor | None = None  # `param.grad`, unless the program has replaced it
        self._stand_in: torch.Tensor | None = None
        self._flight: Reduction | None = None
        self._landed: tuple[torch.Tensor, int] | None = None  # a result, and its version then
        self._dropped_result = False

    # During backward

    def make_room(self, on_use: Callable[[], None]) -> None:
        """Make `param.grad` something that autograd may add to."""
        self.notice_replacement()
        if self.shown is None:
            return
        if self.shown is self._stand_in:
            self.param.grad = None
            self._forget_shown()
        elif self.shown is self.sent or self.shown is self.reduced:
            self.param.grad = self.zeros(self.sparse_dim)
            self.show(on_use)

    def show(self, on_use: Callable[[], None]) -> None:
        """Have any use of `param.grad` call `on_use` first."""
        grad = self.param.grad
        if grad is None:
            # Code such as clip_grad_norm_ passes over None, though other ranks may have a gradient.
            grad = self.param.new_zeros(()).expand(self.param.shape)
            self.param.grad = self._stand_in = grad
        if self.shown is not None and self.shown is not grad:
            self._forget_shown()
        self.shown = grad
        guard(grad, on_use)

    def send(self) -> None:
        """Start to reduce `param.grad` in place, if it is dense and the only part."""
        grad = self.param.grad
        if grad is None or self.sent is not None or self.reduced is not None:
            return
        if self.shown is not None:
            release(grad)
        if not grad.is_sparse:
            self._flight = self._start(grad, self.name)
            self.sent, self.withdrawn = grad, False

    def notice_replacement(self) -> None:
        """Discard the parts if the program has assigned to `.grad`, as Module.zero_grad does."""
        if self.shown is not None and self.param.grad is not self.shown:
            self._discard()

    def zero(self) -> None:
        """Discard the parts, and make `param.grad` something that zero_grad may write."""
        grad = self.param.grad
        if grad is not None and (grad is self.sent or grad is self._stand_in):
            self.param.grad = self.zeros() if grad is self.sent else None
        self._discard()

    # Around an agreement

    def report(self) -> int:
        """This rank's flags. It lifts the guard, so the caller must go on to `land`."""
        self.notice_replacement()
        release(self.shown)
        flags = 0 if self.sent is None else WITHDRAWN if self.withdrawn else SENT
        landed = self._landed
        edited = self._dropped_result or (landed and landed[0]._version != landed[1])
        flags |= EDITED if edited else INTACT
        local = self._local()
        if local is None or self._is_unused(local):
            return flags
        if local.is_sparse and local.sparse_dim() in (1, local.ndim):
            return flags | (SPARSE_ROWS if local.sparse_dim() == 1 else SPARSE_ELEMENTS)
        return flags | DENSE

    def catch_up(self, agreed: int) -> None:
        """Match with zeros what other ranks have sent."""
        if self.sent is None and agreed & (SENT | WITHDRAWN):
            self.sent, self.withdrawn = self.zeros(), not agreed & SENT
            self._flight = self._start(self.sent, self.name)

    def land(self) -> None:
        """Wait for the sent part."""
        flight, self._flight = self._flight, None
        if flight is not None:
            release(self.sent)
            finish(flight)

    def start_local(self, agreed: int) -> Callable[[], torch.Tensor]:
        """Start to reduce the local parts. The callable waits, and returns the result."""
        layout = agreed & LOCAL
        sparse_dim = {SPARSE_ROWS: 1, SPARSE_ELEMENTS: self.param.ndim}.get(layout, 0)
        self.sparse_dim = sparse_dim
        local, options = self._local(), self.options
        name = f"{self.name}.rest" if agreed & (SENT | WITHDRAWN) else self.name
        if sparse_dim and not options.sparse_as_dense:
            entries = (
                local.detach() if local is not None and local.is_sparse else self.zeros(sparse_dim)
            )
            arguments = name, options.op, 1.0, self.scale, self.process_set
            return start_sparse_allreduce(entries, *arguments, joinable=True)
        dense = self.zeros() if local is None else local.to_dense()
        flight = self._start(dense, name, whole=bool(sparse_dim))

        def wait() -> torch.Tensor:
            finish(flight)
            return dense.to_sparse(sparse_dim) if sparse_dim else dense

        return wait

    def combine(self, rest: torch.Tensor | None = None) -> None:
        """Put the sum of the parts in `param.grad`, with `rest` in place of the local one."""
        grad = self.param.grad
        release(grad)
        sent = None if self.withdrawn else self.sent
        parts = [part for part in (self.reduced, sent, rest) if part is not None]
        if not parts and self._local() is not None:
            return  # zeros, in memory of which the program may hold a view
        if not parts and not self.param.requires_grad:
            self.param.grad = None
            return
        total, *others = parts or [self.zeros(self.sparse_dim)]
        for part in others:
            total = part.add_(total) if total.is_sparse else total.add_(part)
        if grad is None or grad.layout != total.layout:
            self.param.grad = total
        elif grad is self._local() and grad is not total and not grad.is_sparse:
            grad.copy_(total)  # it may be a view of a buffer that the program clears
        elif grad is not total:
            grad.data = total  # the caller may be holding `grad`

    def note_result(self) -> None:
        """Remember `param.grad` as a result, which the program is about to use."""
        grad = self.shown = self.param.grad
        self._stand_in = None
        self.passes = 0
        self._landed = None if grad is None else (grad, grad._version)

    def expose_sent(self) -> None:
        """Let the program use the sent part, which is all there is, ahead of an agreement."""
        self.land()
        self.combine()
        if self.sent is not None and not self.withdrawn:
            self.sent, self.reduced = self.param.grad, None
        else:
            self.reduced = self.param.grad
        self.note_result()

    def clear(self) -> None:
        """Start afresh: whatever `param.grad` holds is local again."""
        self.sent = self.reduced = self.shown = self._stand_in = self._landed = None
        self.withdrawn = self._dropped_result = False
        self.passes = 0

    # Outside the usual course

    def localize(self) -> None:
        """Turn the parts that all ranks share back into a local one, with the same effect."""
        if self.sent is None and self.reduced is None and not self._dropped_result:
            return
        self.report()
        self.land()
        if self.options.op == ops.Sum:
            for part in (self.sent, self.reduced):
                if part is not None:
                    part.div_((self.process_set.size() or 1) * self.scale)
        if self.param.grad is not None:
            self.combine(self._local())
        self.clear()

    def abandon(self) -> None:
        """After a failure: leave to the engine what it may still write, and start afresh."""
        release(self.sent)
        release(self.shown)
        grad = self.param.grad
        if grad is self._stand_in or (grad is self.sent and self._flight is not None):
            self.param.grad = None
        self._flight, self.scattered = None, False
        self.clear()

    def zeros(self, sparse_dim: int = 0) -> torch.Tensor:
        return zero_gradient(self.param, sparse_dim)

    def _start(self, tensor: torch.Tensor, name: str, whole: bool = False) -> Reduction:
        scatter = not whole and self.options.may_scatter(tensor, self.process_set)
        self.scattered |= scatter
        return self.options.start(tensor, name, self.process_set, self.scale, scatter)

    def _local(self) -> torch.Tensor | None:
        grad = self.param.grad
        return None if grad is self.sent or grad is self.reduced or grad is self._stand_in else grad

    def _is_unused(self, local: torch.Tensor) -> bool:
        """Whether it is only what zero_grad(set_to_none=False) left, and so no further pass."""
        return not (self.passes or local.is_sparse or local.any())

    def _discard(self) -> None:
        self.withdrawn |= self.shown is not None or self.sent is not None
        self._forget_shown()
        self._dropped_result |= self.reduced is not None
        self.reduced = self._landed = None
        self.passes = 0

    def _forget_shown(self) -> None:
        if self.shown is not self.sent or self._flight is None:
            release(self.shown)
        self.shown = self._stand_in = None


def zero_gradient(param: torch.Tensor, sparse_dim: int = 0) -> torch.Tensor:
    """A gradient of zeros: dense, or without entries if `sparse_dim` is given."""
    if not sparse_dim:
        return torch.zeros_like(param)
    indices = param.new_empty((sparse_dim, 0), dtype=torch.int64)
    values = param.new_empty((0, *param.shape[sparse_dim:]))
    return torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
