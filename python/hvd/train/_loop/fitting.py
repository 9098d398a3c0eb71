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

    Every rank calls it, with its own batches. All start from rank 0's model and optimizer, or from
    `checkpoint` if that folder holds one. `loss_fn`, `accumulate`, `devices` and `logger` are as in
    `one_epoch`.

    - `batches`, `validation_batches`: a `DataLoader`, a list, or a function from the epoch to its
      batches. `set_epoch` is called on every sampler and data set within. On resuming, a function
      may be called again for an earlier epoch, to give its loader's generators their state.
    - `epochs`, `max_steps`: pass either or both. They count from the start of the run, across
      resumes, and steps are the optimizer's. An epoch that `max_steps` cuts short is saved first.
      It is then validated, ends the curve and counts for `keep_best` and `average_from`, but
      `callback` and a scheduler that steps by epoch wait for the call that finishes it.
    - `validate_every`: validate the epochs whose number, from 0, is a multiple of this.
    - `smoothing`: the weight of the newest validation loss in the smoothed loss, which `schedule`,
      `patience` and `keep_best` use.
    - `schedule`: a torch scheduler, `ReduceLROnPlateau` included. Or a function of `(epoch,
      smoothed loss or None)` that returns the epoch's `learning_rate_factor`; 0 stops training.
    - `schedule_every`: whether a torch scheduler steps after each `"epoch"` or each `"step"`.
    - `patience`: stop after this many validations in a row without a new lowest loss.
    - `keep_best`: end with the weights that had the lowest loss.
    - `average_from`: end with the mean of the weights after this epoch and each later one, with
      BatchNorm's statistics measured again. With `keep_best`, whichever validates better is kept.
    - `checkpoint`: a folder to resume from. It is saved after every epoch, at `max_steps`, and at
      SIGTERM, of which the ranks then die. SIGTERM is left alone outside the main thread, or if the
      script ignores it. `worker_init_fn` is wrapped meanwhile, so that workers outlast the signal.
    - `save_every_steps`: also save after each step whose number is a multiple of this.
    - `save_every_minutes`: also save after the first step that comes this long after the last save.
    - `keep_last`: keep this many checkpoints, the newest included, in subfolders named by step.
    - `callback`: called on every rank with each finished epoch's `EpochResult`. Then all ranks get
      rank 0's trained parameters, buffers and optimizer. If it returns True on any rank, `fit`
      saves and returns. The checkpoint has the parameter groups that it added, and what it froze,
      thawed or put in eval mode.
    - `progress`: show a bar on rank 0's standard error.

    It raises `CheckpointError` if the checkpoint is of another model, optimizer or kind of
    scheduler, or if `fit` did not write it, and ValueError if the batches end before the saved
    place.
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
        is_saved = checkpoint is not None
        run = Run(
            model,
            optimizer,
            loss_fn,
            data.Data("batches", batches, triggers.termination, is_saved),
            None
            if validation_batches is None
            else data.Data(
                "validation_batches", validation_batches, triggers.termination, is_saved
            ),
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
        run.note_lasting()  # the callback too may have drawn from the data's generators
        run.save()
        run.triggers.termination.end_if_signalled()
        if _collectives.allreduce(int(stops), name="fit.stop", op=ops.Max):
            return


def _is_true(answer: object) -> bool:
    """True, or a comparison's by NumPy or torch. Not what a logging call happens to return."""
    if isinstance(answer, Tensor | np.ndarray | np.generic):
        answer = answer.squeeze().tolist()
    return answer is True
