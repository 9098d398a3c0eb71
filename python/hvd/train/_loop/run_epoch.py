"""One epoch of a `Run`, which may begin and end between any two steps."""

import math
import time
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any

from hvd import _collectives
from hvd._common import explain, ops
from hvd.train._checkpoint import randomness
from hvd.train._history import EpochResult
from hvd.train._loop import snapshots
from hvd.train._loop.data import length
from hvd.train._loop.epoch import TrainingPass, report, training
from hvd.train._loop.position import Opening, Position, Unfinished, open_epoch, reopen_epoch
from hvd.train._loop.progress import Progress
from hvd.train._loop.reading import Reading
from hvd.train._loop.run import Run, warn
from hvd.train._loop.switches import Switches
from hvd.train._loop.termination import Terminated


def run_epoch(run: Run, factor: float, shows_progress: bool) -> EpochResult:
    """One that is cut short is saved first, so that a later call knows nothing of the rest."""
    epoch, plan = len(run.history.curve), run.plan
    run.switched = run.switches.changes()
    with closing(Progress(epoch, shows_progress)) as progress:
        if run.unfinished and (run.unfinished.is_trained or run.is_at_limit()):
            run.unite_saved_buffers()
            done = run.unfinished
        else:
            done = _train(run, epoch, factor, progress)
        run.is_cut_short = not done.is_trained
        run.switched = run.switches.changes()
        run.note_lasting()
        loss = _validate_or_save(run, epoch, done) if epoch % plan.validate_every == 0 else None
        smoothed = None if loss is None else run.history.smooth(loss, float(plan.smoothing))
        result = EpochResult(epoch, done.training_loss, loss, smoothed, done.learning_rate)
        progress.show(result)
    run.unfinished = run.position = None
    run.history.add(result)
    if not run.is_cut_short:
        run.schedule.after_epoch(smoothed)
    if plan.keep_best and run.history.best is result:
        run.copies["best"] = snapshots.take(run.model)
    if plan.average_from is not None and epoch >= plan.average_from:
        mean = run.copies.get("average", {})
        run.copies["average"] = snapshots.averaged(mean, run.samples, run.model)
        run.samples += 1
    return result


def _train(run: Run, epoch: int, factor: float, progress: Progress) -> Unfinished:
    """Up to the epoch's end, or to max_steps."""
    start, random = time.perf_counter(), randomness.capture(run.generators())
    rate = run.optimizer.param_groups[0].get("lr")
    rate = None if rate is None else float(rate) * factor
    batches, opening, saved = _open(run, epoch)
    if saved and run.unfinished:
        rate = run.unfinished.learning_rate
    done = Unfinished(factor, rate, math.nan, is_trained=True)
    reading = Reading(batches, run.path is not None, saved.get("draws", {}))
    with training(
        "fit",
        run.model,
        run.optimizer,
        progress.counting(reading, opening["length"]),
        run.loss_fn,
        factor,
        run.plan.accumulate,
        run.devices,
        partial(_after_step, run),
        run.triggers,
    ) as trained:
        switches = Switches(run.model)  # a step hook or the loss function may set them too
        if saved:
            switches.restore(saved.get("switches", {}))
            trained.micro_batches.skip_to(saved["pass"])
            randomness.restore(random, run.generators())
            run.training.state.find(batches)
            for source, states in zip(run.sources(), saved.get("generators", []), strict=False):
                source.state.set_generators(states)  # loss_fn may have drawn from them too
            _compare_next(run, reading, saved, epoch)
        for _ in trained.steps:
            if not _goes_on(run, trained, batches, reading, switches, done, opening):
                done = done._replace(is_trained=False)
                break
    run.training.state.find(batches)
    if run.plan.epochs is None and not trained.micro_batches.examples:
        problem = (
            f"epoch {epoch} has no examples, so max_steps={run.plan.max_steps} might never "
            "be reached. Pass batches that can be read once an epoch, or epochs too."
        )
        raise ValueError(explain("fit", problem))
    loss = report("training", trained.micro_batches, epoch, start, None, run.logger)
    return done._replace(training_loss=loss)


def _open(run: Run, epoch: int) -> tuple[Iterable[Any], Opening, Position]:
    """The epoch's batches, and the place within them to go on from, which may be empty."""
    if run.position:
        opening = run.position["opening"]
        batches = reopen_epoch(run.training, epoch, opening)
        differs = int(length(batches) != opening["length"])
        if not _collectives.allreduce(differs, name="fit.lengths", op=ops.Max):
            return batches, opening, run.position
    if run.unfinished:
        warn(
            f"{run.path} was saved within epoch {epoch} with another number of "
            f"{'batches' if run.position else 'ranks'}, so its place in the data is lost. The "
            f"epoch starts again, with the weights after {run.steps} steps."
        )
    return *open_epoch(run.training, epoch), {}


def _compare_next(run: Run, reading: Reading, saved: Position, epoch: int) -> None:
    """Not the skipped batches, whose augmentation may differ and does not matter."""
    own = reading.peek()
    differs = _collectives.allgather_object(saved.get("next", own) != own, "fit.next")
    if any(differs):
        warn(
            f"{run.path} was saved within epoch {epoch}, but rank {differs.index(True)}'s "
            "next batch is not what it was then. The run goes on, but differs from an "
            "uninterrupted one, and this epoch may repeat or miss examples. Keep the data as "
            "it was, and give it a generator of its own that set_epoch seeds."
        )


def _after_step(run: Run) -> None:
    run.steps += 1
    run.schedule.after_step()


def _goes_on(
    run: Run,
    trained: TrainingPass,
    batches: Iterable[Any],
    reading: Reading,
    switches: Switches,
    done: Unfinished,
    opening: Opening,
) -> bool:
    """Between two steps: save if that is due, and say whether the pass is to go on."""
    is_last = run.is_at_limit()
    if not is_last and not run.triggers.is_due(run.steps):
        return True
    run.training.state.find(batches)
    position: Position = {
        "opening": opening,
        "pass": trained.micro_batches.state(),
        "draws": reading.draws(),
        "switches": switches.changes(),
        "generators": [source.state.generators() for source in run.sources()],
    }
    # The next batch is read now, in the state that it would be read in after the save.
    before = randomness.capture(run.generators())
    position["next"] = reading.peek()
    has_next = int(position["next"] is not None)
    if is_last and not _collectives.allreduce(has_next, name="fit.left", op=ops.Max):
        return True  # to the epoch's proper end, which takes no step
    after = randomness.capture(run.generators())
    randomness.restore(before, run.generators())
    done = done._replace(training_loss=trained.micro_batches.mean_loss(), is_trained=False)
    with trained.without_factor(), trained.replicas.showing_buffers():
        run.save(done, position)
    if run.triggers.ends:
        raise Terminated
    if not is_last:
        randomness.restore(after, run.generators())
    return not is_last


def _validate_or_save(run: Run, epoch: int, done: Unfinished) -> float | None:
    """A validation may outlast the time that SIGTERM leaves, so it is dropped and repeated."""
    random = randomness.capture(run.generators())
    try:
        return run.validate(epoch)
    except Terminated:
        randomness.restore(random, run.generators())
        run.save(done)
        raise
