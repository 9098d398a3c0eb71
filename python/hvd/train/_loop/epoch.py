"""One pass over the data, to train or to validate."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._collectives import all_or_none
from hvd._common import explain
from hvd.parallel._base import check_rate, whole_number
from hvd.torch import _join_context, broadcast_parameters
from hvd.train._loop import accumulation, alignment
from hvd.train._loop.micro_batches import MicroBatches
from hvd.train._loop.replicas import LossFunction, Replicas
from hvd.train._loop.termination import Terminated
from hvd.train._loop.triggers import Triggers
from hvd.train._store import Device

Callback = Callable[[int, float], object]


def one_epoch(
    model: nn.Module,
    optimizer: Optimizer,
    batches: Iterable[Any],
    loss_fn: LossFunction,
    *,
    epoch: int = 0,
    learning_rate_factor: float = 1.0,
    accumulate: int = 1,
    devices: Iterable[Device] | None = None,
    callback: Callback | None = None,
    logger: logging.Logger | None = None,
) -> float:
    """Train on every rank's own `batches`, and return the mean loss over all their examples.

    Ranks may have any number of batches, of any sizes, or none. Each step equals that of one
    process on the joined batch: one batch from each device of each rank, `accumulate` times over.
    The epoch's last step may have fewer. The result is the same on all ranks, and NaN if there
    were no examples.

    - `optimizer`: a plain one is reduced at the step, and skips a parameter that no rank used. A
      `DistributedOptimizer` is reduced during backward, and counts a missing gradient as zeros.
    - `loss_fn(model, batch)`: returns `(mean loss, example count)`. A count of 0 adds no gradient.
    - `learning_rate_factor`: multiplies the rates of all groups and tables, for this epoch alone.
    - `devices`: run a replica on each, and move batches there. `"cpu"` may be listed repeatedly.
    - `callback`: called on every rank at the end, with `(epoch, loss)`.
    - `logger`: rank 0 writes the loss and the examples per second to it.

    All ranks start from rank 0's optimizer, the parameters that it trains, and the buffers. Other
    parameters are never overwritten: if they differ between ranks, it raises ValueError. At the
    end, all get the buffers of the first device of the rank that saw the most examples, and the
    modules' train and eval modes are put back.
    """
    operation = "one_epoch"
    with all_or_none(operation):
        check_reporting(operation, callback, logger)
    start = time.perf_counter()
    arguments = learning_rate_factor, accumulate, devices
    with training(operation, model, optimizer, batches, loss_fn, *arguments, aligned=False) as run:
        for _ in run.steps:
            pass
    return report("training", run.micro_batches, epoch, start, callback, logger)


def validation_one_epoch(
    model: nn.Module,
    batches: Iterable[Any],
    loss_fn: LossFunction,
    *,
    epoch: int = 0,
    devices: Iterable[Device] | None = None,
    callback: Callback | None = None,
    logger: logging.Logger | None = None,
) -> float:
    """Return the mean loss over all ranks' examples, in eval mode and without gradients.

    The arguments are `one_epoch`'s. To average another metric, such as accuracy, return it from
    `loss_fn`. It raises ValueError if the ranks' parameters differ.
    """
    operation = "validation_one_epoch"
    with all_or_none(operation):
        check_reporting(operation, callback, logger)
    start = time.perf_counter()
    micro_batches = evaluate(operation, model, batches, loss_fn, devices, aligned=False)
    return report("validation", micro_batches, epoch, start, callback, logger)


def standing_in() -> bool:
    """Within a `loss_fn`, return whether the batch is a dummy, which metrics should leave out.

    If the model has `SyncBatchNorm` or sharded tables, a rank that has run out of batches still
    takes part in their collectives. It uses a copy of its first batch, or of another rank's, which
    must then pickle. The dummy changes no gradient, row or statistic.
    """
    return _join_context.current.absent


def check_reporting(operation: str, callback: Any, logger: Any) -> None:
    """These are first used after an epoch, which would be a late time to fail."""
    if callback is not None and not callable(callback):
        raise TypeError(explain(operation, f"callback is {callback!r}. Pass a function, or None."))
    if logger is not None and not callable(getattr(logger, "info", None)):
        raise TypeError(
            explain(operation, f"logger is {logger!r}. Pass a logging.Logger, or None.")
        )


class TrainingPass(NamedTuple):
    replicas: Replicas
    micro_batches: MicroBatches
    steps: Iterator[None]  # trains, and pauses after each step but a short one that ends the epoch
    without_factor: Callable[[], AbstractContextManager[None]]  # the optimizer has its own rates


@contextmanager
def training(
    operation: str,
    model: nn.Module,
    optimizer: Optimizer,
    batches: Iterable[Any],
    loss_fn: LossFunction,
    factor: float,
    accumulate: int,
    devices: Iterable[Device] | None,
    after_step: Callable[[], object] = lambda: None,
    triggers: Triggers | None = None,
    *,
    aligned: bool = True,
) -> Iterator[TrainingPass]:
    """`aligned` says that the caller has given all ranks the same model."""
    with ExitStack() as stack:
        with all_or_none(operation) as same:
            accumulation.check_optimizer(operation, optimizer)
            whole_number(operation, "accumulate", accumulate)
            check_rate(operation, "learning_rate_factor", factor)
            replicas = stack.enter_context(closing(Replicas(operation, model, loss_fn, devices)))
            stack.enter_context(_in_mode(model, training=True))
            micro_batches = MicroBatches(operation, replicas, batches, triggers or Triggers())
            same |= {"accumulate": accumulate, "learning_rate_factor": factor}
        if not aligned:
            alignment.require_alike(operation, alignment.untrained(model, optimizer))
            alignment.align(operation, model, optimizer)
        stack.enter_context(torch.enable_grad())
        groups = [] if factor == 1 else list(optimizer.param_groups)
        rates = [group["lr"] for group in groups]
        stack.enter_context(_at_rates(groups, [rate * factor for rate in rates]))
        stack.enter_context(accumulation.adapted(optimizer, accumulate, replicas))
        accumulator = accumulation.Accumulator(
            optimizer, replicas, micro_batches, accumulate, factor, after_step
        )
        steps = _steps(operation, model, micro_batches, accumulator)
        yield TrainingPass(replicas, micro_batches, steps, lambda: _at_rates(groups, rates))
    unite_buffers(operation, model, micro_batches.own_count)


def _steps(
    operation: str,
    model: nn.Module,
    micro_batches: MicroBatches,
    accumulator: accumulation.Accumulator,
) -> Iterator[None]:
    lazy = {name: param for name, param in model.named_parameters() if is_lazy(param)}
    for micro_batch in micro_batches:
        if lazy:  # each rank has just drawn their values
            alignment.require_alike(operation, lazy)
            lazy = {}
        if accumulator.add(micro_batch):
            yield
    accumulator.flush()


def evaluate(
    operation: str,
    model: nn.Module,
    batches: Iterable[Any],
    loss_fn: LossFunction,
    devices: Iterable[Device] | None,
    training: bool = False,
    triggers: Triggers | None = None,
    *,
    aligned: bool = True,
) -> MicroBatches:
    """Run every batch forward. With `training`, that updates the model's statistics."""
    triggers = triggers or Triggers()
    with ExitStack() as stack:
        with all_or_none(operation):
            replicas = stack.enter_context(closing(Replicas(operation, model, loss_fn, devices)))
            stack.enter_context(_in_mode(model, training=training))
            micro_batches = MicroBatches(operation, replicas, batches, triggers)
        if not aligned:
            alignment.require_alike(operation, dict(model.named_parameters()))
        stack.enter_context(torch.no_grad())
        for _ in micro_batches:
            if triggers.ends:
                raise Terminated
    if training:
        unite_buffers(operation, model, micro_batches.own_count)
    return micro_batches


