"""hvd.parallel, hvd.train and elastic states on a GPU, against plain torch in one CPU process.

The simulator does not notice a tensor that was left on the CPU, so mind each `.to(device)`.
"""

import os
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import hvd
from hvd import parallel, train
from hvd.torch import SyncBatchNorm, elastic
from tests.elastic.stored import new_job


def assert_close(ours, expected):
    for own, other in zip(ours, expected, strict=True):
        np.testing.assert_allclose(own.tolist(), other.tolist(), rtol=0, atol=1e-6)


def network(seed=0, width=5, norm=nn.Identity):
    torch.manual_seed(seed)
    layers = nn.Linear(3, width), nn.Tanh(), norm(width), nn.Linear(width, 1)
    return nn.Sequential(*layers).double()


def batch(*seed):
    """Three inputs and a target in each row."""
    return torch.from_numpy(np.random.default_rng(seed).standard_normal((4, 4)))


def loss_of(model, rows):
    return functional.mse_loss(model(rows[:, :3]), rows[:, 3:])


def step(model, optimizer, *batches):
    optimizer.zero_grad()
    loss = loss_of(model, torch.cat(batches))
    loss.backward()
    optimizer.step()
    return loss.item()


def test_split_layers_their_loss_and_clipping_equal_the_plain_model(on_devices):
    def language_model():
        torch.manual_seed(0)
        layers = nn.Embedding(11, 6), nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6), nn.Linear(6, 11)
        return nn.Sequential(*layers).double()

    def run(model, device, cross_entropy, clip):
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.5), []
        for tokens, targets in np.random.default_rng(0).integers(11, size=(3, 2, 7)):
            optimizer.zero_grad()
            logits = model(torch.tensor(tokens, device=device))
            loss = cross_entropy(logits, torch.tensor(targets, device=device), label_smoothing=0.1)
            loss.backward()
            seen += [loss, clip(model.parameters(), 0.1)]
            optimizer.step()
        return seen

    def body(torch, device):
        column, row = parallel.ColumnSplit(False), parallel.RowSplit(input_is_parallel=True)
        plan = {"0": parallel.VocabSplit(), "1": column, "3": row, "4": column}
        model, alone = parallel.parallelize(language_model().to(device), plan), language_model()
        assert_close(
            run(model, device, parallel.vocab_parallel_cross_entropy, parallel.clip_grad_norm_),
            run(alone, "cpu", functional.cross_entropy, nn.utils.clip_grad_norm_),
        )
        assert_close(parallel.full_state_dict(model).values(), alone.state_dict().values())

    on_devices(2, body)


def test_dropout_is_alike_on_shared_activations_and_unlike_on_split_ones(on_devices):
    def body(torch, device):
        torch.manual_seed(hvd.rank())
        column = parallel.ColumnParallelLinear((4, 200), 2, gather_out=False, device=device)
        row = parallel.RowParallelLinear((200, 100), 2, input_is_parallel=True, device=device)
        split = functional.dropout(column(torch.ones(1, 4, device=device)))
        shared = functional.dropout(row(split))
        return (split == 0).tolist(), (shared == 0).tolist()

    (split, shared), (other_split, other_shared) = on_devices(2, body)
    assert split != other_split
    assert shared == other_shared
    assert 20 < np.sum(shared) < 80


def test_sharded_tables_equal_one_embedding_even_if_a_rank_has_no_ids(on_devices, tmp_path):
    ids = [[[1, 5, 5, 12], [0, 5, 7, 2]], [[3, 1, 1, 9], []]]  # by step and rank, in two bags

    def bags(ids, device):
        offsets = torch.tensor([0, len(ids) // 2], device=device)
        return torch.tensor(ids, dtype=torch.int64, device=device), offsets

    def body(torch, device):
        torch.manual_seed(0)
        alone = nn.EmbeddingBag(13, 4, dtype=torch.float64)
        table = parallel.Table("t", 13, 4, parallel.Adagrad(0.5), "mean", "mod", alone.weight)
        tables, loaded = (
            parallel.ShardedEmbeddingTables([table], device=device, dtype=torch.float64)
            for _ in range(2)
        )
        optimizer = torch.optim.Adagrad([alone.weight], 0.5, initial_accumulator_value=0.1, eps=0)
        for by_rank in ids:
            own, offsets = bags(by_rank[hvd.rank()], device)
            vectors = tables({"t": parallel.Bags(own, offsets=offsets)})["t"]
            vectors.sin().sum().backward()
            tables.step()
            expected = [alone(*bags(each, "cpu")) for each in by_rank]
            optimizer.zero_grad()
            (torch.cat(expected).sin().sum() / 2).backward()
            optimizer.step()
            assert_close([vectors], [expected[hvd.rank()]])
        tables.save(tmp_path)
        loaded.load(tmp_path)
        assert_close([loaded.shards[0].weight], [alone.weight[hvd.rank() :: 2]])

    on_devices(2, body)


def test_fit_on_uneven_data_resumes_and_equals_one_process(on_devices, tmp_path):
    counts = [(3, 1), (0, 2)]  # of batches, by epoch and rank

    def body(torch, device):
        for epochs in 1, 2:
            model = network(epochs - 1, norm=SyncBatchNorm).to(device)
            curve = train.fit(
                model,
                torch.optim.Adam(model.parameters(), lr=0.01),
                lambda e: [batch(e, i, hvd.rank()) for i in range(counts[e][hvd.rank()])],
                lambda model, rows: (loss_of(model, rows), len(rows)),
                epochs=epochs,
                validation_batches=[batch(9, hvd.rank())],
                devices=[device],
                checkpoint=tmp_path,
                progress=False,
            )

        alone = network(norm=nn.BatchNorm1d)
        optimizer = torch.optim.Adam(alone.parameters(), lr=0.01)
        for epoch, (held, result) in enumerate(zip(counts, curve, strict=True)):
            total = 0
            for i in range(max(held)):
                batches = [batch(epoch, i, rank) for rank in range(2) if i < held[rank]]
                total += step(alone.train(), optimizer, *batches) * len(batches)
            validation = loss_of(alone.eval(), torch.cat([batch(9, 0), batch(9, 1)])).item()
            assert result.training_loss == pytest.approx(total / sum(held))
            assert result.validation_loss == pytest.approx(validation)
        assert_close(model.state_dict().values(), alone.state_dict().values())

    on_devices(2, body)


def test_a_store_with_mirrors_on_the_gpu_and_the_host_equals_one_process(on_devices):
    def body(torch, device):
        model, alone = network().to(device), network()
        ours, plain = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, alone))
        store, devices = train.ParameterStore(copy=True), [device, "cpu:1"]
        store.set_parameter_server(train.AllreduceParameterServer(ours), devices)
        for number in range(3):
            for slot, name in enumerate(devices):
                rows = batch(number, hvd.rank(), slot).to(name)
                functional.mse_loss(store.call(model, name, rows[:, :3]), rows[:, 3:]).backward()
            store.update_all_parameters()
            step(alone, plain, *(batch(number, *place) for place in np.ndindex(2, 2)))
        assert_close(model.parameters(), alone.parameters())

    on_devices(2, body)


