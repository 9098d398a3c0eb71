"""Schedulers and gradient scalers outside the state go on where the commit left them."""

import os
import warnings
from unittest import mock

import pytest
import torch
from torch.optim import lr_scheduler

import horovod.torch as hvd
from horovod.torch.elastic import TorchState
from tests.elastic.stored import as_new_job


class Killed(Exception):
    pass


class Warmup(lr_scheduler.LRScheduler):
    """Like those of libraries, it holds another scheduler."""

    def __init__(self, optimizer):
        self.after = lr_scheduler.StepLR(optimizer, 2, 0.5)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 1:
            self.after.step()


SCHEDULES = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.5**step).step,
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 1, 9).step,
    "plateau": lambda o: (lambda s: lambda: s.step(1))(
        lr_scheduler.ReduceLROnPlateau(o, patience=1)
    ),
    "nested": lambda o: Warmup(o).step,
}


def script(kind, stop, phases=1):
    """Each phase has a scheduler of its own, and takes six steps. Returns the rates and scales."""
    model = torch.nn.Linear(1, 1)
    plain = torch.optim.SGD(model.parameters(), 1.0)
    optimizer = hvd.DistributedOptimizer(plain)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    state = TorchState(model, optimizer, seen=[])

    @hvd.elastic.run
    def train(state, end):
        while len(state.seen) < end:
            state.seen.append((optimizer.param_groups[0]["lr"], scaler.get_scale()))
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(1)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            advance()
            state.commit()
            if len(state.seen) == stop():
                raise Killed

    try:
        for phase in range(phases):
            advance = SCHEDULES[kind](plain)
            train(state, 6 * (phase + 1))
    except Killed:
        return None
    return state.seen


@pytest.mark.parametrize(
    ("kind", "stop", "phases"), [*((kind, 3, 1) for kind in SCHEDULES), ("lambda", 9, 2)]
)
def test_a_resumed_job_goes_on_with_its_schedule(on_ranks, tmp_path, kind, stop, phases):
    def job(folder, stop):
        env = {"HVD_COMMIT_DIR": tmp_path / folder}
        return on_ranks(2, as_new_job, script, kind, lambda: stop, phases, env=env)

    unbroken = job("unbroken", None)
    assert len(set(unbroken[0])) > 2
    assert job("broken", stop) == [None] * 2
    assert job("broken", None) == unbroken


def test_a_schedule_that_the_function_builds_again_is_reported(on_ranks, tmp_path):
    def job(steps):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1.0)

        @hvd.elastic.run
        def train(state):
            scheduler = lr_scheduler.StepLR(optimizer, 2)
            for _ in range(steps):
                optimizer.step()
                scheduler.step()
                state.commit()

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            as_new_job(train, TorchState(optimizer=optimizer))
        return [str(each.message) for each in caught if "StepLR" in str(each.message)]

    env = {"HVD_COMMIT_DIR": tmp_path}
    assert on_ranks(2, job, 3, env=env) == [[], []]
    (message,), others = on_ranks(2, job, 5, env=env)
    assert ("was at step 3, and is at step 0" in message, others) == (True, [])


def test_a_commit_that_lacks_the_schedule_is_refused(on_ranks, tmp_path):
    def as_earlier_release():
        with mock.patch("hvd.torch.elastic._followers.Followers.export", return_value=None):
            as_new_job(script, "lambda", lambda: 3)

    def resume():
        with pytest.raises(ValueError, match="lacks the LambdaLR of 'optimizer'"):
            as_new_job(script, "lambda", lambda: None)
        with mock.patch.dict(os.environ, HVD_RESUME="1"):
            return len(as_new_job(script, "lambda", lambda: None))

    on_ranks(2, as_earlier_release, env={"HVD_COMMIT_DIR": tmp_path})
    assert on_ranks(2, resume, env={"HVD_COMMIT_DIR": tmp_path}) == [6, 6]
