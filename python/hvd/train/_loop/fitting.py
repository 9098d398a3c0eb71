"""`fit`: the outer loop."""

import logging
import os
from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._collectives import all_or_none
from hvd._common import ops
from hvd.train import _checkpoint
from hvd.train._history import EpochResult
from hvd.train._loop import alignment, data
from hvd.train._loop.accumulation import check_optimizer
from hvd.train._loop.epoch import check_reporting
from hvd.train._loop.replicas import LossFunction
from hvd.train._loop.run import FitOptions, Run
from hvd.train._loop.schedule import Given, Schedule
from hvd.train._store import Device, device_list


def fit(
    model: nn.Module,
    optimizer: Optimizer,
    batches: data.Source,
    loss_fn: LossFunction,
    *,
    epochs: int,
    validation_batches: data.Source | None = None,
    validate_every: int = 1,
    smoothing: float = 1.0,
    schedule: Given = None,
    schedule_every: str = "epoch",
    patience: int | None = None,
    keep_best: bool = False,
    average_from: int | None = None,
    accumulate: int = 1,
    devices: Iterable[Device] | None = None,
    checkpoint: _checkpoint.PathLike | None = None,
    callback: Callable[[EpochResult], object] | None = None,
    logger: logging.Logger | None = None,
    progress: bool = True,
) -> list[EpochResult]:
    """Train for up to `epochs` calls of `one_epoch`, and return the learning curve.

    It starts from rank 0's model and optimizer, or from `checkpoint` if that folder holds one, and
    saves there after every epoch. Training stops early after `patience` validations without a new
    lowest loss, when a `schedule(epoch, loss)` gives 0, or when `callback(result)` returns True on
    some rank. The model ends with its best weights if `keep_best`, or with their mean over the
    epochs since `average_from`; given both, with whichever validates better.

    docs/training.md describes every argument.
    """
    with all_or_none("fit") as same:
        check_optimizer("fit", optimizer)
        check_reporting("fit", callback, logger)
        run = Run(
            model,
            optimizer,
            loss_fn,
            data.Data("batches", batches),
            None
            if validation_batches is None
            else data.Data("validation_batches", validation_batches),
            Schedule(schedule, schedule_every, optimizer),
            FitOptions(
                epochs, validate_every, smoothing, patience, keep_best, average_from, accumulate
            ),
            None if devices is None else device_list("fit", devices),
            None if checkpoint is None else os.fspath(checkpoint),
            logger,
        )
        same |= vars(run.plan) | run.features()
    run.start()
    calls_back = _collectives.allreduce(int(callback is not None), name="fit.callback", op=ops.Max)
    while (factor := run.next_factor()) > 0:
        result = run.epoch(factor, progress and _runtime.rank() == 0)
        stops = callback is not None and _is_true(callback(result))
        if calls_back:  # perhaps on rank 0 alone
            alignment.align("fit", model, optimizer)
        run.save()
        if _collectives.allreduce(int(stops), name="fit.stop", op=ops.Max):
            break
    run.finish()
    return run.history.curve


def _is_true(answer: object) -> bool:
    """True, or a comparison's by NumPy or torch. Not what a logging call happens to return."""
    if isinstance(answer, Tensor | np.ndarray | np.generic):
        answer = answer.squeeze().tolist()
    return answer is True
