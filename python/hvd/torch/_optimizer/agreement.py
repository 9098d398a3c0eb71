"""How the ranks agree on what is left to reduce, and reduce it.

Ranks may have run different numbers of backward passes, through different parameters. So each
reports on every gradient, in one allreduce of 8 bytes a parameter, and all act on the union.
A joined rank adds zeros, which report nothing.
"""

import warnings
from collections.abc import Sequence
from typing import Final

import numpy as np
import torch

from hvd import _collectives
from hvd._collectives import start_sparse_allreduce
from hvd._common import ops
from hvd._process_set import ProcessSet, engine_of
from hvd.torch._optimizer.gradient import EDITED, INTACT, LOCAL, SENT, WITHDRAWN, Gradient
from hvd.torch._optimizer.options import bad_argument
from hvd.torch._sharding import slices

# Where a rank stands.
_AT_STEP: Final = 0
_EARLY: Final = 1  # needs the gradients now, and may run more passes before its step
_ABSENT: Final = 2  # has sent all it has, and does not wait for the outcome
_WHOLE: Final = 4  # at its step, and needs more than its slice of each gradient

_USUAL: Final = SENT | INTACT


class Agreement:
    """The exchanges about `gradients`, which every member lists in the same order."""

    def __init__(self, gradients: Sequence[Gradient], name: str, process_set: ProcessSet):
        self.gradients = gradients
        self._name = name
        self._process_set = process_set
        self._announcement: int | None = None

    def reduce_for_step(self, whole: bool) -> None:
        """Reduce everything, and serve the other ranks until they are all at their step."""
        while self._reduce(_WHOLE if whole else _AT_STEP) & _EARLY:
            self._keep_results()
        for gradient in self.gradients:
            gradient.clear()

    def reduce_early(self) -> None:
        """Reduce everything so far, in such a way that the step will not reduce it again."""
        self._reduce(_EARLY)
        self._keep_results()

    def reduce_for_use(self) -> None:
        """As `reduce_early`, but if it can, without waiting for ranks to do likewise.

        One rank may read a gradient for its log while the others are in some other collective.
        """
        reports = [gradient.report() for gradient in self.gradients]
        if not any(gradient.scattered for gradient in self.gradients) and all(
            report == _USUAL or (report == INTACT and not gradient.param.requires_grad)
            for gradient, report in zip(self.gradients, reports, strict=True)
        ):
            self.drain()
            self._announcement = _collectives.allreduce_async_(
                _bits([_ABSENT, *reports]), None, self._name, ops.Max, 1, 1, self._process_set
            )
        else:
            standing, agreed = self._exchange(_EARLY)
            if not standing & _ABSENT:
                self._act_on(standing, agreed)
                self._keep_results()
                return
            if any(flags & LOCAL for flags in agreed):
                self.reduce_early()
                return
        for gradient in self.gradients:
            gradient.expose_sent()

    def drain(self) -> None:
        """Wait for the exchange that this rank stayed away from, if any."""
        handle, self._announcement = self._announcement, None
        if handle is not None:
            _collectives.synchronize(handle)

    def _reduce(self, own_standing: int) -> int:
        standing = _ABSENT
        while standing & _ABSENT:  # a second round needs everyone
            standing, agreed = self._exchange(own_standing)
        self._act_on(standing, agreed)
        return standing

    def _exchange(self, own_standing: int) -> tuple[int, list[int]]:
        self.drain()
        reports = [gradient.report() for gradient in self.gradients]
        bits = _bits([own_standing, *reports])
        _collectives.allreduce_(bits, name=self._name, op=ops.Max, process_set=self._process_set)
        standing, *agreed = np.packbits(bits).tolist()
        if agreed != reports:
            for gradient, flags in zip(self.gradients, agreed, strict=True):
                gradient.catch_up(flags)
        return standing, agreed

    def _act_on(self, standing: int, agreed: list[int]) -> None:
        pairs = list(zip(self.gradients, agreed, strict=True))
        rests = {
            gradient: gradient.start_local(flags) for gradient, flags in pairs if flags & LOCAL
        }
        unusual = []
        for gradient, flags in pairs:
            gradient.land()
            if flags != _USUAL or gradient.shown is not gradient.sent:
                gradient.combine(rests[gradient]() if gradient in rests else None)
                unusual.append((gradient, flags))
        for gradient, flags in unusual:
            if flags & SENT and flags & WITHDRAWN:
                problem = (
                    f"some ranks discarded the gradient of {gradient.name} after backward, and "
                    "others kept theirs, with which it is already mixed. Call zero_grad on all "
                    "ranks or none; to leave a rank's batch out, skip its backward."
                )
                raise bad_argument(problem, AssertionError)
        uneven = [gradient for gradient, flags in unusual if flags & EDITED and flags & INTACT]
        if uneven or standing != _AT_STEP:
            self._gather_scattered()
        if uneven:
            self._even_out(uneven)

    def _gather_scattered(self) -> None:
        """Turn each reducescatter into an allreduce after all."""
        by_set: dict[ProcessSet, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for gradient in self.gradients:
            if not gradient.scattered:
                continue
            grad, gradient.scattered = gradient.param.grad, False
            if grad is not None and not grad.is_sparse:
                own = slices.own_slice(grad, gradient.process_set)
                by_set.setdefault(gradient.process_set, []).append((grad, own))
        for process_set, pairs in by_set.items():
            slices.gather_into(pairs, self._name, process_set)

    def _keep_results(self) -> None:
        for gradient in self.gradients:
            gradient.clear()
            gradient.reduced = gradient.param.grad
            gradient.note_result()

    def _even_out(self, gradients: list[Gradient]) -> None:
        """Keep the replicas equal, by averaging gradients that only some ranks have changed."""
        warnings.warn(
            f"The gradient of {gradients[0].name} was changed on some ranks before others had "
            "contributed to it, so hvd averages the ranks' versions. Call optimizer.synchronize() "
            "on every rank before clipping, and step under optimizer.skip_synchronize().",
            stacklevel=2,
        )
        by_set: dict[ProcessSet, list[torch.Tensor]] = {}
        for gradient in gradients:
            if gradient.param.grad is not None:
                by_set.setdefault(gradient.process_set, []).append(gradient.param.grad)
        for process_set, grads in by_set.items():
            present = torch.ones(())  # Average would count joined ranks too
            arguments = self._name, ops.Sum, 1, 1, process_set
            dense = [present, *(grad for grad in grads if not grad.is_sparse)]
            engine_of(process_set, "allreduce").run("allreduce", dense, dense, self._name, ops.Sum)
            for grad in grads:
                if grad.is_sparse:
                    grad.copy_(start_sparse_allreduce(grad, *arguments, joinable=True)().coalesce())
                grad.div_(present.item())


def _bits(flags: list[int]) -> "np.ndarray[tuple[int, ...], np.dtype[np.uint8]]":
    """One byte for each bit, so that Max is a union."""
    return np.unpackbits(np.frombuffer(bytes(flags), np.uint8))
