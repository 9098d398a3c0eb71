"""A step is right even if some ranks reduce gradients before its last micro-batch or mirror."""

import itertools
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hvd
from hvd.train import one_epoch
from tests.train import oracle
from tests.train.oracle import assert_same, squared_error


def reading(model):
    def loss_fn(model, batch):
        assert all(p.grad is None or p.grad.isfinite().all() for p in model.parameters())
        return squared_error(model, batch)

    return loss_fn


def keeping(model):
    kept = {}

    def loss_fn(model, batch):
        kept.update({param: param.grad for param in model.parameters()})
        return squared_error(model, batch)

    return loss_fn


def in_a_flat_buffer(model):
    params = list(model.parameters())
    sizes = [param.numel() for param in params]
    views = torch.zeros(sum(sizes), dtype=torch.float64).split(sizes)

    def loss_fn(model, batch):
        for param, view in zip(params, views, strict=True):
            if param.grad is None:
                param.grad = view.view_as(param).zero_()
        return squared_error(model, batch)

    return loss_fn


def in_a_hook(model):
    def read(param):
        assert param.grad.isfinite().all()

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(read)
    return squared_error


def in_halves(model):
    """Each reentrant checkpoint is a pass of its own, so a gradient seems complete too early."""

    def predict(inputs):
        inputs = inputs.clone().requires_grad_()
        return sum(checkpoint(model, inputs, use_reentrant=True) for _ in range(2)) / 2

    return lambda _, batch: squared_error(predict, batch)


@pytest.mark.parametrize("kind", ["distributed", "sum", "shard_state"])
@pytest.mark.parametrize(
    ("habit", "replicas"),
    [
        (in_halves, None),
        *itertools.product([reading, keeping, in_a_flat_buffer, in_a_hook], [None, 2]),
    ],
)
def test_unequal_batches_keep_their_weights(on_ranks, habit, replicas, kind):
    def run():
        draw = random.Random(0)
        for _ in range(6):
            sizes = [draw.choices(range(6), k=draw.randrange(9)) for _ in range(hvd.size())]
            everyones, accumulate = oracle.batches_of(sizes), draw.randint(1, 4)
            devices = replicas and ["cpu"] * replicas
            model, alone = oracle.network(), oracle.network()
            optimizer, own = oracle.optimizer_for(kind, model), everyones[hvd.rank()]
            one_epoch(model, optimizer, own, habit(model), accumulate=accumulate, devices=devices)
            steps = oracle.joined_steps(everyones, accumulate, replicas or 1)
            oracle.train_alone(alone, oracle.adam(alone), steps)
            assert_same(model.state_dict(), alone.state_dict())

    on_ranks(3, run)
