"""Training loops that are drawn at random, each against one process on the joined batch."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from tests.torch.oracle import Heads, backward, count_missing_as_zeros, error

RANKS = 3
HAS_SCALER = hasattr(torch.amp, "GradScaler")  # for the CPU, since torch 2.3


class Wide(Heads):
    """With a parameter that is large enough to be scattered."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Parameter(torch.randn(5000, 4))

    def through(self, head):
        return lambda inputs: super(Wide, self).through(head)(inputs) + self.wide.sin().mean(0)


class Loop:
    """All ranks, and the one process, make the same draws."""

    def __init__(self, job, seed, shard_state):
        self.job, self.model = job, Wide()
        self.draw = draw = random.Random(seed)
        kind = draw.choice([torch.optim.SGD, torch.optim.AdamW])
        self.announced = draw.choice([1, 1, 2, 3])
        self.optimizer = job.wrap(
            kind(self.model.parameters(), 0.05, weight_decay=0.1),
            self.model,
            op=draw.choice([hvd.Sum, hvd.Average]),
            backward_passes_per_step=self.announced,
            groups=draw.choice([None, 2, 5]),
            shard_state=shard_state,
        )
        scales = draw.random() < 0.3 and HAS_SCALER
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2) if scales else None

    def happens(self, chance):
        return self.draw.random() < chance

    def one_pass(self, ranks, overflows=False):
        """Through every head, or through one of each rank's own."""
        data, is_usual = self.draw.randrange(1000), self.happens(0.6)
        heads = [range(4) if is_usual else [self.draw.randrange(4)] for _ in range(RANKS)]

        def loss(rank):
            if rank not in ranks:
                return None
            total = sum(error(self.model.through(head), data, rank) for head in heads[rank])
            return total * torch.inf if overflows and rank == ranks[0] else total

        total = self.job.total(loss)
        if self.scaler:
            total = self.scaler.scale(torch.ones(()) if total is None else total)
        backward(total if total is not None and total.requires_grad else None)

    def gradients(self):
        draw, params = self.draw, list(self.model.parameters())
        if self.happens(0.15):
            self.one_pass(range(RANKS))  # which is dropped
        draw.choice([self.optimizer, self.model]).zero_grad(set_to_none=self.happens(0.7))
        counts = [draw.choice([self.announced, self.announced, 1, 4])] * RANKS
        if self.happens(0.3):
            counts = [draw.randrange(4) for _ in range(RANKS)]
            counts[draw.randrange(RANKS)] += 1
        overflows = self.happens(0.2) and self.scaler
        for index in range(max(counts)):
            self.one_pass([rank for rank in range(RANKS) if index < counts[rank]], overflows)
        if draw.randrange(4 * RANKS) in self.job.ranks:
            assert len([param.grad for param in params]) == len(params)
        if self.happens(0.3):
            hvd.barrier()
        count_missing_as_zeros(self.job, self.model)
        if self.happens(0.15):
            self.job.synchronize(self.optimizer)
        if self.happens(0.4):
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(params, 0.1)

    def step(self):
        if self.happens(0.2):
            head = self.draw.choice(self.model.heads)
            head.requires_grad_(not head.weight.requires_grad)
            head.zero_grad()
        if self.happens(0.2):
            getattr(self.optimizer, "consolidate_state_dict", list)()
            if self.happens(0.5):
                self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
            else:
                self.model, self.optimizer = pickle.loads(
                    pickle.dumps((self.model, self.optimizer))
                )
        if self.scaler:
            self.gradients()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif self.happens(0.3):
            self.optimizer.step(self.gradients)
        else:
            self.gradients()
            self.optimizer.step()


@pytest.mark.parametrize("shard_state", [False, True])
@pytest.mark.parametrize("seed", range(24))
def test_a_drawn_loop_ends_with_the_weights_of_one_process(check, seed, shard_state):
    def train(job):
        loop = Loop(job, seed, shard_state)
        for _ in range(10):
            loop.step()
        return loop.model

    check(train, size=RANKS, tolerance=1e-8)
