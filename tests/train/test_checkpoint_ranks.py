"""Checkpoints of ranks that differ."""

import numpy as np
import pytest
import torch
from torch import nn

import hvd
from hvd import parallel
from hvd.train import CheckpointError, fit, load_checkpoint, save_checkpoint
from tests.train import oracle
from tests.train.oracle import assert_identical


def trained_alone(seed):
    model = oracle.network(seed)
    optimizer = oracle.adam(model)
    oracle.train_alone(model, optimizer, [oracle.examples(3, seed)])
    return model, optimizer


def contents(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"]


def test_each_rank_gets_its_own_expert_back(on_ranks, tmp_path):
    def load(expected, **options):
        resumed = trained_alone(9)
        load_checkpoint(tmp_path, *resumed, **options)
        assert_identical(contents(*resumed), contents(*trained_alone(expected)))

    def on_fewer_ranks():
        problem = "'0.bias' differs between ranks 0 and 1 of the 3 that saved it.*saved_by=0"
        with pytest.raises(CheckpointError, match=problem):
            load_checkpoint(tmp_path, oracle.network())
        with pytest.raises(CheckpointError, match="Pass a rank from 0 to 2"):
            load(0, saved_by=3)
        load(2 * hvd.rank(), saved_by=2 * hvd.rank())

    on_ranks(3, lambda: save_checkpoint(tmp_path, *trained_alone(hvd.rank())))
    on_ranks(3, lambda: load(hvd.rank()))
    on_ranks(2, on_fewer_ranks)


def test_stages_with_other_names_and_shapes(on_ranks, tmp_path):
    def stage(seed):
        torch.manual_seed(seed)
        return nn.ModuleDict({f"stage{hvd.rank()}": nn.Linear(2, 2 + hvd.rank())})

    def run():
        save_checkpoint(tmp_path, stage(0))
        load_checkpoint(tmp_path, model := stage(1))
        assert_identical(model.state_dict(), stage(0).state_dict())

    on_ranks(2, run)


def test_groups_whose_shards_differ(on_ranks, tmp_path):
    def split(seed):
        model = oracle.network(seed)
        parallel.parallelize(model, {"0": parallel.ColumnSplit()}, num_partitions=2)
        return model

    def run():
        model = split(0)
        model[0].weight.detach().add_(hvd.rank() // 2)
        save_checkpoint(tmp_path, model)
        load_checkpoint(tmp_path, resumed := split(1))
        assert_identical(resumed.state_dict(), model.state_dict())
        with pytest.raises(CheckpointError, match="one rank's own shard"):
            load_checkpoint(tmp_path, oracle.network())

    on_ranks(4, run)


def test_statistics_and_losses_are_each_ranks_own_or_else_rank_0s(on_ranks, tmp_path):
    def measured(rank):
        model = nn.BatchNorm1d(5).double()
        model(oracle.examples(4, rank)[0])
        loss = rank + 0.5
        losses = [loss] * (rank + 1), torch.tensor(loss), np.float32(loss)
        losses += torch.tensor([loss]), np.array(loss)
        return model, {"epoch": 3, "loss": loss, "losses": losses}

    def save():
        model, state = measured(hvd.rank())
        save_checkpoint(tmp_path, model, oracle.adam(model), state=state)

    def load(is_own):
        (model, _), (expected, state) = measured(9), measured(hvd.rank() * is_own)
        assert repr(load_checkpoint(tmp_path, model, oracle.adam(model))) == repr(state)
        assert_identical(model.state_dict(), expected.state_dict())

    on_ranks(2, save)
    on_ranks(2, load, True)
    on_ranks(3, load, False)


def test_a_position_in_the_data_is_no_other_ranks(on_ranks, tmp_path):
    def state(rank):
        return {"epoch": 1, "position": 10 * rank, "order": torch.arange(3) + rank}

    def run():
        model, optimizer = trained_alone(0)
        save_checkpoint(tmp_path, model, optimizer, state=None if hvd.rank() else state(0))
        assert_identical(load_checkpoint(tmp_path, model, optimizer), state(0))
        save_checkpoint(tmp_path, model, optimizer, state=state(hvd.rank()))
        assert_identical(load_checkpoint(tmp_path, model, optimizer), state(hvd.rank()))

    def on_more_ranks():
        model, optimizer = trained_alone(1)
        with pytest.raises(CheckpointError, match=r"state\['position'\] differs"):
            load_checkpoint(tmp_path, model, optimizer)
        assert_identical(load_checkpoint(tmp_path, model, optimizer, saved_by=1), state(1))
        assert_identical(load_checkpoint(tmp_path, model), state(0))

    on_ranks(2, run)
    on_ranks(3, on_more_ranks)


def test_a_mode_that_a_callback_leaves_on_rank_0_alone_is_no_conflict(on_ranks, tmp_path):
    def save():
        model = oracle.network()
        optimizer, callback = oracle.adam(model), None if hvd.rank() else lambda _: model.eval()
        options = {"epochs": 1, "checkpoint": tmp_path, "callback": callback, "progress": False}
        fit(model, optimizer, [oracle.examples(3)], oracle.squared_error, **options)
        return contents(model, optimizer)

    def load():
        load_checkpoint(tmp_path, *(resumed := trained_alone(9)))
        return contents(*resumed)

    saved = on_ranks(2, save)
    assert_identical(on_ranks(1, load), saved[:1])


@pytest.mark.parametrize("adasum", [False, True])
def test_optimizer_state_that_differs(on_ranks, tmp_path, adasum):
    def build(seed):
        model, optimizer = trained_alone(seed)
        model.load_state_dict(oracle.network().state_dict())
        return model, hvd.DistributedOptimizer(optimizer, op=hvd.Adasum) if adasum else optimizer

    def load(expected):
        load_checkpoint(tmp_path, *(resumed := build(9)))
        assert_identical(contents(*resumed), contents(*build(expected)))

    def alone():
        load_checkpoint(tmp_path, oracle.network())
        if adasum:  # under which replicas have moments of their own
            load(0)
        else:
            with pytest.raises(CheckpointError, match="the optimizer's state differs"):
                load(0)

    on_ranks(2, lambda: save_checkpoint(tmp_path, *build(hvd.rank())))
    on_ranks(2, lambda: load(hvd.rank()))
    on_ranks(1, alone)
