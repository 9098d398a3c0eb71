"""Checkpoints that are damaged or foreign, and saves that fail."""

import copy
import json
import resource
import shutil

import pytest
import torch
from torch import nn

import hvd
from hvd.train import CheckpointError, fit, load_checkpoint, one_epoch, save_checkpoint
from tests.train import oracle
from tests.train.oracle import assert_identical, squared_error


def trained(seed=0, model=None, make=oracle.adam):
    model = model or oracle.network(seed)
    optimizer = oracle.optimizer_for("shard_state", model, make)
    one_epoch(model, optimizer, [oracle.examples(2, seed)], squared_error)
    return model, optimizer


def everything(model, optimizer):
    return copy.deepcopy(
        [model.state_dict(), list(optimizer.state.values()), torch.get_rng_state()]
    )


def assert_refused(path, problem, model=None, make=oracle.adam):
    model, optimizer = trained(1, model, make)
    before = everything(model, optimizer)
    with pytest.raises(
        CheckpointError, match=f"^load_checkpoint on rank {hvd.rank()}: .*{problem}"
    ):
        load_checkpoint(path, model, optimizer)
    assert_identical(everything(model, optimizer), before)


def assert_whole(path):
    model, optimizer = trained(1)
    load_checkpoint(path, model, optimizer)
    assert_identical(everything(model, optimizer)[:2], everything(*trained())[:2])


@pytest.fixture
def saved(on_ranks, tmp_path):
    path = tmp_path / "checkpoint"
    on_ranks(3, lambda: save_checkpoint(path, *trained()))
    return path


def last_file(path):
    return max(path.glob("*/*.safetensors"))


def rewrite(file, change):
    file.write_bytes(change(file.read_bytes()))


def edit_manifest(path, change):
    def edited(data):
        manifest = json.loads(data)
        return json.dumps(manifest | change(manifest)).encode()

    rewrite(path / "checkpoint.json", edited)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda p: rewrite(last_file(p), lambda b: b[:-1]), "00002.safetensors is truncated"),
        (lambda p: rewrite(last_file(p), lambda b: b[:-1] + bytes([b[-1] ^ 1])), "its checksum"),
        (lambda p: last_file(p).unlink(), "incomplete: .*00002.safetensors is missing"),
        (lambda p: rewrite(p / "checkpoint.json", lambda b: b[:50]), "checkpoint.json is trunc"),
        (lambda p: rewrite(p / "checkpoint.json", lambda b: b"[]"), "not one of hvd's"),
        (lambda p: edit_manifest(p, lambda m: {"version": 2}), "its version is 2.*Upgrade hvd"),
        (lambda p: edit_manifest(p, lambda m: {"folder": "other"}), "checkpoint.json is damaged"),
        (lambda p: edit_manifest(p, lambda m: {"files": m["files"][:2]}), "it is incomplete"),
        (shutil.rmtree, "there is no checkpoint.json"),
    ],
)
def test_damage(on_ranks, saved, damage, problem):
    damage(saved)
    on_ranks(2, assert_refused, saved, problem)


def test_another_model_or_optimizer(on_ranks, saved):
    def run():
        wider = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        deeper = oracle.network().append(nn.Linear(1, 1).double())
        assert_refused(saved, r"'0.weight' has shape \(7, 5\) there and \(8, 5\) here", wider)
        assert_refused(saved, "another model: it lacks '3.bias' and 1 more", deeper)
        assert_refused(saved, "another model: it has a surplus '2.bias'", oracle.network()[:2])
        for make, problem in [
            (lambda m: torch.optim.SGD(m.parameters(), lr=1), "state of Adam, not of SGD"),
            (lambda m: oracle.adam(m[0]), r"groups of \[4\] parameters, not \[2\]"),
            (lambda m: oracle.adam(nn.ModuleList([m[2], m[0]])), "'0.weight' where .* '2.weight'"),
        ]:
            assert_refused(saved, problem, make=make)
        model, optimizer = trained()
        with pytest.raises(CheckpointError, match="fit did not write it"):
            fit(model, optimizer, [], squared_error, epochs=1, checkpoint=saved)
        with pytest.raises(CheckpointError, match="it holds no 'best' weights"):
            load_checkpoint(saved, model, weights="best")

    on_ranks(2, run)


def test_a_write_that_runs_out_of_room_leaves_the_last_checkpoint(on_ranks, saved):
    def run():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if hvd.rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with pytest.raises(CheckpointError, match=r"File too large.*free space"):
                save_checkpoint(saved, *trained(2))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert_whole(saved)

    before = set(saved.rglob("*"))
    on_ranks(3, run)
    assert set(saved.rglob("*")) == before


def test_other_saves_that_fail_leave_it_too(on_ranks, saved, tmp_path):
    def run():
        model, optimizer = trained(2)
        with pytest.raises(CheckpointError, match=r"state/when is a range.*without running code"):
            save_checkpoint(saved, model, state={"when": range(3)})
        with pytest.raises(CheckpointError, match="the file of rank 1 is not here"):
            save_checkpoint(tmp_path / "elsewhere" if hvd.rank() == 1 else saved, model)
        with pytest.raises(CheckpointError, match="Not a directory"):
            save_checkpoint(saved / "checkpoint.json", model)
        with pytest.raises(CheckpointError, match="only one has an optimizer"):
            save_checkpoint(saved, model, None if hvd.rank() == 2 else optimizer)
        assert_whole(saved)

    (saved / "notes.txt").write_text("The user's own.")
    on_ranks(3, run)
    on_ranks(3, lambda: save_checkpoint(saved, *trained()))
    assert (saved / "notes.txt").exists()
