"""When fit saves, and which checkpoints it keeps."""

import errno
import os
import shutil
from unittest import mock

import pytest

import hvd
from hvd._storage import locks
from hvd.train import CheckpointError, load_checkpoint, save_checkpoint
from hvd.train._loop import triggers
from tests.train import long_runs, oracle
from tests.train.long_runs import train


def kept(path):
    return sorted(int(each.parent.name[5:]) for each in path.glob("step-*/checkpoint.json"))


def saved_steps(path):
    return load_checkpoint(path, long_runs.network())["steps"]


def test_the_last_few_are_kept_and_a_run_goes_on_from_any(on_ranks, tmp_path):
    path, copy = tmp_path / "run", tmp_path / "copy"
    expected = on_ranks(2, lambda: train(path, save_every_steps=2, keep_last=4))
    assert kept(path) == [5, 6, 8, 10]  # an epoch has 5 steps
    assert len(list(path.glob("step-*"))) == 4
    assert on_ranks(2, saved_steps, path) == [10, 10]
    assert on_ranks(1, saved_steps, path / "step-00000008") == [8]
    shutil.copytree(path / "step-00000006", copy)
    assert on_ranks(2, train, copy, 1) == expected


def test_rank_0s_clock_decides(on_ranks, tmp_path):
    def run():
        now = [0]

        def during(model):
            now[0] += 50 if hvd.rank() == 0 else 1000

        options = {"loader": lambda _: [oracle.examples(3)] * 10, "during": during}
        options |= {"epochs": 1, "save_every_minutes": 2, "keep_last": 9}
        with mock.patch.object(triggers, "monotonic", lambda: now[0]):
            train(tmp_path, **options)

    on_ranks(2, run)
    assert kept(tmp_path) == [3, 6, 9, 10]


def test_pruning_removes_only_what_it_has_kept(on_ranks, tmp_path):
    def run(steps):
        train(tmp_path, max_steps=steps, save_every_steps=1, keep_last=3)

    def save_by_hand(steps):
        save_checkpoint(tmp_path / f"step-{steps:08}", long_runs.network())

    on_ranks(2, run, 3)
    on_ranks(2, save_by_hand, 0)
    notes = tmp_path / "step-00000001" / "notes.txt"
    notes.write_text("mine")
    (tmp_path / "step-00000002" / "checkpoint.json").unlink()  # as a kill would leave it
    (read,) = tmp_path.glob("step-00000003/*/rank-00000.safetensors")
    with locks.pin(read):
        on_ranks(2, run, 6)
        assert read.exists()
    on_ranks(2, run, 7)
    assert kept(tmp_path) == [0, 5, 6, 7]
    assert len(list(tmp_path.glob("step-*"))) == 5
    assert list(notes.parent.iterdir()) == [notes]

    def collide():
        save_by_hand(8)
        with pytest.raises(CheckpointError, match="step-00000008 holds one that keep_last did not"):
            run(8)

    on_ranks(2, collide)


def test_without_hard_links(on_ranks, tmp_path):
    def run():
        with mock.patch.object(os, "link", side_effect=OSError(errno.EPERM, "no links")):
            train(tmp_path, keep_last=2)
        return saved_steps(tmp_path / "step-00000005")

    assert on_ranks(2, run) == [5, 5]


def test_a_failed_save_loses_nothing(on_ranks, tmp_path):
    def run():
        train(tmp_path, max_steps=2, keep_last=1)
        full = OSError(errno.ENOSPC, "No space left on device") if hvd.rank() else None
        with (
            mock.patch.object(os, "fsync", side_effect=full),
            pytest.raises(CheckpointError, match="No space"),
        ):
            train(tmp_path, save_every_steps=1, keep_last=1)
        assert saved_steps(tmp_path) == saved_steps(tmp_path / "step-00000002") == 2
        assert train(tmp_path, 1) == train(None)

    on_ranks(2, run)
