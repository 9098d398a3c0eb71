"""Gathering the gradients of several micro-batches into one step, weighted by example count.

The step's gradient is sum(n * g) / sum(n) over the batches of all *accumulation steps*. That
divisor is known only after the last forward pass, so earlier passes use a guess, which is corrected
just before the last backward pass. Gradients thus have their usual magnitude throughout, a
DistributedOptimizer can send them during that pass, and equal micro-batches need no correction.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from hvd import _runtime
from hvd._common import explain, ops
from hvd.torch import _sharding
from hvd.torch._optimizer import gradients_at_one_stage, has_shards, steers_by_loss
from hvd.train._loop.micro_batches import MicroBatch, MicroBatches
from hvd.train._loop.replicas import Replicas
from hvd.train._store import (
    AllreduceParameterServer,
    ParameterServer,
    ShardedParameterServer,
    scale_gradients,
)


class Accumulator:
    def __init__(
        self,
        optimizer: Optimizer,
        replicas: Replicas,
        micro_batches: MicroBatches,
        steps: int,
        rate_factor: float,
        after_step: Callable[[], object],
    ) -> None:
        self._optimizer = optimizer
        self._store = replicas.store
        self._micro_batches = micro_batches
        self._steps = steps
        self._rate_factor = rate_factor
        self._after_step = after_step
        self._store.set_parameter_server(_Stepper(optimizer), replicas.devices or ["cpu"])
        self._dilution = _dilution(optimizer, micro_batches.join_context.copies)
        self._filled = 0
        self._total = self._divisor = 0.0
        optimizer.zero_grad(set_to_none=True)
        for tables in micro_batches.join_context.tables:
            tables.zero_grad()

    def add(self, micro_batch: MicroBatch) -> bool:
        """Backpropagate the micro-batch. Step, and say so, after the last accumulation step."""
        if not self._filled:
            self._total, self._divisor = 0.0, micro_batch.total * self._steps
        self._filled += 1
        self._total += micro_batch.total
        if self._filled == self._steps:
            self._correct()
        self._micro_batches.backward(micro_batch.losses, self._dilution / self._divisor)
        self._store.collect_gradients()
        if self._filled == self._steps:
            self.flush()
        return not self._filled

    def flush(self) -> None:
        """Step on what there is, if anything."""
        if not self._filled:
            return
        self._correct()
        self._store.update_all_parameters()
        if _sharding.has_step_hooks(self._optimizer):  # whose writes to `.data` no mirror notices
            self._store._sync_untrained()
        for tables in self._micro_batches.join_context.tables:
            scale = _runtime.size() / self._dilution  # tables always average
            tables.step(learning_rate_factor=self._rate_factor, gradient_scale=scale)
        self._filled = 0
        self._after_step()

    def _correct(self) -> None:
        if (factor := self._divisor / self._total) == 1:
            return
        with gradients_at_one_stage(self._optimizer):
            scale_gradients(self._optimizer, factor)
        self._micro_batches.join_context.scale_gradients(factor)
        self._divisor = self._total


def check_optimizer(operation: str, optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        problem = f"optimizer is a {type(optimizer).__qualname__}. Pass a torch.optim.Optimizer."
        raise TypeError(explain(operation, problem))
    if steers_by_loss(_sharding.base_class(optimizer)):
        problem = f"{type(optimizer).__name__} needs a closure. Use another, or a loop of your own."
        raise ValueError(explain(operation, problem))
    if not _sharding.is_distributed(optimizer):
        return
    options: Any = optimizer
    if options.op not in (ops.Average, ops.Sum):
        problem = (
            f"the optimizer has op={ops.NAMES[options.op]}, which has no weights. Use Average."
        )
        raise ValueError(explain(operation, problem))
    if options.process_set.size() != _runtime.size():
        problem = f"the optimizer reduces over {options.process_set}. The loops need all ranks."
        raise ValueError(explain(operation, problem))


@contextmanager
def adapted(optimizer: Any, steps: int, replicas: Replicas) -> Iterator[None]:
    """Have a DistributedOptimizer send nothing before the last accumulation step."""
    if not _sharding.is_distributed(optimizer):
        yield
        return
    passes = optimizer.backward_passes_per_step
    # The mirrors' gradients are added only after backward.
    optimizer.set_backward_passes_per_step(sys.maxsize if replicas.devices else steps)
    try:
        yield
    finally:
        optimizer.set_backward_passes_per_step(passes)


def _dilution(optimizer: Any, copies: int) -> int:
    """By what the reduction divides the sum of all ranks' gradients."""
    if not _sharding.is_distributed(optimizer) or optimizer.op == ops.Average:
        return _runtime.size()
    # A Sum counts a tensor-parallel group's batch once.
    return copies if has_shards(optimizer) else 1


class _Stepper(ParameterServer):
    """Reduces the gradients over the ranks, and steps. The mirrors' have their weights already."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._server: ParameterServer | None = None
        if not _sharding.is_distributed(optimizer):
            is_sharded = _sharding.sharding_of(optimizer) is not None
            kind = ShardedParameterServer if is_sharded else AllreduceParameterServer
            self._server = server = kind(optimizer)
            server._note_alike()  # the loops have seen to that

    def update(self, mirrors: int) -> None:
        if self._server is not None:
            self._server.update(1)
        else:
            self._optimizer.step()
            self._optimizer.zero_grad(set_to_none=True)
