"""One rank's gradients, between two steps. Nothing here waits for another rank.

A gradient is the sum of two parts. The *reduced* part is in flight, or the same on all ranks. The
*local* part is any other tensor that `.grad` holds. Autograd only ever adds to that one, so it
never writes what is in flight, and nothing is reduced twice.
"""

import sys
from collections import deque
from collections.abc import Sequence, Set
from itertools import repeat

import torch
from torch import Tensor

from hvd._core import raw_grad, set_raw_grad
from hvd.torch._optimizer.reduction import sharing_memory, unshared, zero_gradient

_run = deque[object](maxlen=0).extend  # a loop over a `map`, at half the cost of `for`


class Gradients:
    """A parameter's *index* is its position in `params`, which is the same on all ranks."""

    def __init__(self, params: Sequence[Tensor], names: Sequence[str]) -> None:
        self.params, self.names = params, names
        self.sparse_dims: dict[int, int] = {}  # of the last reduced gradient; 0 if that was dense
        # Autograd would add to a reduced part in `.grad`, unless a hook first takes it out.
        self.is_watched = False
        self.clear()

    def clear(self) -> None:
        """Start afresh: whatever `.grad` holds is local."""
        self.passes = [0] * len(self.params)
        self.arrived: dict[int, None] = {}  # with a local part, in the order of backward
        self.reduced: dict[int, Tensor] = {}
        self.dropped: set[int] = set()  # reduced parts, since the last round
        self.discarded: set[int] = set()  # these, and complete local ones
        # The tensors that the program can reach without `.grad`, such as views of a flat buffer.
        self.held: dict[int, Tensor] = {}
        self._aliased: set[int] = set()  # local ones that seem held only by sharing their memory

    def local(self, index: int) -> Tensor | None:
        grad = raw_grad(self.params[index])
        return None if grad is self.reduced.get(index) else grad

    def zeros(self, index: int) -> Tensor:
        return zero_gradient(self.params[index], self.sparse_dims.get(index, 0))

    def is_frozen(self, index: int) -> bool:
        return not self.params[index].requires_grad and raw_grad(self.params[index]) is None

    def find_local(self) -> None:
        """List in `arrived` those that are older than this step, or that the program has made."""
        self.arrived |= {i: None for i in self._unreduced() if raw_grad(self.params[i]) is not None}

    def find_held(self, indices: Sequence[int]) -> None:
        params = self.params
        present = [i for i in indices if raw_grad(params[i]) is not None]
        dense = [i for i in present if not raw_grad(params[i]).is_sparse]
        counts = _references([params[index] for index in dense])
        grads = [raw_grad(params[index]) for index in dense]
        shared = sharing_memory(grads)
        for position, (index, count, grad) in enumerate(zip(dense, counts, grads, strict=True)):
            is_named = count - (index in self.reduced) > _OWN_REFERENCES
            if (is_named or position in shared) and _is_writable(grad):
                self.held[index] = grad
                if not is_named and index not in self.reduced:
                    self._aliased.add(index)

    def confirm_held(self) -> None:
        """After a pass, during which autograd may share the memory of a gradient that it made."""
        for index in self._aliased & self.held.keys():
            grad = self.held[index]
            is_new = self.passes[index] > 0 and grad._version == 0  # a pass writes to an older one
            if is_new or not sharing_memory([grad]):
                del self.held[index]
        self._aliased.clear()

    def writable(self, indices: Sequence[int]) -> list[Tensor | None]:
        """The local parts. A held one comes as an alias, so that a reduction takes a copy."""
        parts = zip(map(self.local, indices), map(self.held.get, indices), strict=True)
        return [part if part is None or part is not held else part.detach() for part, held in parts]

    def take(self, indices: Sequence[int], with_zeros: bool) -> list[Tensor] | None:
        """Turn dense local parts into reduced ones, for sending. None if there is any other."""
        if not self.reduced.keys().isdisjoint(indices):
            return None
        params = list(map(self.params.__getitem__, indices))
        grads = self.writable(indices) if self.held else list(map(raw_grad, params))
        if with_zeros:
            pairs = zip(grads, params, strict=True)
            grads = [zero_gradient(p) if g is None and p.requires_grad else g for g, p in pairs]
        dense = [grad for grad in grads if grad is not None and not grad.is_sparse]
        if len(dense) < len(grads):
            return None
        dense = unshared(dense)
        self.reduced.update(zip(indices, dense, strict=True))
        _run(map(self.arrived.pop, indices, repeat(None)))
        _run(map(set_raw_grad, params, dense if self.is_watched else repeat(None)))
        return dense

    def show(self, indices: Set[int]) -> None:
        """Put these reduced parts in `.grad`, where they are all there is."""
        indices = (indices & self.reduced.keys()) - self.arrived.keys()
        params = map(self.params.__getitem__, indices)
        _run(map(set_raw_grad, params, map(self.reduced.get, indices)))
        for index in indices & self.held.keys():
            self.put(index, self.reduced[index])

    def add(self, index: int, part: Tensor | None) -> None:
        """Add to the reduced part, which then is all there is."""
        total = self.reduced.get(index)
        if total is None:
            total = part
        elif part is not None:
            total = part.add_(total) if total.is_sparse else total.add_(part)
        if total is not None:
            self.put(index, total)

    def put(self, index: int, total: Tensor) -> None:
        held = self.held.get(index)
        if held is not None and held is not total:
            total = held.copy_(total.to_dense())
        self.reduced[index] = total
        set_raw_grad(self.params[index], total)

    def fill(self) -> None:
        """Horovod's rule: a gradient that no rank has is zeros."""
        for index in self._unreduced():
            if self.params[index].requires_grad and raw_grad(self.params[index]) is None:
                self.put(index, self.zeros(index))

    def drop(self, index: int) -> None:
        del self.reduced[index]
        set_raw_grad(self.params[index], None)

    def drop_all(self) -> None:
        self.reduced.clear()
        for param in self.params:
            set_raw_grad(param, None)

    def localize(self, factor: float) -> None:
        """Make each reduced part local again, times `factor`."""
        for index, part in list(self.reduced.items()):
            part.mul_(factor)
            self.add(index, self.local(index))
        self.reduced.clear()

    def _unreduced(self) -> list[int]:
        count = len(self.params)
        return sorted(range(count) - self.reduced.keys()) if len(self.reduced) < count else []


def _is_writable(grad: Tensor) -> bool:
    return 0 not in grad.stride() and not grad._is_zerotensor()


def _references(params: list[Tensor]) -> list[int]:
    return list(map(sys.getrefcount, map(raw_grad, params)))


def _own_references() -> int:
    """Those of a gradient that no one else holds, which differ between releases of torch."""
    probe = torch.zeros(1, device="cpu")
    set_raw_grad(probe, torch.zeros_like(probe))
    return _references([probe])[0]


_OWN_REFERENCES = _own_references()
