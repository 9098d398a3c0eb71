"""`fit`: the outer loop."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext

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
from hvd.train._loop.options import FitOptions
from hvd.train._loop.replicas import LossFunction
from hvd.train._loop.run import Run
from hvd.train._loop.run_epoch import run_epoch
from hvd.train._loop.schedule import Given, Schedule
from hvd.train._loop.triggers import Triggers
from hvd.train._store import Device, device_list


def fit(
    model: nn.Module,
    optimizer: Optimizer,
    batches: data.Source,
    loss_fn: LossFunction,
    *,
    epochs: int | None = None,
    max_steps: int | None = None,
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
    save_every_steps: int | None = None,
    save_every_minutes: float | None = None,
    keep_last: int | None = None,
    callback: Callable[[EpochResult], object] | None = None,
    logger: logging.Logger | None = None,
    progress: bool = True,
) -> list[EpochResult]:
    """Train for up to `epochs` epochs or `max_steps` steps, and return the learning curve.

    It starts from rank 0's model and optimizer, or from `checkpoint` if that folder holds one. It
    saves there after every epoch, at `max_steps`, as often as `save_every_steps` and
    `save_every_minutes` say, and at SIGTERM, of which all ranks then die. `keep_last` keeps so many
    checkpoints, in subfolders.

    Training stops early after `patience` validations without a new lowest loss, when a
    `schedule(epoch, loss)` gives 0, or when `callback(result)` returns True on some rank. The model
    ends with its best weights if `keep_best`, or with their mean over the epochs since
    `average_from`; given both, with whichever validates better.

    docs/training.md describes every argument.
    """
    with all_or_none("fit") as same:
        check_optimizer("fit", optimizer)
        check_reporting("fit", callback, logger)
        plan = FitOptions(
            epochs,
            max_steps,
            validate_every,
            smoothing,
            patience,
            keep_best,
            average_from,
            accumulate,
            save_every_steps,
            save_every_minutes,
            keep_last,
        )
        triggers = Triggers(save_every_steps, save_every_minutes)
        run = Run(
            model,
            optimizer,
            loss_fn,
            data.Data("batches", batches, triggers.termination),
            None
            if validation_batches is None
            else data.Data("validation_batches", validation_batches, triggers.termination),
            Schedule(schedule, schedule_every, optimizer),
            plan,
            triggers,
            None if devices is None else device_list("fit", devices),
            None if checkpoint is None else os.fspath(checkpoint),
            logger,
        )
        same |= vars(run.plan) | run.features()
    with nullcontext() if checkpoint is None else triggers.termination.deferred():
        run.start()
        _run_epochs(run, callback, progress and _runtime.rank() == 0)
        run.finish()
    return run.history.curve


def _run_epochs(run: Run, callback: Callable[[EpochResult], object] | None, shown: bool) -> None:
    calls_back = _collectives.allreduce(int(callback is not None), name="fit.callback", op=ops.Max)
    while (factor := run.next_factor()) > 0:
        result = run_epoch(run, factor, shown)
        if run.is_cut_short:
            return  # the callback has its turn when a later call finishes the epoch
        stops = callback is not None and _is_true(callback(result))
        if calls_back:  # perhaps on rank 0 alone
            alignment.align("fit", run.model, run.optimizer)
        run.save()
        run.triggers.termination.end_if_signalled()
        if _collectives.allreduce(int(stops), name="fit.stop", op=ops.Max):
            return


def _is_true(answer: object) -> bool:
    """True, or a comparison's by NumPy or torch. Not what a logging call happens to return."""
    if isinstance(answer, Tensor | np.ndarray | np.generic):
        answer = answer.squeeze().tolist()
    return answer is True
