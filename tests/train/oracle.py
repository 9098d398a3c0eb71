"""Small float64 problems, and one process that trains on their joined batches."""

import itertools

import torch
from torch import nn
from torch.testing import assert_close

import hvd
from hvd import train

OPTIMIZERS = ["plain", "distributed", "shard_state", "sharded server"]


def network(seed=0):
    """Its sizes do not divide among 2, 3 or 4 ranks."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).double()


def examples(count, *seed):
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    data = torch.randn(count, 6, generator=generator, dtype=torch.float64)
    return data[:, :5], data[:, 5:]


def batches_of(sizes, make=examples):
    """Every rank's batches, given their sizes."""
    return [[make(n, rank, i) for i, n in enumerate(own)] for rank, own in enumerate(sizes)]


def squared_error(model, batch):
    inputs, targets = batch
    return (model(inputs) - targets).square().sum() / len(inputs), len(inputs)


def adam(model):
    # With a large eps the gradient's scale matters, to which Adam is otherwise blind.
    return torch.optim.Adam(model.parameters(), lr=0.05, eps=0.1, weight_decay=0.01)


def optimizer_for(kind, model, make=adam):
    optimizer = make(model)
    if kind == "sharded server":
        train.ShardedParameterServer(optimizer)
    elif kind != "plain":
        options = {"distributed": {}, "sum": {"op": hvd.Sum}, "shard_state": {"shard_state": True}}
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options[kind])
    return optimizer


def joined(batches):
    return tuple(torch.cat(parts) for parts in zip(*batches, strict=True))


def joined_steps(everyones, accumulate=1, replicas=1):
    """For each step, the batches of all its accumulation steps as one."""
    micro_batches = [
        [batch for own in everyones for batch in own[start : start + replicas]]
        for start in range(0, max(map(len, everyones)), replicas)
    ]
    micro_batches = [batches for batches in micro_batches if len(joined(batches)[0])]
    starts = range(0, len(micro_batches), accumulate)
    return [joined(itertools.chain(*micro_batches[start : start + accumulate])) for start in starts]


def train_alone(model, optimizer, batches, loss_fn=squared_error):
    total = count = 0
    for batch in batches:
        optimizer.zero_grad()
        loss, n = loss_fn(model, batch)
        loss.backward()
        optimizer.step()
        total, count = total + loss.item() * n, count + n
    return total / count if count else float("nan")


def assert_same(got, expected):
    assert_close(got, expected, atol=1e-11, rtol=0, equal_nan=True)


def assert_identical(got, expected):
    assert_close(got, expected, atol=0, rtol=0)


def assert_replicas_identical(value):
    for other in hvd.allgather_object(value):
        assert_identical(other, value)


def state_elements(optimizer):
    tensors = [value for state in optimizer.state.values() for value in state.values()]
    return sum(tensor.numel() for tensor in tensors if getattr(tensor, "ndim", 0))
