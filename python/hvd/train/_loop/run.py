"""The state of one call of `fit`, and the steps that it takes."""

import logging
import math
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._storage import Unfit
from hvd.parallel._base import check_rate, whole_number
from hvd.torch import broadcast_parameters
from hvd.torch._sharding import parameters_of
from hvd.train import _checkpoint
from hvd.train._history import EpochResult, History
from hvd.train._loop import alignment, snapshots
from hvd.train._loop.data import Data
from hvd.train._loop.epoch import evaluate, report, train
from hvd.train._loop.progress import Progress
from hvd.train._loop.replicas import LossFunction, Replicas
from hvd.train._loop.schedule import Schedule
from hvd.train._loop.switches import Switches
from hvd.train._store import Device


@dataclass(frozen=True)
class FitOptions:
    epochs: int
    validate_every: int
    smoothing: float
    patience: int | None
    keep_best: bool
    average_from: int | None
    accumulate: int

    def __post_init__(self) -> None:
        for name in "validate_every", "accumulate":
            whole_number("fit", name, getattr(self, name))
        whole_number("fit", "epochs", self.epochs, least=0)
        if self.patience is not None:
            whole_number("fit", "patience", self.patience)
        if self.average_from is not None:
            whole_number("fit", "average_from", self.average_from, least=0)
        check_rate("fit", "smoothing", self.smoothing)
        if not 0 < self.smoothing <= 1:
            problem = f"smoothing is {self.smoothing}. Pass the newest loss's weight, in (0, 1]."
            raise ValueError(explain("fit", problem))


@dataclass
class Run:
    model: nn.Module
    optimizer: Optimizer
    loss_fn: LossFunction
    training: Data
    validation: Data | None
    schedule: Schedule
    plan: FitOptions
    devices: list[Device] | None
    path: str | None
    logger: logging.Logger | None
    history: History = field(default_factory=History)
    copies: _checkpoint.Copies = field(default_factory=dict)  # "best" and "average"
    samples: int = 0  # in the average
    switches: Switches = field(init=False)

    def __post_init__(self) -> None:
        Replicas("fit", self.model, self.loss_fn, self.devices)  # raises if it cannot be made
        self.switches = Switches(self.model)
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
            return
        state, self.copies = _checkpoint.load(
            "fit",
            self.path,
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
        if self.logger is not None and _runtime.rank() == 0:
            self.logger.info(f"resuming from {self.path} at epoch {len(self.history.curve)}")

    def next_factor(self) -> float:
        """The next epoch's learning-rate factor; 0 or less if there is to be none."""
        epoch = len(self.history.curve)
        if epoch >= self.plan.epochs or self.history.stale >= (self.plan.patience or math.inf):
            return 0.0
        return self.schedule.factor(epoch, self.history.smoothed)

    def epoch(self, factor: float, shows_progress: bool) -> EpochResult:
        epoch, plan, start = len(self.history.curve), self.plan, time.perf_counter()
        rate = self.optimizer.param_groups[0].get("lr")
        rate = None if rate is None else float(rate) * factor
        with closing(Progress(epoch, self.training.of_epoch(epoch), shows_progress)) as batches:
            arguments = factor, plan.accumulate, self.devices, self.schedule.after_step
            micro_batches = train(
                "fit", self.model, self.optimizer, batches, self.loss_fn, *arguments
            )
            training = report("training", micro_batches, epoch, start, None, self.logger)
            loss = self._validate(epoch) if epoch % plan.validate_every == 0 else None
            smoothed = None if loss is None else self.history.smooth(loss, float(plan.smoothing))
            result = EpochResult(epoch, training, loss, smoothed, rate)
            batches.show(result)
        self.history.add(result)
        self.schedule.after_epoch(smoothed)
        if plan.keep_best and self.history.best is result:
            self.copies["best"] = snapshots.take(self.model)
        if plan.average_from is not None and epoch >= plan.average_from:
            mean = self.copies.get("average", {})
            self.copies["average"] = snapshots.averaged(mean, self.samples, self.model)
            self.samples += 1
        return result

    def save(self) -> None:
        if self.path is not None:
            state = None if _runtime.rank() else self._state()  # rank 0's stands for all
            arguments = state, self.copies, self._generators()
            _checkpoint.save("fit", self.path, self.model, self.optimizer, *arguments)

    def finish(self) -> None:
        """Leave the model with the weights that were asked for. The checkpoint keeps the last."""
        best = self.copies.get("best") if self.plan.keep_best else None
        if self.plan.average_from is not None and self.samples:
            epoch = len(self.history.curve)
            self._measure_average(epoch)
            snapshots.restore(self.model, self.copies["average"])
            if best is None or self._beats_best(epoch):
                return
        if best is not None:
            snapshots.restore(self.model, best)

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
        random = _checkpoint.randomness.capture(self._generators())
        snapshots.restore(self.model, self.copies["average"])
        with snapshots.measuring_afresh(norms):
            batches = self.training.of_epoch(epoch)
            evaluate("fit", self.model, batches, self.loss_fn, self.devices, True)
        self.copies["average"] = self.copies["average"] | snapshots.buffers(self.model)
        snapshots.restore(self.model, last)
        _checkpoint.randomness.restore(random, self._generators())
        self.save()

    def _beats_best(self, epoch: int) -> bool:
        loss, best = self._validate(epoch), self.history.best
        to_beat = best and best.validation_loss
        return loss is not None and to_beat is not None and loss < to_beat

    def _validate(self, epoch: int) -> float | None:
        if self.validation is None:
            return None
        start, batches = time.perf_counter(), self.validation.of_epoch(epoch)
        micro_batches = evaluate("fit", self.model, batches, self.loss_fn, self.devices)
        return report("validation", micro_batches, epoch, start, None, self.logger)

    def _state(self) -> dict[str, Any]:
        return {
            "curve": [result._asdict() for result in self.history.curve],
            "scheduler_class": self.schedule.kind,
            "scheduler": self.schedule.state(),
            "averaged": self.samples,
            "switches": self.switches.changes(),
        }

    def _check_resumable(self, state: Any) -> None:
        if not isinstance(state, dict) or self._state().keys() - state - {"switches"}:
            raise Unfit("fit did not write it. Use load_checkpoint, and give fit another folder.")
        if (saved := state["scheduler_class"]) != self.schedule.kind:
            raise Unfit(
                f"it was saved with the scheduler {saved}, not {self.schedule.kind}. Pass the same "
                "kind, or use load_checkpoint and give fit another folder."
            )

    def _generators(self) -> list[torch.Generator]:
        sources = filter(None, (self.training, self.validation))
        return [generator for data in sources for generator in data.generators()]
