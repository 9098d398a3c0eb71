"""Gathering the gradients of several rounds into one step, weighted by example count.

The step's gradient is sum(n * g) / sum(n) over all batches of the *window*. That divisor is known
only after the last forward pass, so earlier passes use a guess, which is corrected just before the
last backward pass. Gradients thus have their usual magnitude throughout, a DistributedOptimizer can
send them during that pass, and with equal rounds there is nothing to correct.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from hvd import _runtime
from hvd._common import explain, ops
from hvd.torch import _sharding
from hvd.torch._optimizer import has_shards, steers_by_loss
from hvd.train._loop.micro_batches import Round, Rounds
from hvd.train._loop.replicas import Replicas
from hvd.train._store import (
    AllreduceParameterServer,
    ParameterServer,
    ShardedParameterServer,
    scale_gradients,
)


class Window:
    def __init__(
        self,
        optimizer: Optimizer,
        replicas: Replicas,
        rounds: Rounds,
        length: int,
        rate_factor: float,
        after_step: Callable[[], object],
    ) -> None:
        self._optimizer = optimizer
        self._store = replicas.store
        self._rounds = rounds
        self._length = length
        self._rate_factor = rate_factor
        self._after_step = after_step
        self._store.set_parameter_server(_Stepper(optimizer), replicas.devices or ["cpu"])
        self._dilution = _dilution(optimizer, rounds.cooperation.copies)
        self._filled = 0
        self._total = self._divisor = 0.0
        optimizer.zero_grad(set_to_none=True)
        for tables in rounds.cooperation.tables:
            tables.zero_grad()

    def add(self, round: Round) -> None:
        """Backpropagate the round, and step if it completes the window."""
        if not self._filled:
            self._total, self._divisor = 0.0, round.total * self._length
        self._filled += 1
        self._total += round.total
        if self._filled == self._length:
            self._correct()
        self._rounds.backward(round.turns, self._dilution / self._divisor)
        self._store.collect_gradients()
        if self._filled == self._length:
            self.flush()

    def flush(self) -> None:
        """Step on what there is, if anything."""
        if not self._filled:
            return
        self._correct()
        self._store.update_all_parameters()
        for tables in self._rounds.cooperation.tables:
            scale = _runtime.size() / self._dilution  # tables always average
            tables.step(learning_rate_factor=self._rate_factor, gradient_scale=scale)
        self._filled = 0
        self._after_step()

    def _correct(self) -> None:
        factor = self._divisor / self._total
        scale_gradients(self._optimizer, factor)
        self._rounds.cooperation.scale_gradients(factor)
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
def adapted(optimizer: Any, length: int, replicas: Replicas) -> Iterator[None]:
    """Have a DistributedOptimizer send nothing before a window's last pass."""
    if not _sharding.is_distributed(optimizer):
        yield
        return
    passes = optimizer.backward_passes_per_step
    # The mirrors' gradients are added only after backward.
    optimizer.set_backward_passes_per_step(sys.maxsize if replicas.devices else length)
    try:
        yield
    finally:
        optimizer.set_backward_passes_per_step(passes)


def _dilution(optimizer: Any, copies: int) -> int:
    """By what the reduction divides the sum of all ranks' gradients."""
    if not _sharding.is_distributed(optimizer) or optimizer.op == ops.Average:
        return _runtime.size()
    return copies if has_shards(optimizer) else 1  # a Sum counts a group's batch once


class _Stepper(ParameterServer):
    """Reduces the gradients over the ranks, and steps. The mirrors' have their weights already."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._server: ParameterServer | None = None
        if not _sharding.is_distributed(optimizer):
            is_sharded = _sharding.sharding_of(optimizer) is not None
            kind = ShardedParameterServer if is_sharded else AllreduceParameterServer
            self._server = kind(optimizer)

    def update(self, mirrors: int) -> None:
        if self._server is not None:
            self._server.update(1)
        else:
            self._optimizer.step()
            self._optimizer.zero_grad(set_to_none=True)
