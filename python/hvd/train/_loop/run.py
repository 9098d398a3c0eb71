"""The state of one call of `fit`, and the steps that it takes."""

import logging
import math
import time
import warnings
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._common import explain, ops
from hvd._storage import Unfit
from hvd.torch import broadcast_parameters
from hvd.torch._sharding import parameters_of
from hvd.train import _checkpoint
from hvd.train._checkpoint import randomness
from hvd.train._history import EpochResult, History
from hvd.train._loop import alignment, snapshots
from hvd.train._loop.data import Data, length
from hvd.train._loop.epoch import TrainingPass, evaluate, report, training, unite_buffers
from hvd.train._loop.options import FitOptions
from hvd.train._loop.position import Opening, Position, Unfinished, open_epoch, reopen_epoch
from hvd.train._loop.progress import Progress
from hvd.train._loop.reading import Reading
from hvd.train._loop.replicas import LossFunction, Replicas
from hvd.train._loop.schedule import Schedule
from hvd.train._loop.switches import Switches
from hvd.train._loop.termination import Terminated
from hvd.train._loop.triggers import Triggers
from hvd.train._store import Device

_NEWER_KEYS = {"switches", "steps", "unfinished"}  # of the state, which older checkpoints lack


@dataclass
class Run:
    model: nn.Module
    optimizer: Optimizer
    loss_fn: LossFunction
    training: Data
    validation: Data | None
    schedule: Schedule
    plan: FitOptions
    triggers: Triggers
    devices: list[Device] | None
    path: str | None
    logger: logging.Logger | None
    history: History = field(default_factory=History)
    copies: _checkpoint.Copies = field(default_factory=dict)  # "best" and "average"
    samples: int = 0  # in the average
    steps: int = 0  # of the optimizer, in all calls that have led here
    unfinished: Unfinished | None = None  # the epoch within which the loaded checkpoint was saved
    position: Position | None = None  # this rank's within it
    lasting: list[Any] = field(default_factory=list)  # of each source, after the last whole pass
    is_cut_short: bool = False  # this call ends within an epoch, and has saved for the last time
    switches: Switches = field(init=False)
    switched: dict[str, bool] = field(default_factory=dict)  # before the epoch set its own modes

    def __post_init__(self) -> None:
        Replicas("fit", self.model, self.loss_fn, self.devices)  # raises if it cannot be made
        self.switches = Switches(self.model)
        if self.path is None:
            self.plan.require_no_saving()
        needs = {
            "patience": self.plan.patience,
            "keep_best": self.plan.keep_best,
            "ReduceLROnPlateau": self.schedule.needs_loss,
        }
        for name, is_used in needs.items():
            if is_used and self.validation is None:
                problem = f"{name} needs a validation loss. Pass validation_batches."
                raise ValueError(explain("fit", problem))

    def features(self) -> dict[str, object]:
        """What, beside the plan, decides which collectives a rank runs."""
        return {
            "`validation_batches is None`": self.validation is None,
            "`checkpoint is None`": self.path is None,
            "the kind of schedule": self.schedule.kind or self.schedule.is_function,
        }

    def start(self) -> None:
        if self.path is None or not _checkpoint.prepare("fit", self.path, self._state()):
            self._broadcast()
        else:
            self._resume(self.path)
        self.triggers.restart_clock()

    def next_factor(self) -> float:
        """The next epoch's learning-rate factor; 0 or less if there is to be none."""
        epoch, plan = len(self.history.curve), self.plan
        if plan.epochs is not None and epoch >= plan.epochs:
            return 0.0
        if self.history.stale >= (plan.patience or math.inf):
            return 0.0
        if self.unfinished:
            return self.unfinished.factor
        return 0.0 if self._is_at_limit() else self.schedule.factor(epoch, self.history.smoothed)

    def epoch(self, factor: float, shows_progress: bool) -> EpochResult:
        """One that is cut short is saved first, so that a later call knows nothing of the rest."""
        epoch, plan = len(self.history.curve), self.plan
        self.switched = self.switches.changes()
        with closing(Progress(epoch, shows_progress)) as progress:
            if self.unfinished and (self.unfinished.is_trained or self._is_at_limit()):
                self._unite_saved_buffers()
                done = self.unfinished
            else:
                done = self._train(epoch, factor, progress)
            self.is_cut_short = not done.is_trained
            self.switched = self.switches.changes()
            self._note_lasting()
            loss = self._validate_or_save(epoch, done) if epoch % plan.validate_every == 0 else None
            smoothed = None if loss is None else self.history.smooth(loss, float(plan.smoothing))
            result = EpochResult(epoch, done.training_loss, loss, smoothed, done.learning_rate)
            progress.show(result)
        self._note_lasting()
        self.unfinished = self.position = None
        self.history.add(result)
        if not self.is_cut_short:
            self.schedule.after_epoch(smoothed)
        if plan.keep_best and self.history.best is result:
            self.copies["best"] = snapshots.take(self.model)
        if plan.average_from is not None and epoch >= plan.average_from:
            mean = self.copies.get("average", {})
            self.copies["average"] = snapshots.averaged(mean, self.samples, self.model)
            self.samples += 1
        return result

    def save(self, unfinished: Unfinished | None = None, position: Position | None = None) -> None:
        if self.path is None or self.is_cut_short:
            return
        state = None if _runtime.rank() else self._state(unfinished)  # rank 0's stands for all
        own = {"lasting": self.lasting} | (position or {})
        arguments = state, self.copies, self._generators(), own
        _checkpoint.save("fit", self.path, self.model, self.optimizer, *arguments)
        if self.plan.keep_last is not None:
            _checkpoint.keep("fit", Path(self.path), self.steps, self.plan.keep_last)
        self.triggers.restart_clock()

    def finish(self) -> None:
        """Leave the model with the weights that were asked for. The checkpoint keeps the last."""
        if self.unfinished:  # this call has not gone on with it
            self.is_cut_short = True
            self._unite_saved_buffers()
        best = self.copies.get("best") if self.plan.keep_best else None
        if self.plan.average_from is not None and self.samples:
            epoch = len(self.history.curve)
            self._measure_average(epoch)
            snapshots.restore(self.model, self.copies["average"])
            if best is None or self._beats_best(epoch):
                return
        if best is not None:
            snapshots.restore(self.model, best)

    def _resume(self, path: str) -> None:
        state, self.copies, self.position = _checkpoint.load(
            "fit",
            path,
            self.model,
            self.optimizer,
            generators=self._generators(),
            resumes=self._check_resumable,
        )
        saved = self.model.state_dict().keys()
        unsaved = {name: buffer for name, buffer in self.model.named_buffers() if name not in saved}
        broadcast_parameters(unsaved, 0)
        for point in state["curve"]:
            self.history.add(EpochResult(**point))
        self.schedule.restore(state["scheduler"])
        self.samples = state["averaged"]
        self.switches.restore(state.get("switches", {}))
        self.steps = state.get("steps", 0)
        if "steps" not in state and self.plan.max_steps is not None:
            _warn(f"{path} is from a release that counted no steps, so max_steps counts from here.")
        if state.get("unfinished"):
            self.unfinished = Unfinished(**state["unfinished"])
        epoch = len(self.history.curve)
        self._restore_lasting(epoch)
        if self.logger is not None and _runtime.rank() == 0:
            self.logger.info(f"resuming from {path} at epoch {epoch}, after {self.steps} steps")

    def _note_lasting(self) -> None:
        self.lasting = [data.lasting() for data in self._sources()]

    def _restore_lasting(self, epoch: int) -> None:
        """This leaves `position` empty, unless it is within an epoch."""
        saved = self.position.pop("lasting", None) if self.position else None
        with randomness.preserved(self._generators()):
            for data, lasting in zip(self._sources(), saved or [], strict=False):
                data.restore(lasting)
            for data in self._sources() if saved is None else []:
                data.assume_workers(running=epoch > 0)
        self._note_lasting()

    def _train(self, epoch: int, factor: float, progress: Progress) -> Unfinished:
        """Up to the epoch's end, or to max_steps."""
        start, random = time.perf_counter(), randomness.capture(self._generators())
        rate = self.optimizer.param_groups[0].get("lr")
        rate = None if rate is None else float(rate) * factor
        batches, opening, saved = self._open(epoch)
        if saved and self.unfinished:
            rate = self.unfinished.learning_rate
        done = Unfinished(factor, rate, math.nan, is_trained=True)
        reading = Reading(batches, self.path is not None, saved.get("draws", {}))
        with training(
            "fit",
            self.model,
            self.optimizer,
            progress.counting(reading, opening["length"]),
            self.loss_fn,
            factor,
            self.plan.accumulate,
            self.devices,
            self._after_step,
            self.triggers,
        ) as run:
            switches = Switches(self.model)  # a step hook or the loss function may set them too
            if saved:
                switches.restore(saved.get("switches", {}))
                run.micro_batches.skip_to(saved["pass"])
                randomness.restore(random, self._generators())
                self._compare_next(reading, saved, epoch)
            for _ in run.steps:
                if not self._goes_on(run, reading, switches, done, opening):
                    done = done._replace(is_trained=False)
                    break
        if self.plan.epochs is None and not run.micro_batches.examples:
            problem = (
                f"epoch {epoch} has no examples, so max_steps={self.plan.max_steps} might never "
                "be reached. Pass batches that can be read once an epoch, or epochs too."
            )
            raise ValueError(explain("fit", problem))
        loss = report("training", run.micro_batches, epoch, start, None, self.logger)
        return done._replace(training_loss=loss)

    def _open(self, epoch: int) -> tuple[Iterable[Any], Opening, Position]:
        """The epoch's batches, and the place within them to go on from, which may be empty."""
        if self.position:
            opening = self.position["opening"]
            batches = reopen_epoch(self.training, epoch, opening)
            differs = int(length(batches) != opening["length"])
            if not _collectives.allreduce(differs, name="fit.lengths", op=ops.Max):
                return batches, opening, self.position
        if self.unfinished:
            _warn(
                f"{self.path} was saved within epoch {epoch} with another number of "
                f"{'batches' if self.position else 'ranks'}, so its place in the data is lost. The "
                f"epoch starts again, with the weights after {self.steps} steps."
            )
        return *open_epoch(self.training, epoch), {}

    def _compare_next(self, reading: Reading, saved: Position, epoch: int) -> None:
        """Not the skipped batches, whose augmentation may differ and does not matter."""
        own = reading.peek()
        differs = _collectives.allgather_object(saved.get("next", own) != own, "fit.next")
        if any(differs):
            _warn(
                f"{self.path} was saved within epoch {epoch}, but rank {differs.index(True)}'s "
                "next batch is not what it was then. The run goes on, but differs from an "
                "uninterrupted one, and this epoch may repeat or miss examples. Keep the data as "
                "it was, and give it a generator of its own that set_epoch seeds."
            )

    def _after_step(self) -> None:
        self.steps += 1
        self.schedule.after_step()

    def _goes_on(
        self,
        run: TrainingPass,
        reading: Reading,
        switches: Switches,
        done: Unfinished,
        opening: Opening,
    ) -> bool:
        """Between two steps: save if that is due, and say whether the pass is to go on."""
        is_last = self._is_at_limit()
        if not is_last and not self.triggers.is_due(self.steps):
            return True
        position: Position = {
            "opening": opening,
            "pass": run.micro_batches.state(),
            "draws": reading.draws(),
            "switches": switches.changes(),
        }
        # The next batch is read now, in the state that it would be read in after the save.
        before = randomness.capture(self._generators())
        position["next"] = reading.peek()
        has_next = int(position["next"] is not None)
        if is_last and not _collectives.allreduce(has_next, name="fit.left", op=ops.Max):
            return True  # to the epoch's proper end, which takes no step
        after = randomness.capture(self._generators())
        randomness.restore(before, self._generators())
        done = done._replace(training_loss=run.micro_batches.mean_loss(), is_trained=False)
        with run.without_factor():
            self.save(done, position)
        if self.triggers.ends:
            raise Terminated
        if not is_last:
            randomness.restore(after, self._generators())
        return not is_last

    def _is_at_limit(self) -> bool:
        return self.plan.max_steps is not None and self.steps >= self.plan.max_steps

    def _unite_saved_buffers(self) -> None:
        """Within an epoch each rank has its own, and so has a checkpoint from there."""
        unite_buffers(
            "fit", self.model, self.position["pass"]["own_count"] if self.position else 0.0
        )

    def _validate_or_save(self, epoch: int, done: Unfinished) -> float | None:
        """A validation may outlast the time that SIGTERM leaves, so it is dropped and repeated."""
        random = randomness.capture(self._generators())
        try:
            return self._validate(epoch)
        except Terminated:
            randomness.restore(random, self._generators())
            self.save(done)
            raise

    def _broadcast(self) -> None:
        """Rank 0's whole model. A lazy one has no values yet, and is compared when it gets them."""
        tensors = [*self.model.parameters(), *self.model.buffers(), *parameters_of(self.optimizer)]
        _collectives.broadcast_global_variables(0, [each for each in tensors if not is_lazy(each)])
        alignment.align("fit", self.model, self.optimizer)

    def _measure_average(self, epoch: int) -> None:
        """Add to the average the statistics that its weights give, in the checkpoint too."""
        norms = snapshots.tracking_norms(self.model)
        if not norms or self.copies["average"].keys() >= snapshots.buffers(self.model).keys():
            return  # or an earlier call has
        last = snapshots.take(self.model)
        snapshots.restore(self.model, self.copies["average"])
        with snapshots.measuring_afresh(norms), randomness.preserved(self._generators()):
            batches = self.training.of_epoch(epoch)
            evaluate("fit", self.model, batches, self.loss_fn, self.devices, True, self.triggers)
        self.copies["average"] = self.copies["average"] | snapshots.buffers(self.model)
        snapshots.restore(self.model, last)
        self.save()

    def _beats_best(self, epoch: int) -> bool:
        loss, best = self._validate(epoch), self.history.best
        to_beat = best and best.validation_loss
        return loss is not None and to_beat is not None and loss < to_beat

    def _validate(self, epoch: int) -> float | None:
        if self.validation is None:
            return None
        start, batches = time.perf_counter(), self.validation.of_epoch(epoch)
        micro_batches = evaluate(
            "fit", self.model, batches, self.loss_fn, self.devices, triggers=self.triggers
        )
        return report("validation", micro_batches, epoch, start, None, self.logger)

    def _state(self, unfinished: Unfinished | None = None) -> dict[str, Any]:
        return {
            "curve": [result._asdict() for result in self.history.curve],
            "scheduler_class": self.schedule.kind,
            "scheduler": self.schedule.state(),
            "averaged": self.samples,
            "switches": self.switched if unfinished else self.switches.changes(),
            "steps": self.steps,
            "unfinished": unfinished and unfinished._asdict(),
        }

    def _check_resumable(self, state: Any) -> None:
        if not isinstance(state, dict) or self._state().keys() - state - _NEWER_KEYS:
            raise Unfit("fit did not write it. Use load_checkpoint, and give fit another folder.")
        if (saved := state["scheduler_class"]) != self.schedule.kind:
            raise Unfit(
                f"it was saved with the scheduler {saved}, not {self.schedule.kind}. Pass the same "
                "kind, or use load_checkpoint and give fit another folder."
            )

    def _generators(self) -> list[torch.Generator]:
        return [generator for data in self._sources() for generator in data.generators()]

    def _sources(self) -> list[Data]:
        return list(filter(None, (self.training, self.validation)))


def _warn(problem: str) -> None:
    if _runtime.rank() == 0:
        warnings.warn(explain("fit", problem), stacklevel=1)