def report(
    kind: str,
    micro_batches: MicroBatches,
    epoch: int,
    start: float,
    callback: Callback | None,
    logger: logging.Logger | None,
) -> float:
    loss = micro_batches.mean_loss()
    if logger is not None and _runtime.rank() == 0:
        examples = micro_batches.examples - micro_batches.earlier_examples
        rate = examples / (time.perf_counter() - start)
        logger.info(
            f"epoch {epoch}: {kind} loss {loss:.6g} on {micro_batches.examples:.15g} examples, "
            f"{rate:.0f} a second"
        )
    if callback is not None:
        callback(epoch, loss)
    return loss


@contextmanager
def _in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """A model that is training already keeps the parts that were put in eval mode."""
    modes = [(module, module.training) for module in model.modules()]
    if not (training and model.training):
        model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def _at_rates(groups: list[dict[str, Any]], rates: list[Any]) -> Iterator[None]:
    before = [group["lr"] for group in groups]
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    try:
        yield
    finally:
        for group, rate in zip(groups, before, strict=True):
            group["lr"] = rate


def unite_buffers(operation: str, model: nn.Module, own_count: float) -> None:
    """Give all ranks the statistics of the one that saw the most examples."""
    buffers = {f"{operation}.{k}": v for k, v in alignment.saved_buffers(model).items()}
    if buffers:
        counts = _collectives.allgather(np.array([own_count]), f"{operation}.counts")
        broadcast_parameters(buffers, int(counts.argmax()))
