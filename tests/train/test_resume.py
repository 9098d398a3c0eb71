"""Runs of fit that are interrupted or killed, against one that is not."""

import os
import random
import re
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hvd
from hvd.torch import SyncBatchNorm
from hvd.train import fit, load_checkpoint
from tests.harness.docs import run_example
from tests.train import oracle


def noisy_error(model, batch):
    inputs, targets = batch
    noise = random.gauss(0, 0.1) + np.random.normal(0, 0.1)
    return oracle.squared_error(model, (inputs + noise, targets))


def train(path, kind="shard_state", seed=0, callback=None, **options):
    """Uses every kind of state there is. Returns the curve and the bytes of the final weights."""
    for reseed in random.seed, np.random.seed, torch.manual_seed:
        reseed(seed + hvd.rank())
    layers = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(), SyncBatchNorm(7), nn.Linear(7, 1)
    model = nn.Sequential(*layers)
    optimizer = oracle.optimizer_for(kind, model)
    data = TensorDataset(*(t.float() for t in oracle.examples(6 + 9 * hvd.rank(), hvd.rank())))
    curve = fit(
        model,
        optimizer,
        DataLoader(data, 3, shuffle=True, generator=torch.Generator().manual_seed(seed)),
        noisy_error,
        epochs=5,
        validation_batches=DataLoader(data, 4),
        smoothing=0.5,
        schedule=torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5),
        accumulate=2,
        checkpoint=path,
        callback=callback,
        progress=False,
        **options,
    )
    if path and options.get("keep_best"):
        before = {name: value.clone() for name, value in model.state_dict().items()}
        load_checkpoint(path, model, weights="best")
        oracle.assert_identical(model.state_dict(), before)
    return curve, b"".join(value.numpy().tobytes() for value in model.state_dict().values())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("plain", {"keep_best": True, "patience": 2, "devices": ["cpu", "cpu"]}),
        ("distributed", {"average_from": 1}),
        ("shard_state", {"keep_best": True}),
        ("sharded server", {"average_from": 2}),
    ],
)
def test_stopping_after_every_epoch(on_ranks, tmp_path, kind, options):
    def run():
        expected = train(None, kind, **options)
        for attempt in range(6):  # the last finds nothing left to do
            got = train(tmp_path, kind, seed=10 * attempt, callback=lambda _: True, **options)
            assert got[0] == expected[0][: attempt + 1]
        assert got == expected

    on_ranks(2, run)


def test_the_example_learns_and_resumes(on_ranks, tmp_path):
    command = "fit_digits.py", "--epochs", 2, "--checkpoint", tmp_path
    on_ranks(2, run_example, *command, "--max-steps", 5)
    first, second = (on_ranks(2, run_example, *command)[0] for _ in range(2))
    assert float(re.search(r"accuracy (.*)%", first)[1]) > 90
    assert second == first


def train_until_killed(path, victim, flushes):
    """The victim dies at its n-th fsync: each save has one on rank 1, and five on rank 0."""
    hvd.init()
    fsync, left = os.fsync, iter(range(flushes - 1))

    def dying_fsync(descriptor):
        if next(left, None) is None and hvd.rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = dying_fsync
    train(path, average_from=0)


@pytest.mark.parametrize(
    ("victim", "flushes", "epochs_kept"),
    [(1, 3, 2), (0, 9, 1)],
    ids=["while writing", "just before the manifest is renamed"],
)
def test_a_kill_during_a_save(on_ranks, launch, tmp_path, victim, flushes, epochs_kept):
    path = tmp_path / "checkpoint"
    script = f"""
        from tests.train.test_resume import train_until_killed
        train_until_killed({str(path)!r}, {victim}, {flushes})
    """
    assert launch(2, script).returncode != 0
    assert len(list(path.glob("shards-*"))) == 2

    def run():
        epochs = []
        got = train(path, seed=7, callback=lambda r: epochs.append(r.epoch), average_from=0)
        assert epochs == list(range(epochs_kept, 5))
        assert got == train(None, average_from=0)

    on_ranks(2, run)
    assert len(list(path.glob("shards-*"))) == 1


def test_a_buffer_that_is_not_saved_is_rank_0s_after_a_resume_too(on_ranks, tmp_path):
    def run():
        seen = []
        for epochs in 1, 2:
            model = oracle.network()
            model.register_buffer("noise", torch.tensor(7.0 + hvd.rank()), persistent=False)
            options = {"epochs": epochs, "checkpoint": tmp_path, "progress": False}
            fit(model, oracle.adam(model), [], oracle.squared_error, **options)
            seen.append(model.noise.item())
        return seen

    assert on_ranks(2, run) == [[7, 7]] * 2


@pytest.mark.parametrize("kind", oracle.OPTIMIZERS)
def test_what_a_callback_thaws_freezes_and_adds(on_ranks, tmp_path, kind):
    def script(path, stops):
        model = nn.Sequential(nn.BatchNorm1d(5).double(), *oracle.network())
        model[1].requires_grad_(False)
        heads = nn.ModuleList([model[0], model[3]])
        optimizer = oracle.optimizer_for(kind, model, lambda _: oracle.adam(heads))

        def callback(result):
            if result.epoch == 0:
                optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.2})
                model[1].weight.requires_grad_()
            if result.epoch == 1:
                model[0].eval().requires_grad_(False)
            return stops

        options = {"epochs": 4, "checkpoint": path, "callback": callback, "progress": False}
        fit(model, optimizer, [oracle.examples(4, hvd.rank())], oracle.squared_error, **options)
        return model.state_dict()

    def run():
        resumed = [script(tmp_path, True) for _ in range(4)]
        oracle.assert_identical(resumed[-1], script(None, False))

    on_ranks(2, run)


def test_what_a_script_thaws_between_two_calls_stays_thawed(on_ranks, tmp_path):
    def run():
        model = oracle.network()
        optimizer, batches = oracle.adam(model), [oracle.examples(4)]
        for epochs, thawed in (1, False), (2, True):
            model[0].requires_grad_(thawed)
            options = {"epochs": epochs, "checkpoint": tmp_path, "progress": False}
            fit(model, optimizer, batches, oracle.squared_error, **options)
            assert torch.equal(model[0].weight, oracle.network()[0].weight) != thawed

    on_ranks(2, run)


def test_the_saved_average_has_the_statistics_that_fit_ends_with(on_ranks, tmp_path):
    def build():
        return nn.Sequential(*oracle.network(), nn.BatchNorm1d(1).double())

    def run():
        model, loaded = build(), build()
        options = {"epochs": 3, "average_from": 0, "checkpoint": tmp_path, "progress": False}
        batches = [oracle.examples(4, hvd.rank())]
        fit(model, oracle.adam(model), batches, oracle.squared_error, **options)
        load_checkpoint(tmp_path, loaded, weights="average")
        oracle.assert_identical(loaded.state_dict(), model.state_dict())

    on_ranks(2, run)