@pytest.mark.parametrize("kind", ["Adam", "ASGD"])  # the second has scalars on the GPU
def test_sharded_state_through_a_checkpoint_equals_one_process(on_devices, tmp_path, kind):
    width = 5501  # so that one gradient is scattered, and unevenly

    def body(torch, device):
        def build(seed):
            model = network(seed, width).to(device)
            plain = getattr(torch.optim, kind)(model.parameters(), lr=1e-3)
            return model, hvd.DistributedOptimizer(plain, shard_state=True)

        model, optimizer = build(0)
        for number in range(4):
            if number == 2:
                train.save_checkpoint(tmp_path, model, optimizer)
                drawn = torch.rand(3, device=device)
                model, optimizer = build(1)
                train.load_checkpoint(tmp_path, model, optimizer)
                assert torch.equal(torch.rand(3, device=device), drawn)
            step(model, optimizer, batch(number, hvd.rank()).to(device))
        own = optimizer.state[model[0].weight]["exp_avg" if kind == "Adam" else "ax"]
        assert (own.device, own.numel()) == (device, (3 * width + 1 - hvd.rank()) // 2)

        alone = network(0, width)
        optimizer = getattr(torch.optim, kind)(alone.parameters(), lr=1e-3)
        for number in range(4):
            step(alone, optimizer, batch(number, 0), batch(number, 1))
        assert_close(model.parameters(), alone.parameters())

    on_devices(2, body)


def test_an_elastic_state_syncs_restores_and_resumes_on_its_device(on_devices, tmp_path):
    @elastic.run
    def two_steps(state):
        for _ in range(2):
            rows = batch(int(state.count), hvd.rank()).to(state.count.device)
            step(state.model, state.optimizer, rows)
            state.count = state.count + 1
            state.commit()
            step(state.model, state.optimizer, rows)
            state.restore()

    def body(torch, device):
        for job in range(2):
            model = network(job + hvd.rank()).to(device)
            optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.01))
            count = torch.tensor(10 * hvd.rank(), device=device)
            state = elastic.TorchState(model, optimizer, count=count)
            settings = {"HVD_COMMIT_DIR": str(tmp_path), "HVD_RESUME": "1"}
            with mock.patch.dict(os.environ, settings), new_job():
                two_steps(state)
        assert (state.count.device, state.count.item()) == (device, 4)
        assert {entry["exp_avg"].device for entry in optimizer.state.values()} == {device}

        alone = network()
        optimizer = torch.optim.Adam(alone.parameters(), lr=0.01)
        for number in range(4):
            step(alone, optimizer, batch(number, 0), batch(number, 1))
        assert_close(model.parameters(), alone.parameters())

    on_devices(2, body)


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(on_devices, fused):
    def body(torch, device):
        model, alone = network().to(device), network()
        ours = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.01, fused=fused))
        plain = torch.optim.Adam(alone.parameters(), 0.01)
        scaler = torch.amp.GradScaler(device.type, init_scale=1024)
        for number in range(4):
            ours.zero_grad()
            loss = loss_of(model, batch(number, hvd.rank()).to(device))
            scaler.scale(loss * (np.inf if (number, hvd.rank()) == (2, 1) else 1)).backward()
            scaler.step(ours)
            scaler.update()
            if number != 2:
                step(alone, plain, batch(number, 0), batch(number, 1))
        assert scaler.get_scale() == 512
        assert_close(model.parameters(), alone.parameters())

    on_devices(2, body)
