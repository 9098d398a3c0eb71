"""What each release wrote for torch opens with its values, and training goes on from it."""

import pickle
import pkgutil

import numpy as np
import pytest
import torch
from torch import nn

import hvd
from hvd import parallel, train
from tests.compat import samples
from tests.compat.releases import WRITERS, resume
from tests.train.oracle import assert_identical, assert_same

both_pickles = pytest.mark.parametrize("suffix", ["pickle", "pt"])


def load(path):
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False)
    return pickle.loads(path.read_bytes())


def load_safely(path, allowed):
    """torch matches `allowed` with the file by module and name, so these must stay."""
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, weights_only=True)


def assert_has_the_values(found):
    for name, (kind, attributes) in samples.VALUES.items():
        assert type(found[name]) is kind
        for key, expected in attributes.items():
            value = getattr(found[name], key)
            assert value.equal(expected) if torch.is_tensor(value) else value == expected, key
    for name in samples.COMPRESSORS:
        assert found[name] is getattr(hvd.Compression, name)
    assert (found["compression"], found["op"]) == (hvd.Compression, hvd.Sum)
    assert (type(found["set"]), found["set"].ranks) == (hvd.ProcessSet, [1])


def assert_has_the_others(found):
    for name, (kind, argument) in samples.ERRORS.items():
        assert (type(found[name]), found[name].args) == (kind, (argument,))
    assert found["hosts"].skip_sync is True
    assert found["global set"] is hvd.global_process_set


def assert_the_values_work(found):
    subset, rows = hvd.add_process_set(found["set"]), samples.wave(5, 2)
    assert subset.included() == (hvd.rank() == 1)
    assert hvd.remove_process_set(subset)
    assert hvd.allreduce(found["slices"]).indices.equal(samples.IDS.repeat(2))
    assert list(found["sampler"]) == [0, 2, 4]

    tables = parallel.ShardedEmbeddingTables([found["table"]], dtype=torch.float64)
    weighted = rows[samples.IDS] * samples.wave(4, 1)
    assert_same(tables({"t": found["bags"]})["t"], torch.stack([weighted[0], weighted[1:].sum(0)]))

    block = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2))
    block.width = 4
    model = samples.filled(nn.Sequential(nn.Embedding(5, 2), block))
    expected = model(samples.IDS)
    plan = {"0": "vocab", "1": "heads", "1.0": "column", "1.1": "row"}
    parallel.parallelize(model, {name: found[style] for name, style in plan.items()})
    assert (block.width, block[0].weight.shape) == (2, (2, 2))
    assert_same(model(samples.IDS), expected)


def assert_at_step(steps, model):
    assert_same(dict(parallel.full_state_dict(model)), dict(samples.model_alone(steps)[1]))


def assert_takes_its_second_step(model, optimizer):
    assert_at_step(1, model)
    assert_same(samples.step_model(model, optimizer), samples.model_alone(2)[0])
    assert_at_step(2, model)


def test_pickled_values(on_ranks, release):
    def run():
        found = load(release / "values.pickle")
        assert_has_the_values(found)
        assert_has_the_others(found)
        assert_the_values_work(found)

    on_ranks(WRITERS, run)


def test_values_under_weights_only(on_ranks, release):
    def run():
        allowed = [kind for kind, _ in samples.VALUES.values()] + [hvd.ProcessSet, hvd.Compression]
        allowed += [getattr(hvd.Compression, name) for name in samples.COMPRESSORS]
        found = load_safely(release / "values.pt", allowed)
        assert_has_the_values(found)
        assert_the_values_work(found)

    on_ranks(WRITERS, run)


def test_a_pickled_parallel_model_with_its_optimizer(on_ranks, release):
    def run():
        model, optimizer = load(release / f"model-{hvd.rank()}.pickle")
        layer = model["built"][1]
        assert type(layer) is parallel.ColumnParallelLinear
        placement = parallel.placement_of(layer.weight)
        assert (placement.shape, placement.dim) == ((3, 2), 0)
        assert placement.ranges == [(range(2),), (range(2, 3),)][hvd.rank()]
        assert (placement.group.process_set.ranks, placement.group.replicas()) == ([0, 1], None)
        assert model["converted"][5].weight is model["converted"][0].weight
        assert "ParallelEmbedding" in repr(model)
        model["tables"].zero_grad()
        assert_takes_its_second_step(model, optimizer)

    on_ranks(WRITERS, run)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_parallel_model_saved_whole(on_ranks, release, weights_only):
    def run():
        path = release / f"model-{hvd.rank()}.pt"
        if weights_only:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            model = load_safely(path, list(map(pkgutil.resolve_name, names)))
        else:
            model = load(path)
        assert_at_step(1, model)
        loss = samples.layers_loss(model) + samples.tables_loss(model["tables"])
        assert_same(loss.item(), samples.model_alone(2)[0])
        model["tables"].step()  # on the gradients that were pending
        assert_same(dict(parallel.full_state_dict(model["tables"])), samples.tables_alone(2)[1])

    on_ranks(WRITERS, run)


