"""Ranks that build their optimizers in different orders."""

import pytest
import torch
from torch import nn

import horovod.torch as hvd


def wrap(weights, **options):
    return hvd.DistributedOptimizer(
        torch.optim.SGD(weights.values(), 1), weights.items(), **options
    )


def model(value, *names):
    return {name: nn.Parameter(torch.full((2,), float(value))) for name in names}


def backward(*models):
    sum(weight.sum() for weights in models for weight in weights.values()).backward()


def in_own_order(items):
    return items[:: -1 if hvd.rank() else 1]


@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum])
def test_twins_that_are_swapped_raise_before_any_weight_changes(on_ranks, op):
    def run():
        models = in_own_order([model(1, "twin"), model(2, "twin")])
        optimizers = [wrap(weights, op=op) for weights in models]
        backward(*models)
        for optimizer in optimizers:
            with pytest.raises(ValueError, match=r"ranks 0 and 1 built .* in different orders"):
                optimizer.step()
        return sorted(weights["twin"][0].item() for weights in models)

    assert on_ranks(2, run) == [[1, 2]] * 2


@pytest.mark.parametrize(("last", "decay"), [(1, 0), (0, 0.1)])
def test_one_weight_or_one_setting_tells_twins_apart(on_ranks, last, decay):
    def run():
        params = [nn.Parameter(torch.tensor([0.0] * 9999 + [value])) for value in (0, last)]
        plain = [torch.optim.SGD(params[:1], 1), torch.optim.SGD(params[1:], 1, weight_decay=decay)]
        optimizers = [hvd.DistributedOptimizer(each) for each in in_own_order(plain)]
        sum(params).sum().backward()
        for optimizer in optimizers:
            with pytest.raises(ValueError, match="different orders"):
                optimizer.step()

    on_ranks(2, run)


def test_one_name_in_common_is_enough_to_raise(on_ranks):
    def run():
        models = [model(0, "actor", "head"), model(0, "critic", "head")]
        optimizers = in_own_order([wrap(weights) for weights in in_own_order(models)])
        backward(*models)
        for optimizer in optimizers:
            with pytest.raises(ValueError, match="different orders"):
                optimizer.step()

    on_ranks(2, run)


def test_distinct_names_may_come_in_any_order_and_weights_may_differ(on_ranks):
    def run():
        models = [model(hvd.rank(), "first"), model(5 + hvd.rank(), "second")]
        optimizers = in_own_order([wrap(weights) for weights in in_own_order(models)])
        backward(*models)
        for optimizer in optimizers:
            optimizer.step()
        return models[0]["first"][0].item(), models[1]["second"][0].item()

    assert on_ranks(2, run) == [(-1, 4), (0, 5)]


def test_a_rank_may_join_before_its_first_step(on_ranks):
    def run():
        weights = model(0, "late")
        optimizer = wrap(weights)
        for steps in 2 * hvd.rank(), 1:
            for _ in range(steps):
                optimizer.zero_grad()
                backward(weights)
                optimizer.step()
            hvd.broadcast_parameters(weights, hvd.join())
        return weights["late"][0].item()

    assert on_ranks(2, run) == [-2, -2]
