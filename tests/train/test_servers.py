"""The servers that span ranks, against one process on the joined batch."""

import pytest
import torch
from torch import nn

import hvd
from hvd import train
from tests.train import oracle
from tests.train.oracle import assert_identical, assert_same

SERVERS = [train.AllreduceParameterServer, train.ShardedParameterServer]


def served(server, devices=("cpu:0", "cpu:1"), manager=None):
    store = train.ParameterStore(manager)
    store.set_parameter_server(server, devices)
    return store


@pytest.mark.parametrize("kind", SERVERS)
@pytest.mark.parametrize("size", [1, 3])
def test_adam_with_unequal_numbers_of_devices(on_ranks, size, kind):
    def run():
        model, alone = oracle.network(), oracle.network()
        for each in model, alone:
            each[0].bias.requires_grad_(False)
            each.unused = nn.Parameter(torch.ones(4))
        devices = [f"cpu:{slot}" for slot in range(hvd.rank() + 1)]
        store, reference = served(kind(oracle.adam(model)), devices), oracle.adam(alone)
        for step in range(4):
            batches = [[oracle.examples(3, step, r, s) for s in range(r + 1)] for r in range(size)]
            for device, (inputs, targets) in zip(devices, batches[hvd.rank()], strict=True):
                nn.functional.mse_loss(store.call(model, device, inputs), targets).backward()
            store.update_all_parameters()
            oracle.train_alone(alone, reference, oracle.joined_steps(batches, replicas=size))
        assert_same(model.state_dict(), alone.state_dict())
        oracle.assert_replicas_identical(model.state_dict())
        assert_identical(store.get_value(model[0].weight, devices[-1], False), model[0].weight)

    on_ranks(size, run)


@pytest.mark.parametrize("kind", SERVERS)
def test_gradients_that_are_sparse_or_missing_on_some_ranks(on_ranks, kind):
    def build():
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Embedding(5, 2, sparse=True) for _ in range(3)]).double()
        return model, torch.optim.Adagrad(model.parameters(), lr=0.1, eps=0.1)

    def loss(model, rank, step):
        ids = torch.tensor([rank, step, step])
        mixed = model[1].weight[ids] if rank else model[1](ids)
        return model[0](ids).sin().sum() + mixed.sin().sum() + (rank == 1 and model[2](ids).sum())

    def run():
        (model, optimizer), (alone, reference) = build(), build()
        store = served(kind(optimizer, op=hvd.Sum), ["cpu"])
        for step in range(3):
            loss(model, hvd.rank(), step).backward()
            store.update_all_parameters()
            reference.zero_grad()
            sum(loss(alone, rank, step) for rank in range(3)).backward()
            reference.step()
        assert_same(model.state_dict(), alone.state_dict())

    on_ranks(3, run)


def test_the_sharded_server_under_bfloat16_mirrors_equals_the_allreduce_server(on_ranks):
    def trained(kind):
        model = oracle.network().float()
        server = kind(oracle.adam(model))
        store = served(server, manager=train.MirrorManager(dtype=torch.bfloat16))
        for step in range(3):
            for slot in range(2):
                inputs = oracle.examples(3, step, slot, hvd.rank())[0].bfloat16()
                store.call(model, f"cpu:{slot}", inputs).square().mean().backward()
            store.update_all_parameters()
        return model, server

    def run():
        (model, sharded), (expected, plain) = map(trained, reversed(SERVERS))
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
        elements = oracle.state_elements(sharded.optimizer)
        sharded.consolidate_state_dict()
        states = [server.optimizer.state_dict()["state"] for server in (sharded, plain)]
        torch.testing.assert_close(*states)
        return elements

    # Two moments of tensors with 35, 7 and 7 elements, and of a bias that is too small to cut.
    assert on_ranks(2, run) == [2 * (18 + 4 + 4 + 1), 2 * (17 + 3 + 3 + 1)]


def test_a_process_set(on_ranks):
    def run():
        pair = hvd.add_process_set([0, 2])
        if pair.included():
            weight = nn.Parameter(torch.zeros(3))
            optimizer = torch.optim.SGD([weight], lr=1, momentum=0.5)
            store = served(train.ShardedParameterServer(optimizer, process_set=pair), ["cpu"])
            (weight * hvd.rank()).sum().backward()
            store.update_all_parameters()
            assert weight.tolist() == [-1, -1, -1]
        hvd.remove_process_set(pair)

    on_ranks(3, run)


def test_bad_input(on_ranks):
    def run():
        model = oracle.network()
        with pytest.raises(ValueError, match=f"on rank {hvd.rank()}: LBFGS cannot be sharded"):
            train.ShardedParameterServer(torch.optim.LBFGS(model.parameters()))
        with pytest.raises(TypeError, match="got a DistributedOptimizer"):
            train.AllreduceParameterServer(oracle.optimizer_for("distributed", model))

    on_ranks(2, run)


def test_a_step_hook_on_one_rank_alone_sees_whole_gradients(on_ranks):
    def run():
        weight, seen = nn.Parameter(torch.zeros(4)), []
        optimizer = torch.optim.SGD([weight], lr=1)
        if hvd.rank() == 0:
            optimizer.register_step_pre_hook(lambda *_: seen.extend(weight.grad.tolist()))
        weight.grad = torch.full((4,), 2.0 * hvd.rank())
        train.ShardedParameterServer(optimizer).update(1)
        return weight.tolist(), seen

    assert on_ranks(2, run) == [([-1] * 4, [1] * 4), ([-1] * 4, [])]
