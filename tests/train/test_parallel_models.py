"""The loops and checkpoints on models that run collectives, against plain torch models."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvd
from hvd import parallel
from hvd.torch import SyncBatchNorm
from hvd.train import (
    fit,
    load_checkpoint,
    one_epoch,
    save_checkpoint,
    standing_in,
    validation_one_epoch,
)
from tests.train import oracle
from tests.train.oracle import assert_identical, assert_same, squared_error

ROWS, TABLE_RATE = 11, 0.1
PLAN = {
    "up": parallel.ColumnSplit(gather_out=False),
    "down": parallel.RowSplit(input_is_parallel=True),
}


class Recommender(nn.Module):
    """A table, a norm and two layers. With `sharding` None, it is made of torch's modules alone."""

    def __init__(self, sharding=None, partitions=1, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        rows = torch.randn(ROWS, 5, dtype=torch.float64)
        self.norm = (SyncBatchNorm if sharding else nn.BatchNorm1d)(5).double()
        self.up, self.down = nn.Linear(5, 7).double(), nn.Linear(7, 1).double()
        if sharding is None:
            self.rows = nn.Embedding.from_pretrained(rows, freeze=False, sparse=True)
            return
        rule = parallel.RMSProp(TABLE_RATE, momentum=0.5, epsilon=0.1)
        table = parallel.Table("items", ROWS, 5, rule, sharding=sharding, initializer=rows)
        self.tables = parallel.ShardedEmbeddingTables([table], dtype=torch.float64)
        if partitions > 1:
            parallel.parallelize(self, PLAN, num_partitions=partitions)

    def forward(self, inputs):
        ids = (inputs[:, 0] * 100).long() % ROWS
        vectors = self.rows(ids) if hasattr(self, "rows") else self.tables({"items": ids})["items"]
        hidden = self.up(self.norm(inputs + vectors))
        return self.down(hidden.tanh())


class Reference:
    """One process, with TensorFlow's sparse RMSProp written out for the table."""

    def __init__(self):
        self.model = model = Recommender()
        self.adam = oracle.adam(nn.ModuleList([model.norm, model.up, model.down]))
        self.ms, self.mom = torch.zeros(2, ROWS, 5, dtype=torch.float64)

    def epoch(self, everyones, accumulate=1, factor=1):
        micro_batches = oracle.joined_steps(everyones)  # which is what the norm sees at once
        self.adam.param_groups[0]["lr"] = 0.05 * factor
        for start in range(0, len(micro_batches), accumulate):
            self.model.zero_grad()
            results = [
                squared_error(self.model, each) for each in micro_batches[start:][:accumulate]
            ]
            (sum(loss * n for loss, n in results) / sum(n for _, n in results)).backward()
            self.adam.step()
            grad = self.model.rows.weight.grad.coalesce()
            rows, g = grad.indices()[0], grad.values()
            self.ms[rows] = 0.9 * self.ms[rows] + 0.1 * g * g
            step = factor * TABLE_RATE * g / (self.ms[rows] + 0.1).sqrt()
            self.mom[rows] = 0.5 * self.mom[rows] + step
            self.model.rows.weight.detach()[rows] -= self.mom[rows]

    def state_dict(self):
        state = dict(self.model.state_dict())
        table = {"weight": state.pop("rows.weight"), "ms": self.ms, "mom": self.mom}
        return state | {f"tables.shards.0.{name}": value for name, value in table.items()}


def whole(model):
    return dict(parallel.full_state_dict(model))


@pytest.mark.parametrize(
    ("kind", "accumulate"),
    [("plain", 2), ("distributed", 1), ("sum", 2), ("shard_state", 2), ("sharded server", 1)],
)
@pytest.mark.parametrize(
    ("sizes", "partitions"),
    [([[3, 0, 0, 2], [], [2, 4, 0, 0, 3, 2]], 1), ([[3, 2, 4], [2]], 2), ([[], [2, 3, 2]], 2)],
)
def test_ranks_without_batches_serve_the_others(on_ranks, kind, accumulate, sizes, partitions):
    def run():
        everyones = oracle.batches_of(sizes)
        own = everyones[hvd.rank() // partitions]
        model, reference, seen = Recommender("mod", partitions), Reference(), []
        optimizer = oracle.optimizer_for(kind, model)

        def loss_fn(model, batch):
            seen.extend([] if standing_in() else [len(batch[0])])
            return squared_error(model, batch)

        for factor in 1, 0.5:
            options = {"accumulate": accumulate, "learning_rate_factor": factor}
            one_epoch(model, optimizer, own, loss_fn, **options)
            reference.epoch(everyones, accumulate, factor)
        assert_same(whole(model), reference.state_dict())
        everything = oracle.joined(oracle.joined_steps(everyones))
        expected = squared_error(reference.model.eval(), everything)[0].item()
        assert_same(validation_one_epoch(model, own, loss_fn), expected)
        assert seen == sizes[hvd.rank() // partitions] * 3

    on_ranks(len(sizes) * partitions, run)


@pytest.mark.parametrize("kind", oracle.OPTIMIZERS)
def test_parallel_layers_on_several_devices(on_ranks, kind):
    def run():
        everyones = oracle.batches_of([[3, 1, 4, 2, 2], [2, 0, 5]])
        model, alone = oracle.network(), oracle.network()
        parallel.parallelize(model, {"0": PLAN["up"], "2": PLAN["down"]}, num_partitions=2)
        optimizer, own = oracle.optimizer_for(kind, model), everyones[hvd.rank() // 2]
        loss = one_epoch(model, optimizer, own, squared_error, devices=["cpu", "cpu"])
        steps = oracle.joined_steps(everyones, replicas=2)
        assert_same(loss, oracle.train_alone(alone, oracle.adam(alone), steps))
        assert_same(whole(model), dict(alone.state_dict()))

    on_ranks(4, run)


def test_a_dummy_batch_and_a_loss_over_nothing_leave_no_trace(on_ranks):
    def masked_error(model, batch):
        inputs, targets = batch
        keep = (targets != 0).double()
        return ((model(inputs) - targets).square() * keep).sum() / keep.sum(), keep.sum()

    def run():
        inputs, targets = oracle.examples(4, hvd.rank())
        model = nn.Sequential(Recommender("div"), nn.BatchNorm1d(1).double())
        own = [(inputs, targets * hvd.rank())] * (1 + 2 * hvd.rank())  # rank 0's loss is 0 / 0
        passes = []
        optimizer = oracle.adam(model)
        optimizer.register_step_post_hook(
            lambda *_: passes.append(int(model[1].num_batches_tracked))
        )
        one_epoch(model, optimizer, own, masked_error)
        assert all(value.isfinite().all() for value in model.state_dict().values())
        return passes

    assert on_ranks(2, run) == [[1, 1, 1], [1, 2, 3]]


def test_a_dummy_batch_passes_through_activation_checkpointing(on_ranks):
    def loss_fn(model, batch):
        def head(hidden):
            return checkpoint(model[1], hidden, use_reentrant=False)

        return squared_error(lambda inputs: head(model[0](inputs)), batch)

    def run():
        everyones = oracle.batches_of([[3], [2, 4]])
        model, alone = (
            nn.Sequential(norm(5).double(), oracle.network())
            for norm in (SyncBatchNorm, nn.BatchNorm1d)
        )
        one_epoch(model, oracle.adam(model), everyones[hvd.rank()], loss_fn)
        oracle.train_alone(alone, oracle.adam(alone), oracle.joined_steps(everyones))
        assert_same(model.state_dict(), alone.state_dict())

    on_ranks(2, run)


def test_a_model_of_tables_alone(on_ranks):
    def run():
        table = parallel.Table("t", 3, 1, parallel.SGD(1.0), initializer=torch.zeros(3, 1))
        tables = parallel.ShardedEmbeddingTables([table])
        own = [torch.tensor([[0], [0, 1, 1]][hvd.rank()])]
        nothing = torch.optim.SGD([{"params": []}], lr=0)
        fit(tables, nothing, own, lambda m, ids: (m({"t": ids})["t"].mean(), len(ids)), epochs=1)
        return whole(tables)["shards.0.weight"].flatten().tolist()

    assert on_ranks(2, run) == [[-0.5, -0.5, 0]] * 2


def test_a_group_whose_members_disagree_about_their_batches(on_ranks):
    def run():
        model = Recommender("div", 2)
        own = [oracle.examples(2)] * (hvd.rank() != 3)
        with pytest.raises(ValueError, match=r"ranks \[2, 3\] share a parallel layer"):
            one_epoch(model, oracle.adam(model), own, squared_error)
        devices = ["cpu"] * (1 + hvd.rank() // 2)
        with pytest.raises(ValueError, match=r"the ranks have \[1, 1, 2, 2\] devices"):
            one_epoch(model, oracle.adam(model), [], squared_error, devices=devices)

    on_ranks(4, run)


def test_a_checkpoint_moves_between_grids_and_table_layouts(on_ranks, tmp_path):
    stages = [(4, 2, "mod", "shard_state"), (3, 1, "div", "sharded server"), (3, 3, "mod", "plain")]
    stages += [(4, 2, "div", "distributed"), (2, 2, "div", "shard_state")]

    def run(step, partitions, sharding, kind):
        model = Recommender(sharding, partitions, seed=step)
        optimizer = oracle.optimizer_for(kind, model)
        if step:
            load_checkpoint(tmp_path, model, optimizer)
        parts = [part.tensor_split(hvd.size() // partitions) for part in oracle.examples(9, step)]
        one_epoch(model, optimizer, [[p[hvd.rank() // partitions] for p in parts]], squared_error)
        save_checkpoint(tmp_path, model, optimizer)
        return whole(model)

    reference = Reference()
    for step, (size, *layout) in enumerate(stages):
        reference.epoch([[oracle.examples(9, step)]])
        assert_same(on_ranks(size, run, step, *layout)[0], reference.state_dict())


def test_fit_resumes_and_averages_shards(on_ranks, tmp_path):
    everyones = oracle.batches_of([[3, 2], [4]])

    def trained(epochs, path):
        model = Recommender("mod", 2)
        optimizer = oracle.optimizer_for("shard_state", model)
        options = {"epochs": epochs, "checkpoint": path, "average_from": 1, "progress": False}
        fit(model, optimizer, everyones[hvd.rank() // 2], squared_error, **options)
        return whole(model)

    def run():
        trained(2, tmp_path)
        resumed = trained(3, tmp_path)
        assert_identical(resumed, trained(3, None))
        return resumed

    reference, samples = Reference(), []
    for _ in range(3):
        reference.epoch(everyones)
        samples.append({name: value.clone() for name, value in reference.state_dict().items()})
    got = on_ranks(4, run)[0]
    for name in "tables.shards.0.weight", "up.weight", "down.bias":
        assert_same(got[name], (samples[1][name] + samples[2][name]) / 2)
