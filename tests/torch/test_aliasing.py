"""Gradients that share memory, and references that outlive a broadcast."""

import time

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from tests.torch.oracle import (
    assert_like_one_process,
    assert_replicas_identical,
    error,
    flat,
    network,
    sgd,
)


class Positioned(nn.Module):
    """At batch size 1, autograd hands `position` the very gradient that `linear` then reads."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.position = nn.Parameter(torch.randn(5, 4))
        self.offset = nn.Parameter(torch.randn(20))

    def forward(self, inputs):
        hidden = self.linear(inputs)
        hidden.register_hook(lambda _: time.sleep(0.02))  # for the reductions to overtake
        return (hidden[None] + self.position.unsqueeze(0) + self.offset.view(1, 5, 4))[0]


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_gradients_that_share_memory(on_ranks, op):
    def loop(job):
        model = Positioned()
        optimizer = job.wrap(sgd(model), model, op=op)
        for step in range(3):
            optimizer.zero_grad()
            job.total(lambda rank, step=step: error(model, step, rank)).backward()
            optimizer.step()
        return model

    on_ranks(2, assert_like_one_process, loop)


@pytest.mark.parametrize("broadcasts", ["original", "wrapper"])
def test_references_to_the_groups_survive_a_broadcast(on_ranks, broadcasts):
    def run():
        torch.manual_seed(0)
        model = network()
        original = sgd(model)
        scheduler = torch.optim.lr_scheduler.StepLR(original, 1, gamma=0.5)
        wrapper = hvd.DistributedOptimizer(original)
        groups = wrapper.param_groups
        hvd.broadcast_optimizer_state({"original": original, "wrapper": wrapper}[broadcasts], 0)
        groups[0]["momentum"] = 0.25
        for step in range(3):
            wrapper.zero_grad()
            error(model, step, hvd.rank()).backward()
            wrapper.step()
            scheduler.step()
        assert (wrapper.param_groups[0]["lr"], wrapper.param_groups[0]["momentum"]) == (
            0.0125,
            0.25,
        )
        assert_replicas_identical(flat(model))

    on_ranks(2, run)


def test_an_optimizer_around_another_stays_in_touch_after_a_broadcast(on_ranks):
    class Outer(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, saved):
            self.inner.load_state_dict(saved)
            self.param_groups, self.state = self.inner.param_groups, self.inner.state

    def run():
        original = sgd(network())
        outer = Outer(Outer(hvd.DistributedOptimizer(original)))
        hvd.broadcast_optimizer_state(outer, 0)
        outer.param_groups[0]["lr"] = 0.5
        return [each.param_groups[0]["lr"] for each in (outer.inner, outer.inner.inner, original)]

    assert on_ranks(2, run) == [[0.5] * 3] * 2


def test_gradients_that_only_autograd_shares_are_not_taken_for_held(on_ranks):
    """Those would be reduced after each pass, which Max refuses."""

    def run():
        halves = [nn.Parameter(torch.zeros(2)) for _ in range(2)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(halves, 1), op=hvd.Max)
        for factor in [[5, 1], [1, 3]][hvd.rank()]:
            (torch.cat(halves) * factor).sum().backward()
        optimizer.step()
        return torch.cat(halves).tolist()

    assert on_ranks(2, run) == [[-6] * 4] * 2
