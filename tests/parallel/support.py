"""What the tests of the parallel layers share. Runs on the ranks."""

import functools

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_  # noqa: F401  (before any shard)

import horovod.torch as hvd
from hvd import parallel
from hvd._runtime import process_sets

# (ranks, partitions)
GRIDS = [(1, 1), (2, 2), (3, 3), (4, 4), (4, 2)]
VOCABULARY, WIDTH, HIDDEN = 11, 5, 7  # no number of ranks above 1 divides them

get_total_norm = getattr(nn.utils, "get_total_norm", None)  # since torch 2.6; before any shard
close = functools.partial(torch.testing.assert_close, atol=1e-11, rtol=0)


def generator(seed):
    return torch.Generator().manual_seed(seed)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=generator(seed), dtype=torch.float64)


def own_part(full, like):
    """This rank's part of `full`, by the placement of the parameter `like`."""
    placement = parallel.placement_of(like)
    return full if placement is None else placement.take(full)


def process_set(ranks):
    """Tests share their jobs, so an earlier one may have added the set."""
    return process_sets.find_set(ranks) or hvd.add_process_set(ranks)


def plain_model():
    layers = [
        nn.Embedding(VOCABULARY, WIDTH),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, HIDDEN),
        nn.Tanh(),
        nn.Linear(HIDDEN, WIDTH),
        nn.Linear(WIDTH, VOCABULARY),
    ]
    return nn.Sequential(*layers).double()


def parallel_model(k=1, process_set=None):
    """The same network as `plain_model`."""
    options = {"process_set": process_set}
    layers = [
        parallel.ParallelEmbedding(VOCABULARY, WIDTH, world_size=k, **options),
        nn.LayerNorm(WIDTH),
        parallel.ColumnParallelLinear((WIDTH, HIDDEN), k, gather_out=False, **options),
        nn.Tanh(),
        parallel.RowParallelLinear((HIDDEN, WIDTH), k, input_is_parallel=True, **options),
        parallel.ColumnParallelLinear((WIDTH, VOCABULARY), k, **options),
    ]
    return nn.Sequential(*layers).double()


def plain_copy(model):
    plain = plain_model()
    plain.load_state_dict(parallel.full_state_dict(model))
    return plain


def loss(model, step, replica):
    ids, targets = torch.randint(VOCABULARY, (2, 6), generator=generator(100 * step + replica))
    return nn.functional.cross_entropy(model(ids), targets)


def assert_same_weights(model, plain):
    close(parallel.full_state_dict(model), plain.state_dict())


def assert_same_on_all_ranks(state):
    for other in hvd.allgather_object(state):
        close(other, state, atol=0)
