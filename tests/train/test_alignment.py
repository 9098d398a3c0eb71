"""Ranks that start unlike, or that a callback treats unlike, train one model or raise."""

import pytest
import torch
from torch import nn

import hvd
from hvd import train
from hvd.train import fit, one_epoch, validation_one_epoch
from tests.train import oracle
from tests.train.oracle import assert_identical, assert_same, squared_error

SIZES = [[3, 2], [4]]


def own_batches():
    return oracle.batches_of(SIZES)[hvd.rank()]


def steps():
    return oracle.joined_steps(oracle.batches_of(SIZES))


@pytest.mark.parametrize("kind", oracle.OPTIMIZERS)
@pytest.mark.parametrize("unlike", ["weights", "rate", "moments"])
def test_one_epoch_starts_from_rank_0(on_ranks, kind, unlike):
    def build(rank):
        model = oracle.network(rank * (unlike == "weights"))
        optimizer = oracle.adam(model)
        oracle.train_alone(model, optimizer, [oracle.examples(3, rank * (unlike == "moments"))])
        optimizer.param_groups[0]["lr"] *= 1 + rank * (unlike == "rate")
        return model, optimizer

    def run():
        (model, optimizer), (alone, reference) = build(hvd.rank()), build(0)
        optimizer = oracle.optimizer_for(kind, model, lambda _: optimizer)
        loss = one_epoch(model, optimizer, own_batches(), squared_error)
        assert_same(loss, oracle.train_alone(alone, reference, steps()))
        assert_same(model.state_dict(), alone.state_dict())

    on_ranks(2, run)


def test_weights_that_may_be_a_ranks_own_are_refused_and_kept(on_ranks):
    def run():
        model = oracle.network(hvd.rank())
        problem = "the parameter 0.weight differs between ranks 0 and 1"
        with pytest.raises(ValueError, match=problem):
            validation_one_epoch(model, own_batches(), squared_error)
        with pytest.raises(ValueError, match=problem):
            one_epoch(model, oracle.adam(model[2]), own_batches(), squared_error)
        model[0].requires_grad_(False)
        with pytest.raises(ValueError, match=problem):
            one_epoch(model, oracle.adam(model), own_batches(), squared_error)
        assert_identical(model.state_dict(), oracle.network(hvd.rank()).state_dict())
        rounded = oracle.network()
        rounded[0].weight.detach().mul_(1 + 1e-14 * hvd.rank())
        validation_one_epoch(rounded, own_batches(), squared_error)

    on_ranks(2, run)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128, torch.int8])
def test_one_element_of_a_frozen_table_that_differs(on_ranks, dtype):
    def run():
        table = nn.Parameter(torch.ones(1000, 16, dtype=dtype).T, requires_grad=False)
        model = nn.ParameterDict({"empty": torch.ones(0), "scalar": torch.ones(()), "table": table})
        validation_one_epoch(model, [], squared_error)
        table[-1, -1] += hvd.rank() == 2
        with pytest.raises(ValueError, match="the parameter table differs between ranks 0 and 2"):
            validation_one_epoch(model, [], squared_error)

    on_ranks(3, run)


def test_moments_that_differ_in_one_row_become_rank_0s(on_ranks):
    def run():
        model = nn.Embedding(1000, 16)
        optimizer = oracle.adam(model)
        model.weight.detach().zero_()
        model(torch.tensor(998 + hvd.rank())).sum().backward()
        optimizer.step()
        one_epoch(model, optimizer, [], squared_error)
        assert optimizer.state[model.weight]["exp_avg"][:, 0].nonzero().tolist() == [[998]]

    on_ranks(2, run)


def test_a_lazy_model_is_compared_once_it_has_values(on_ranks):
    def trained(loop, seed, **options):
        torch.manual_seed(seed)
        model = nn.LazyLinear(1, dtype=torch.float64)
        loop(model, oracle.adam(model), own_batches(), squared_error, **options)
        return model.state_dict()

    def run():
        for loop, options in (one_epoch, {}), (fit, {"epochs": 1, "progress": False}):
            oracle.assert_replicas_identical(trained(loop, 0, **options))
            with pytest.raises(ValueError, match="the parameter weight differs"):
                trained(loop, hvd.rank(), **options)

    on_ranks(2, run)


