"""The state of one call of `fit`: how it starts, is saved and resumed, and ends."""

import logging
import math
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._storage import Unfit
from hvd.torch import broadcast_parameters
from hvd.torch._sharding import parameters_of
from hvd.train import _checkpoint
from hvd.train._checkpoint import randomness
from hvd.train._history import EpochResult, History
from hvd.train._loop import alignment, snapshots
from hvd.train._loop.data import Data
from hvd.train._loop.epoch import evaluate, report, unite_buffers
from hvd.train._loop.options import FitOptions
from hvd.train._loop.position import Position, Unfinished
from hvd.train._loop.replicas import LossFunction, Replicas
from hvd.train._loop.schedule import Schedule
from hvd.train._loop.switches import Switches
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
        return 0.0 if self.is_at_limit() else self.schedule.factor(epoch, self.history.smoothed)

    def save(self, unfinished: Unfinished | None = None, position: Position | None = None) -> None:
        if self.path is None or self.is_cut_short:
            return
        state = None if _runtime.rank() else self._state(unfinished)  # rank 0's stands for all
        own = {"lasting": self.lasting} | (position or {})
        arguments = state, self.copies, self.generators(), own
        _checkpoint.save("fit", self.path, self.model, self.optimizer, *arguments)
        if self.plan.keep_last is not None:
            _checkpoint.keep("fit", Path(self.path), self.steps, self.plan.keep_last)
        self.triggers.restart_clock()

    def finish(self) -> None:
        """Leave the model with the weights that were asked for. The checkpoint keeps the last."""
        if self.unfinished:  # this call has not gone on with it
            self.is_cut_short = True
            self.unite_saved_buffers()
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
            generators=self.generators(),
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
            warn(f"{path} is from a release that counted no steps, so max_steps counts from here.")
        if state.get("unfinished"):
            self.unfinished = Unfinished(**state["unfinished"])
        epoch = len(self.history.curve)
        self._restore_lasting(epoch)
        if self.logger is not None and _runtime.rank() == 0:
            self.logger.info(f"resuming from {path} at epoch {epoch}, after {self.steps} steps")

    def note_lasting(self) -> None:
        self.lasting = [data.lasting() for data in self.sources()]

    def _restore_lasting(self, epoch: int) -> None:
        """This leaves `position` empty, unless it is within an epoch."""
        saved = self.position.pop("lasting", None) if self.position else None
        with randomness.preserved(self.generators()):
            for data, lasting in zip(self.sources(), saved or [], strict=False):
                data.restore(lasting)
            for data in self.sources() if saved is None else []:
                data.assume_workers(running=epoch > 0)
        self.note_lasting()

    def is_at_limit(self) -> bool:
        return self.plan.max_steps is not None and self.steps >= self.plan.max_steps

    def unite_saved_buffers(self) -> None:
        """Within an epoch each rank has its own, and so has a checkpoint from there."""
        unite_buffers(
            "fit", self.model, self.position["pass"]["own_count"] if self.position else 0.0
        )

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
        with snapshots.measuring_afresh(norms), randomness.preserved(self.generators()):
            batches = self.training.of_epoch(epoch)
            evaluate("fit", self.model, batches, self.loss_fn, self.devices, True, self.triggers)
        self.copies["average"] = self.copies["average"] | snapshots.buffers(self.model)
        snapshots.restore(self.model, last)
        self.save()

    def _beats_best(self, epoch: int) -> bool:
        loss, best = self.validate(epoch), self.history.best
        to_beat = best and best.validation_loss
        return loss is not None and to_beat is not None and loss < to_beat

    def validate(self, epoch: int) -> float | None:
        if self.validation is None:
            return None
        start, batches = time.perf_counter(), self.validation.of_epoch(epoch)
        micro_batches = evaluate(
            "fit", self.model, batches, self.loss_fn, self.devices, triggers=self.triggers
        )
        self.validation.state.find(batches)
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

    def generators(self) -> list[torch.Generator]:
        return [generator for data in self.sources() for generator in data.generators()]

    def sources(self) -> list[Data]:
        return list(filter(None, (self.training, self.validation)))


def warn(problem: str) -> None:
    if _runtime.rank() == 0:
        warnings.warn(explain("fit", problem), stacklevel=1)
