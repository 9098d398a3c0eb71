"""Parameter servers, which turn the gradients of one process's mirrors into a step."""

import abc
from collections import defaultdict
from collections.abc import Iterable
from typing import Final

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._common import explain, ops
from hvd._process_set import ProcessSet, engine_of, global_process_set
from hvd.torch import _sharding
from hvd.torch._optimizer import Reduction
from hvd.torch._sharding import Route, parameters_of, routes
from hvd.train._store import likeness

_NAME: Final = "parameter_server"


class ParameterServer(abc.ABC):
    """Turns the gradients of a `ParameterStore` into a step. Subclasses define `update`."""

    @abc.abstractmethod
    def update(self, mirrors: int) -> None:
        """Step the parameters, whose `.grad` is the sum over this many devices, and clear it."""


class _OptimizingServer(ParameterServer):
    def __init__(self, optimizer: Optimizer, op: int) -> None:
        operation = type(self).__name__
        if not isinstance(optimizer, Optimizer):
            problem = f"got a {type(optimizer).__qualname__}. Pass a torch.optim.Optimizer."
            raise TypeError(explain(operation, problem))
        if _sharding.is_distributed(optimizer):
            problem = "got a DistributedOptimizer, but the server reduces. Pass a plain optimizer."
            raise TypeError(explain(operation, problem))
        if op not in (ops.Average, ops.Sum):
            raise ValueError(explain(operation, f"op is {op!r}. Pass hvd.Average or hvd.Sum."))
        self.optimizer = optimizer
        self.op = op


class LocalParameterServer(_OptimizingServer):
    """Combines the gradients of this process's mirrors, and steps `optimizer`. It needs no `init`.

    Like the other servers, it takes a plain optimizer, and `op=hvd.Average` or `op=hvd.Sum`.
    """

    def __init__(self, optimizer: Optimizer, *, op: int = ops.Average) -> None:
        super().__init__(optimizer, op)

    def update(self, mirrors: int) -> None:
        """Step on the gradients of this many devices, and clear them."""
        if self.op == ops.Average:
            scale_gradients(self.optimizer, 1 / mirrors)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)


class AllreduceParameterServer(_OptimizingServer):
    """Combines the gradients of all ranks' mirrors by `op`, and steps `optimizer` on every rank.

    A gradient that some ranks lack counts there as zeros. One that all lack stays None. A shard
    of a parallel layer is combined only with its replicas. The first update raises ValueError
    unless the ranks have the same weights and optimizer state.
    """

    _alike_in: str | None = None  # the world whose ranks have been compared

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        op: int = ops.Average,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__(optimizer, op)
        engine_of(process_set, type(self).__name__)
        self.process_set = process_set

    def update(self, mirrors: int) -> None:
        """Reduce the gradients over the ranks, step, and clear them. Every rank must call it."""
        params = list(dict.fromkeys(parameters_of(self.optimizer)))
        self._check_alike(params)
        found = routes(params, self.op, self.process_set)
        by_route: dict[Route | None, list[Tensor]] = defaultdict(list)
        for param in params:
            by_route[found.get(id(param))].append(param)
        with torch.no_grad():
            for route, listed in by_route.items():
                if route is not None and route.process_set.size() != 1:
                    self._reduce(listed, mirrors, route)
                elif self.op == ops.Average:
                    _scale(listed, 1 / mirrors)
        self._step()
        self.optimizer.zero_grad(set_to_none=True)

    def _check_alike(self, params: list[Tensor]) -> None:
        """Once in each world, so that ranks that outlast a resize meet the new ones."""
        operation = type(self).__name__
        world = _runtime.require_world(operation).token
        if self._alike_in == world or self.process_set.size() == 1:
            return
        present = _collectives.allreduce(
            1, name=f"{_NAME}.present", op=ops.Sum, process_set=self.process_set
        )
        if present != self.process_set.size():  # a rank that has joined cannot be compared
            return
        names = {param: f"parameter {index}" for index, param in enumerate(params)}
        held = {
            **likeness.optimizer_state(self.optimizer, names),
            **likeness.weights({name: param for param, name in names.items()}),
        }
        if what := likeness.first_unlike(operation, held, self.process_set):
            problem = (
                f"the optimizer's {what}. List the parameters in one order, and first call "
                "hvd.broadcast_global_variables(0, [model, optimizer])."
            )
            raise ValueError(explain(operation, problem))
        self._note_alike()

    def _note_alike(self) -> None:
        self._alike_in = _runtime.require_world(type(self).__name__).token

    def _reduce(self, params: list[Tensor], mirrors: int, route: Route) -> None:
        replicas = route.process_set
        own = np.array([mirrors, not self._steps_slices()])
        counting = _collectives.allreduce_async(
            own, name=f"{_NAME}.mirrors", op=ops.Sum, process_set=replicas
        )
        grads = [param.grad for param in params]
        forms = Reduction(replicas, self.op).agree(grads, f"{_NAME}.forms")
        total, need_whole = _collectives.synchronize(counting).tolist()
        factor = len(replicas.ranks or ()) / total if self.op == ops.Average else route.scale
        reduction = Reduction(replicas, self.op, postscale=factor)
        reduced = reduction.run(grads, params, forms, _NAME, scatter=not need_whole)
        for param, grad in zip(params, reduced, strict=True):
            param.grad = grad

    def _steps_slices(self) -> bool:
        return False

    def _step(self) -> None:
        self.optimizer.step()


class ShardedParameterServer(AllreduceParameterServer):
    """An `AllreduceParameterServer` in which each of n ranks keeps 1/n of the optimizer state.

    A reducescatter of the gradients and an allgather of the parameters move the same bytes as one
    allreduce. The optimizer must update each element on its own.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        op: int = ops.Average,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__(optimizer, op=op, process_set=process_set)
        self._sharding = _sharding.shard(type(self).__name__, optimizer, process_set)

    def consolidate_state_dict(self) -> None:
        """Make the state whole until the next update, for `state_dict()`. Call it on every rank."""
        self._sharding.consolidate(self.optimizer)

    def _steps_slices(self) -> bool:
        return not _sharding.has_step_hooks(self.optimizer)

    def _step(self) -> None:
        self._sharding.step(self.optimizer, self.optimizer.step)


def scale_gradients(optimizer: Optimizer, factor: float) -> None:
    _scale(dict.fromkeys(parameters_of(optimizer)), factor)


@torch.no_grad()
def _scale(params: Iterable[Tensor], factor: float) -> None:
    if factor != 1:
        for param in params:
            if param.grad is not None:
                param.grad.mul_(factor)
