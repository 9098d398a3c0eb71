"""Runs one training loop twice: over the ranks, and as one process on the joined batch."""

import contextlib
import warnings

import torch
from torch import nn

import horovod.torch as hvd


class Distributed:
    """The loop's view of the job. `ranks` are those whose data this process handles."""

    def __init__(self):
        self.ranks = [hvd.rank()]

    def wrap(self, optimizer, model=None, **options):
        names = None if model is None else model.named_parameters()
        return hvd.DistributedOptimizer(optimizer, names, **options)

    def total(self, loss_of_rank):
        return loss_of_rank(hvd.rank())

    def loss(self, model, step):
        return self.total(lambda rank: error(model, step, rank))

    def synchronize(self, optimizer):
        optimizer.synchronize()

    def skip_synchronize(self, optimizer):
        return optimizer.skip_synchronize()


class OneProcess:
    def __init__(self):
        self.ranks = list(range(hvd.size()))
        self.divisor = hvd.size()

    def wrap(self, optimizer, model=None, op=hvd.Average, **options):
        self.divisor = 1 if op == hvd.Sum else hvd.size()
        return optimizer

    def total(self, loss_of_rank):
        losses = [loss for loss in map(loss_of_rank, self.ranks) if loss is not None]
        return sum(losses) / self.divisor if losses else None

    def loss(self, model, step):
        if self.divisor == 1:
            return self.total(lambda rank: error(model, step, rank))
        inputs, targets = zip(*(batch(step, rank) for rank in self.ranks), strict=True)
        return nn.functional.mse_loss(model(torch.cat(inputs)), torch.cat(targets))

    def synchronize(self, optimizer):
        pass

    def skip_synchronize(self, optimizer):
        return contextlib.nullcontext()


def batch(step, rank):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(5, 4, generator=generator), torch.randn(5, 4, generator=generator)


def error(model, step, rank):
    inputs, targets = batch(step, rank)
    return nn.functional.mse_loss(model(inputs), targets)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(4, 4)
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def through(self, head):
        return lambda inputs: self.heads[head](self.trunk(inputs).tanh())


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.1, **{"momentum": 0.5} | options)


def backward(loss):
    if loss is not None:
        loss.backward()


def count_missing_as_zeros(job, model):
    """Horovod's rule, applied to the one process."""
    if len(job.ranks) > 1:
        for param in model.parameters():
            if param.grad is None and param.requires_grad:
                param.grad = torch.zeros_like(param)


def flat(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def assert_replicas_identical(values):
    everyones = hvd.allgather(values[None])
    assert all(torch.equal(other, values) for other in everyones), everyones


def assert_like_one_process(loop, *args, dtype=torch.float64, tolerance=1e-11):
    """`loop(job, *args)` trains and returns a model. Any warning is a failure."""
    torch.set_default_dtype(dtype)
    try:
        results = []
        for job in Distributed(), OneProcess():
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                results.append(flat(loop(job, *args)))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_replicas_identical(results[0])
    torch.testing.assert_close(*results, atol=tolerance, rtol=0)
