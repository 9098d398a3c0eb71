"""Files from before the first pinned release, which every later one must load.

Never write them again: they stand for those that users hold. The checkpoint came from
`train(path, epochs=2)` on 2 ranks, after `random.seed(hvd.rank())`.
"""

import random
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import horovod.torch
import hvd
from hvd import parallel
from hvd.train import fit, load_checkpoint
from tests.compat.releases import resume
from tests.compat.samples import wave
from tests.train.oracle import assert_same

EARLIER = Path(__file__).with_name("earlier")


def linear():
    layer = nn.Linear(3, 2, dtype=torch.float64)
    layer.load_state_dict({"weight": wave(2, 3), "bias": wave(2)})
    return layer


def build():
    table = parallel.Table("t", 5, 3, parallel.SGD(0.1), sharding="mod", initializer=wave(5, 3))
    tables = parallel.ShardedEmbeddingTables([table], dtype=torch.float64)
    return nn.ModuleDict({"tables": tables, "linear": linear()})


def train(path, epochs):
    def loss_fn(model, ids):
        return model["linear"](model["tables"]({"t": ids})["t"]).square().mean(), len(ids)

    model, own = build(), [torch.arange(5)[hvd.rank() :: hvd.size()]]
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), 0.1), shard_state=True
    )
    options = {"schedule": torch.optim.lr_scheduler.StepLR(optimizer, 3), "progress": False}
    options |= {"validation_batches": own, "keep_best": True, "checkpoint": path}
    return fit(model, optimizer, own, loss_fn, epochs=epochs, **options), model


def train_alone(epochs):
    rows, layer, losses = wave(5, 3).requires_grad_(), linear(), []
    optimizers = torch.optim.Adam(layer.parameters(), 0.1), torch.optim.SGD([rows], 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizers[0], 3)
    for _ in range(epochs):
        loss = layer(rows).square().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses, [rows, layer.weight, layer.bias]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_checkpoint_of_version_1_loads_and_training_goes_on(on_ranks, tmp_path, size):
    path = shutil.copytree(EARLIER / "checkpoint", tmp_path / "copy")

    def run():
        model = build()
        assert len(load_checkpoint(path, model)["curve"]) == 2
        assert_same(list(parallel.full_state_dict(model).values()), train_alone(2)[1])
        curve, _ = train(path, epochs=5)
        assert_same([result.training_loss for result in curve], train_alone(5)[0])
        if size == 2:
            assert random.random() == random.Random(hvd.rank()).random()

    on_ranks(size, run)


def test_a_table_save_of_version_1_loads(on_ranks):
    def run():
        table = parallel.Table("items", 5, 2, parallel.RMSProp(0.1))
        tables = parallel.ShardedEmbeddingTables([table])
        tables.load(EARLIER / "tables")
        own = tables.retrieve_rmsprop_parameters(num_shards=3, shard_id=hvd.rank(), table_id=0)
        return torch.stack(own)

    found = torch.cat(on_ranks(3, run), 1)
    assert torch.equal(found, torch.arange(40.0).view(4, 5, 2))


def test_a_commit_of_format_1_resumes(on_ranks):
    def run():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
        sampler = horovod.torch.elastic.ElasticSampler(range(6), shuffle=False)
        state = horovod.torch.elastic.TorchState(model, optimizer, sampler=sampler, batch=0)
        resume(state, EARLIER / "format-1.commit")
        momentum = optimizer.state[model.weight]["momentum_buffer"]
        return model.weight.tolist(), momentum.tolist(), list(sampler), state.batch

    assert on_ranks(1, run) == [([[-2.0, -2.0]], [[3.0, 4.0]], [2, 3, 4, 5], 1)]
