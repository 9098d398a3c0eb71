"""Ordinary Horovod scripts on a tensor x data grid, against the plain model in one process."""

import copy
import math

import pytest
import torch

import horovod.torch as hvd
from hvd import broadcast_global_variables, parallel
from tests.parallel.support import (
    GRIDS,
    assert_same_on_all_ranks,
    assert_same_weights,
    close,
    loss,
    parallel_model,
    plain_copy,
    plain_model,
    process_set,
)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.05, eps=1e-3)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def train_both(model, replica, replicas, make=adam, passes=1, clip=None, **options):
    """Train `model` on its replica's batches, and a plain copy on all, and compare them."""
    plain = plain_copy(model)
    optimizer = hvd.DistributedOptimizer(make(model), model.named_parameters(), **options)
    reference = make(plain)
    divisor = 1 if options.get("op") == hvd.Sum else replicas
    for step in range(3):
        for batch in range(step * passes, (step + 1) * passes):
            loss(model, batch, replica).backward()
            (sum(loss(plain, batch, r) for r in range(replicas)) / divisor).backward()
        if clip:
            expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.05, clip)
            assert expected > 0.05
            close(parallel.clip_grad_norm_(model.parameters(), 0.05, clip), expected)
        for stepped in optimizer, reference:
            stepped.step()
            stepped.zero_grad()
    assert_same_weights(model, plain)


@pytest.mark.parametrize(("size", "k"), [*GRIDS, (2, 1)])
def test_an_ordinary_script_trains_like_the_plain_model(on_ranks, size, k):
    def run():
        variants = [
            {},
            {"make": sgd, "op": hvd.Sum},
            {"make": sgd, "op": hvd.Sum, "passes": 2},
            {"make": sgd, "passes": 2, "backward_passes_per_step": 2, "groups": 2},
            {"make": sgd, "gradient_predivide_factor": 2.0},
            *({"make": sgd, "clip": order} for order in (2, 1, math.inf)),
        ]
        for options in variants:
            torch.manual_seed(hvd.rank())
            model = parallel_model(k)
            hvd.broadcast_parameters(model.state_dict(), 0)
            train_both(model, hvd.rank() // k, size // k, **options)
            assert_same_on_all_ranks(parallel.full_state_dict(model))

    on_ranks(size, run)


def test_named_groups_find_their_replicas(on_ranks):
    def run():
        sets = process_set([0, 3]), process_set([1, 2])
        replica = int(sets[1].included())
        for options in {}, {"make": sgd, "op": hvd.Sum, "clip": 2}:
            torch.manual_seed(hvd.rank())
            model = parallel_model(process_set=sets[replica])
            expected = hvd.broadcast_object(parallel.full_state_dict(model), 1)
            hvd.broadcast_parameters(model.state_dict(), 1)
            close(parallel.full_state_dict(model), expected)
            train_both(model, replica, 2, **options)

    on_ranks(4, run)


def test_ranks_outside_a_named_group_take_no_part(on_ranks):
    def run():
        pair = process_set([0, 2])
        if pair.included():
            train_both(parallel_model(process_set=pair), 0, 1, process_set=pair)

    on_ranks(3, run)


def test_an_optimizer_may_name_the_data_parallel_set(on_ranks):
    def run():
        torch.manual_seed(0)
        own = [process_set([0, 2]), process_set([1, 3])][hvd.rank() % 2]
        train_both(parallel_model(2), hvd.rank() // 2, 2, sgd, op=hvd.Sum, process_set=own)

    on_ranks(4, run)


@pytest.mark.parametrize(("size", "k"), [(2, 2), (4, 2)])
def test_no_broadcast_overwrites_a_shard(on_ranks, size, k):
    def run():
        broadcasts = [
            lambda m, root: hvd.broadcast_parameters(m.state_dict(), root),
            lambda m, root: hvd.broadcast_parameters(m.named_parameters(), root),
            lambda m, root: hvd.broadcast_parameters([p.data for p in m.parameters()], root),
            lambda m, root: broadcast_global_variables(root, m),
            lambda m, root: broadcast_global_variables(root, m.state_dict()),
            lambda m, root: broadcast_global_variables(root, sgd(m)),
        ]
        for number, broadcast in enumerate(broadcasts):
            root, model = number % size, parallel_model(k)
            for param in model.parameters():
                param.detach().fill_(hvd.rank())
            broadcast(model, root)
            for param in model.parameters():
                beside_root = root - root % k + hvd.rank() % k
                assert (param == (beside_root if parallel.placement_of(param) else root)).all()

    on_ranks(size, run)


def test_optimizer_state_comes_from_the_roots_group(on_ranks):
    def run():
        torch.manual_seed(0)
        model = parallel_model(2)
        trained = adam(model)
        loss(model, 0, 0).backward()
        trained.step()
        expected = copy.deepcopy(trained.state_dict())
        optimizer = torch.optim.Adam(model.parameters(), lr=7)
        if hvd.rank() == 2:
            optimizer.load_state_dict(copy.deepcopy(expected))
        with pytest.raises(ValueError, match=r"Load each shard's state on all of \[2, 3\]"):
            hvd.broadcast_optimizer_state(optimizer, 2)
        if hvd.rank() == 3:
            optimizer.load_state_dict(copy.deepcopy(expected))
        hvd.broadcast_optimizer_state(optimizer, 2)
        close(optimizer.state_dict()["state"], expected["state"], atol=0)
        assert optimizer.param_groups[0]["lr"] == 0.05

    on_ranks(4, run)


def test_a_replica_that_skips_its_batch_adds_zeros(on_ranks):
    def run():
        torch.manual_seed(0)
        model = parallel_model(2)
        plain = plain_copy(model)
        optimizer = hvd.DistributedOptimizer(sgd(model))
        if hvd.rank() < 2:
            loss(model, 0, 0).backward()
        optimizer.step()
        (loss(plain, 0, 0) / 2).backward()
        sgd(plain).step()
        assert_same_weights(model, plain)

    on_ranks(4, run)


@pytest.mark.parametrize(("size", "k"), [(2, 2), (4, 2)])
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(on_ranks, size, k):
    def run():
        layer = parallel.ColumnParallelLinear((3, 4), k, gather_out=False)
        before = layer.weight.detach().clone()
        optimizer, scaler = hvd.DistributedOptimizer(sgd(layer)), torch.amp.GradScaler("cpu", 8.0)
        scaler.scale(layer(torch.ones(3)).sum() * (math.inf if hvd.rank() == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        return torch.equal(layer.weight, before), scaler.get_scale()

    assert on_ranks(size, run) == [(True, 4.0)] * size


def test_full_state_moves_between_any_k_and_the_plain_model(on_ranks):
    def run(k, state):
        model = parallel_model(k)
        parallel.load_full_state_dict(model, state)
        return model(torch.arange(11)).detach(), parallel.full_state_dict(model)

    plain = plain_model()
    state = plain.state_dict()
    for size, k in GRIDS:
        output, state = on_ranks(size, run, k, state)[-1]
        close(output, plain(torch.arange(11)))
        close(state, plain.state_dict(), atol=0)
