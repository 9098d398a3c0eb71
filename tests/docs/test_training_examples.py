"""The examples of docs/training.md do what the page says, with no name from outside."""

import contextlib
import os
from pathlib import Path

import torch

import hvd
from tests.harness.docs import examples
from tests.train.oracle import assert_replicas_identical


def test_each_has_its_effect(on_ranks, tmp_path):
    def run(first, clipping, long_run, sharding, store):
        names = {}
        exec(first, names)
        assert names["curve"][-1].training_loss < names["curve"][0].training_loss / 2
        assert Path("runs/first/checkpoint.json").exists()

        exec(clipping, names)
        names["model"](torch.full((4,), 100.0)).sum().backward()
        names["optimizer"].step()
        assert names["model"].weight.grad.norm() <= 1

        exec(long_run, names)
        kept = sorted(path.name for path in Path("runs/long").glob("step-*"))
        assert kept == ["step-00000088", "step-00000096", "step-00000100"]  # as checkpoints.md has

        exec(sharding, names)
        hvd.train.one_epoch(*(names[name] for name in ("model", "optimizer", "loader", "loss_fn")))
        assert names["optimizer"].state[names["model"].weight]["exp_avg"].numel() == 8

        torch.manual_seed(0)
        before = torch.nn.Linear(4, 4).weight
        torch.manual_seed(hvd.rank())
        exec(store, names)
        assert 0 < (names["model"].weight - before).abs().max() < 0.1
        assert_replicas_identical(names["model"].state_dict())

    def in_folder(sources):
        with contextlib.ExitStack() as stack:
            stack.callback(os.chdir, os.getcwd())
            os.chdir(tmp_path)
            run(*sources)

    on_ranks(2, in_folder, examples("training"))