def test_a_state_dict_of_shards_loads_on_its_own_rank(on_ranks, release):
    def run():
        model = load(release / f"model-{hvd.rank()}.pt")
        for tensor in model.state_dict().values():
            tensor.zero_()
        with pytest.raises(ValueError, match="shard"):
            model.load_state_dict(load_safely(release / f"state-dict-{1 - hvd.rank()}.pt", []))
        model.load_state_dict(load_safely(release / f"state-dict-{hvd.rank()}.pt", []))
        assert_at_step(1, model)

    on_ranks(WRITERS, run)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_checkpoint(on_ranks, release, size):
    def run():
        model = samples.parallel_model(samples.Transposed)
        optimizer = hvd.DistributedOptimizer(samples.adam(model), model.named_parameters())
        state = train.load_checkpoint(release / "checkpoint", model, optimizer)
        expected = samples.loop_state()
        assert_identical(state.pop("tensors"), expected.pop("tensors"))
        assert repr(state) == repr(expected)  # which also shows the types
        assert state["numpy"][1].dtype == np.float32
        assert_takes_its_second_step(model, optimizer)

    on_ranks(size, run)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_table_save(on_ranks, release, size):
    def run():
        tables = samples.tables()
        tables.load(release / "tables")
        assert_same(dict(parallel.full_state_dict(tables)), samples.tables_alone(1)[1])
        tables.step()  # on the gradients that were pending
        assert_same(dict(parallel.full_state_dict(tables)), samples.tables_alone(2)[1])

    on_ranks(size, run)


@both_pickles
@pytest.mark.parametrize("kind", samples.WRAPPERS)
def test_a_wrapped_optimizer(on_ranks, release, kind, suffix):
    def run():
        model, optimizer = load(release / f"optimizers-{hvd.rank()}.{suffix}")[kind]
        assert isinstance(optimizer, torch.optim.Adam)
        for name, value in samples.WRAPPERS[kind].items():
            if name not in ("compression", "groups", "shard_state"):  # which are no attributes
                assert getattr(optimizer, name) == value
        if kind == "subset":
            assert hvd.add_process_set(optimizer.process_set).ranks == [0]
        else:
            assert optimizer.process_set is hvd.global_process_set
        how = {
            "tuned": {"gradients": samples.sum_in_fp16, "parts": 2},
            "adasum": {"gradients": None, "updates": samples.adasum},
            "subset": {"gradients": None},
        }.get(kind, {})
        for step in 1, 2:
            samples.step_wrapped(model, optimizer, step)
        assert_same(list(model.parameters()), samples.replicas_alone(3, **how)[hvd.rank()])
        assert optimizer.state[model[0].weight]["exp_avg"].numel() == (
            3 if kind == "sharded" else 6
        )

    on_ranks(WRITERS, run)


@pytest.mark.parametrize("kind", samples.SERVERS)
def test_a_parameter_store(on_ranks, release, kind):
    def run():
        model, store = load(release / f"stores-{hvd.rank()}.pickle")[kind]
        assert store.get_manager().nbytes == 2 * sum(p.nbytes for p in model.parameters())
        for step in 1, 2:
            samples.step_stored(model, store, step)
        gradients = None if kind == "local" else samples.mean
        expected = samples.replicas_alone(3, gradients, parts=2, scale=0.5)[hvd.rank()]
        assert_same(list(model.parameters()), expected)

    on_ranks(WRITERS, run)


@both_pickles
def test_a_sync_batch_norm(on_ranks, release, suffix):
    def run():
        layer = load(release / f"batch-norm.{suffix}")
        plain = samples.filled(nn.BatchNorm1d(3, momentum=0.3))
        for step in 0, 1:
            outputs = plain(torch.cat([samples.batch(step, rank) for rank in range(WRITERS)]))
        assert_same(layer(samples.batch(1, hvd.rank())), outputs.chunk(WRITERS)[hvd.rank()])
        assert_same(layer.state_dict(), plain.state_dict())

    on_ranks(WRITERS, run)


def assert_holds_the_public_objects(state):
    assert_has_the_values(state.values)
    assert_has_the_others(state.values)
    assert_the_values_work(state.values)
    assert state.names["hvd:rank"]() == hvd.rank()
    assert state.names == {path: pkgutil.resolve_name(path) for path in state.names}


def test_a_commit_of_an_object_state(on_ranks, release):
    def run():
        state = hvd.elastic.ObjectState(values=None, names=None)
        assert_holds_the_public_objects(resume(state, release / "object-state.commit"))

    on_ranks(WRITERS, run)


def test_a_commit_of_a_torch_state(on_ranks, release):
    def run():
        state = samples.torch_state("sharded", values=None, names=None)
        assert_holds_the_public_objects(resume(state, release / "torch-state.commit"))
        assert (state.scheduler.last_epoch, state.sampler.epoch) == (1, 3)
        assert list(state.sampler) == [[2, 4, 6], [3, 5, 7]][hvd.rank()]
        samples.step_wrapped(state.model, state.optimizer, 1)
        assert_same(list(state.model.parameters()), samples.replicas_alone(2)[hvd.rank()])

    on_ranks(WRITERS, run)


def test_a_commit_of_a_state_of_the_users_own(on_ranks, release):
    def run():
        return resume(samples.Tally(0), release / "own-state.commit").count

    assert on_ranks(WRITERS, run) == [7, 7]