def test_optimizers_that_list_the_parameters_in_other_orders(on_ranks):
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False)).double()
        optimizer = torch.optim.SGD(list(model.parameters())[:: -1 if hvd.rank() else 1], 0.1)
        with pytest.raises(ValueError, match="in the same order"):
            one_epoch(model, optimizer, own_batches(), squared_error)
        with pytest.raises(ValueError, match="in one order"):
            train.AllreduceParameterServer(optimizer).update(1)

    on_ranks(2, run)


@pytest.mark.parametrize("kind", [train.AllreduceParameterServer, train.ShardedParameterServer])
def test_a_server_refuses_ranks_that_start_unlike(on_ranks, kind):
    def run():
        model, alone = oracle.network(hvd.rank()), oracle.network()
        server = kind(oracle.adam(model))
        with pytest.raises(ValueError, match="parameter 0 differs between ranks 0 and 1"):
            server.update(1)
        hvd.broadcast_global_variables(0, model)
        squared_error(model, oracle.examples(3))[0].backward()
        server.update(1)
        oracle.train_alone(alone, oracle.adam(alone), [oracle.examples(3)])
        assert_same(model.state_dict(), alone.state_dict())

    on_ranks(2, run)


def test_a_rank_may_join_before_a_servers_first_update(on_ranks):
    def run():
        model, alone = oracle.network(), oracle.network()
        server = train.AllreduceParameterServer(oracle.adam(model))
        if hvd.rank() == 0:
            squared_error(model, oracle.examples(3))[0].backward()
            server.update(1)
            oracle.train_alone(alone, oracle.adam(alone), [oracle.examples(3)])
        hvd.join()
        assert_same(model.state_dict(), alone.state_dict())
        with pytest.raises(ValueError, match="differs between ranks 0 and 1"):
            server.update(1)  # rank 1 has missed a step

    on_ranks(2, run)


@pytest.mark.parametrize("kind", oracle.OPTIMIZERS)
def test_a_callback_that_acts_on_rank_0_alone(on_ranks, kind):
    def shrink(model, optimizer):
        optimizer.param_groups[0]["lr"] /= 2
        model[0].weight.detach().mul_(0.9)

    def run():
        model, alone = oracle.network(), oracle.network()
        optimizer, reference = oracle.optimizer_for(kind, model), oracle.adam(alone)
        callback = None if hvd.rank() else lambda _: shrink(model, optimizer)
        options = {"epochs": 3, "callback": callback, "progress": False}
        fit(model, optimizer, own_batches(), squared_error, **options)
        for _ in range(3):
            oracle.train_alone(alone, reference, steps())
            shrink(alone, reference)
        assert_same(model.state_dict(), alone.state_dict())

    on_ranks(2, run)


def check_mirrors(build, loss_fn):
    everyones = oracle.batches_of([[2, 3, 1, 4, 2, 2]])
    (model, optimizer), (alone, reference) = build(), build()
    one_epoch(model, optimizer, everyones[0], loss_fn, devices=["cpu", "cpu"])
    oracle.train_alone(alone, reference, oracle.joined_steps(everyones, replicas=2), loss_fn)
    assert_same(model.state_dict(), alone.state_dict())


def test_mirrors_have_a_parameters_attributes_and_follow_a_buffer_that_a_hook_moves(on_ranks):
    def build():
        model = oracle.network()
        model.register_buffer("scale", torch.ones((), dtype=torch.float64))
        model[0].weight.decay = 0.5
        optimizer = oracle.adam(model)
        optimizer.register_step_post_hook(lambda *_: model.scale.data.mul_(0.5))
        return model, optimizer

    def loss_fn(model, batch):
        loss, count = squared_error(model, (batch[0] * model.scale, batch[1]))
        penalties = (getattr(p, "decay", 0) * p.square().sum() for p in model.parameters())
        return loss + sum(penalties), count

    on_ranks(1, check_mirrors, build, loss_fn)


def test_mirrors_follow_a_frozen_teacher_that_a_hook_moves(on_ranks):
    def build():
        model = nn.ModuleList([oracle.network(0), oracle.network(1).requires_grad_(False)])

        def follow(*_):
            for student, teacher in zip(*(each.parameters() for each in model), strict=True):
                teacher.data.lerp_(student.data, 0.5)

        optimizer = oracle.adam(model[0])
        optimizer.register_step_post_hook(follow)
        return model, optimizer

    def loss_fn(model, batch):
        return squared_error(model[0], (batch[0], model[1](batch[0])))

    on_ranks(1, check_mirrors, build, loss_fn)
