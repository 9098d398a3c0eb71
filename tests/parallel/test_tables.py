"""Sharded tables against whole ones that are fed the joined batches."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import horovod.torch as hvd
from hvd import _collectives, parallel
from hvd.parallel import SGD, Bags, RMSProp, ShardedEmbeddingTables, Table
from tests.parallel.support import close, generator, process_set, randn
from tests.parallel.tables import RMSPROP, WholeTables, backward, batch, build, loss


def where(name="items"):
    return {"num_shards": hvd.size(), "shard_id": hvd.rank(), "table_name": name}


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("sharding", ["div", "mod"])
def test_lookups_and_steps_match_whole_tables(on_ranks, size, sharding):
    def run():
        tables = build(sharding)
        whole = WholeTables(tables)
        full = whole.state["shards.1.weight"]
        own = full.tensor_split(size)[hvd.rank()] if sharding == "div" else full[hvd.rank() :: size]
        assert torch.equal(tables.shards[1].weight, own)
        for step in range(9):
            inputs, batches = batch(step, hvd.rank()), [batch(step, rank) for rank in range(size)]
            outputs, expected = tables(inputs), list(map(whole, batches))
            assert list(outputs) == list(inputs)
            close(outputs, expected[hvd.rank()])
            loss(outputs).backward()
            (sum(map(loss, expected)) / size).backward()
            if len(inputs["user"]):
                slope = batches[hvd.rank()]["history"].weights.grad * size
                close(inputs["history"].weights.grad, slope)
            if step not in (2, 3, 4):  # these accumulate
                tables.step()
                whole.step()
                close(parallel.full_state_dict(tables), whole.state)

    on_ranks(size, run)


def test_rmsprop_equals_tensorflows_kernel(on_ranks):
    import tensorflow as tf

    def gradients(step, rank):
        ids = torch.randint(50, (12,), generator=generator(10 * step + rank))
        return ids, randn(12, 8, seed=10 * step + rank).float()

    def run(start):
        tables = ShardedEmbeddingTables([Table("items", 50, 8, RMSPROP, sharding="mod")])
        tables.load_rmsprop_parameters(*(m[hvd.rank() :: 3] for m in start), **where())
        for step in range(6):
            ids, slopes = gradients(step, hvd.rank())
            tables({"items": ids})["items"].backward(slopes)
            tables.step(0.1 / (step + 1))
        return tables.retrieve_rmsprop_parameters(**where())

    start = np.random.default_rng(0).random((3, 50, 8), np.float32)
    shards = on_ranks(3, run, start)
    variables = [tf.Variable(matrix) for matrix in start]
    for step in range(6):
        ids, slopes = map(torch.cat, zip(*(gradients(step, r) for r in range(3)), strict=True))
        rows, positions = tf.unique(ids.numpy())  # the kernel would step once for each repeat
        tf.raw_ops.ResourceSparseApplyRMSProp(
            **{key: v.handle for key, v in zip(("var", "ms", "mom"), variables, strict=True)},
            lr=0.1 / (step + 1),
            rho=0.8,
            momentum=0.5,
            epsilon=0.01,
            grad=tf.math.unsorted_segment_sum(slopes.numpy() / 3, positions, len(rows)),
            indices=rows,
        )
    for rank, shard in enumerate(shards):
        for found, variable in zip(shard[:3], variables, strict=True):
            np.testing.assert_allclose(found, variable.numpy()[rank::3], rtol=0, atol=5e-7)


def test_a_run_stopped_in_mid_accumulation_resumes_exactly(on_ranks):
    def run():
        first, second = build(dtype=torch.float32), build(seed=1, dtype=torch.float32)
        backward(first, 0)
        first.step()
        for step in 1, 2:
            backward(first, step)
        backward(second, 7)  # which the load must drop
        memory = second.shards[1].weight.data_ptr()
        saved = [matrix.numpy() for matrix in first.retrieve_rmsprop_parameters(**where())]
        second.load_rmsprop_parameters(*saved, num_shards=3, shard_id=hvd.rank(), table_id=1)
        assert second.shards[1].weight.data_ptr() == memory
        results = []
        for tables in first, second:
            backward(tables, 3)
            tables.step()
            results.append(tables.retrieve_rmsprop_parameters(**where()))
        close(*results, atol=0)
        assert not results[0].gradient_accumulators.any()

    on_ranks(3, run)


def test_a_row_whose_gradients_cancel_still_steps_and_an_unused_row_does_not(on_ranks):
    def run():
        tables = ShardedEmbeddingTables([Table("items", 4, 2, RMSProp(0.1, 0.5, 0.5))])
        ones = torch.ones(2, 2)
        marker = np.ones((2, 2), np.int32).view(np.float32)  # TensorFlow's cleared accumulator
        for cleared in None, torch.zeros(2, 2), marker:
            tables.load_rmsprop_parameters(ones, ones, ones, cleared, **where())
            (tables({"items": torch.tensor([0, 2])})["items"].sum() * (-1) ** hvd.rank()).backward()
            tables.load_rmsprop_parameters(
                *tables.retrieve_rmsprop_parameters(**where()), **where()
            )
            tables.step()
            for matrix in tables.retrieve_rmsprop_parameters(**where())[:3]:
                assert matrix.tolist() == [[0.5, 0.5], [1, 1]]

    on_ranks(2, run)


def test_an_idle_rank_serves_the_others_and_touches_no_rows(on_ranks):
    def run():
        tables = build()
        whole = WholeTables(tables)
        for step in range(4):
            with tables.idle() if hvd.rank() == 1 else contextlib.nullcontext():
                outputs = tables(batch(step, hvd.rank()))
            assert any(output.any() for output in outputs.values()) == (
                hvd.rank() == 0 and step > 0
            )
            loss(outputs).backward()
            tables.step(gradient_scale=2)
            loss(whole(batch(step, 0))).backward()
            whole.step()
        close(parallel.full_state_dict(tables), whole.state)

    on_ranks(2, run)


def test_an_ordinary_script_leaves_the_shards_alone(on_ranks):
    def run():
        pair = process_set([0, 2])
        for among in None, pair:
            if among is None or among.included():
                model = nn.ModuleList([build(seed=hvd.rank(), process_set=among), nn.Linear(2, 2)])
                before = parallel.full_state_dict(model[0])
                if among is None:
                    hvd.broadcast_parameters(model.state_dict(), 0)
                assert len(list(model.parameters())) == 2
                loss(model[0](batch(1, hvd.rank()))).backward()
                model[0].zero_grad()
                model[0].step()
                close(parallel.full_state_dict(model[0]), before, atol=0)

    on_ranks(3, run)


def test_a_seed_gives_the_same_tables_however_they_are_split(on_ranks):
    def run(sharding):
        torch.manual_seed(0)
        initializers = {"default": None, "given": nn.init.uniform_}
        tables = ShardedEmbeddingTables(
            [Table(name, 10_001, 16, None, "sum", sharding, f) for name, f in initializers.items()]
        )
        return torch.stack(list(parallel.full_state_dict(tables).values()))

    weights = [on_ranks(size, run, how)[0] for size, how in [(1, "div"), (3, "div"), (4, "mod")]]
    assert all(torch.equal(weight, weights[0]) for weight in weights)
    default, given = weights[0]
    assert default.abs().max() <= 2 / 4
    assert default.std() == pytest.approx(0.8796 / 4, rel=0.01)  # of a normal cut at 2
    assert given.mean() == pytest.approx(0.5, rel=0.01)
    assert len(given.unique(dim=0)) == 10_001


def test_each_distinct_id_travels_once_and_rates_scale(on_ranks):
    def run():
        table = Table("t", 4, 1, SGD(1.0), initializer=nn.init.zeros_)
        tables = ShardedEmbeddingTables([table], dtype=torch.bfloat16)
        sent, alltoall = [], _collectives.alltoall
        _collectives.alltoall = lambda x, *args, **kw: (
            sent.append(x.numel()) or alltoall(x, *args, **kw)
        )
        try:
            weights = torch.tensor([1.0] * 64 + [0] * 2)  # the last bag would divide by zero
            bags = Bags(torch.tensor([0, 3] * 33), torch.tensor([64, 2]), weights=weights)
            tables({"t": bags})["t"].sum().backward()
        finally:
            _collectives.alltoall = alltoall
        # Besides, the counts carry three numbers for each rank, and the gradients one.
        assert sent == [2 + 6, 2, 2, 2 + 2]
        tables.step(learning_rate_factor=0.5)
        return parallel.full_state_dict(tables)["shards.0.weight"].flatten().tolist()

    assert on_ranks(2, run) == [[-0.25, 0, 0, -0.25]] * 2
