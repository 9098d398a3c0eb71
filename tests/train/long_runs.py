"""A run of fit that has every kind of state, and ways to interrupt it."""

import contextlib
import itertools
import os
import random
import signal

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

import hvd
from hvd import parallel
from hvd.torch import SyncBatchNorm
from hvd.train import fit, standing_in
from tests.train import oracle


class Augmented(Dataset):
    """Draws from each global generator."""

    def __init__(self, count, seed):
        self.inputs, self.targets = oracle.examples(count, seed)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = random.gauss(0, 0.1) + np.random.normal(0, 0.1) + 0.1 * torch.randn(5)
        return self.inputs[index] + noise, self.targets[index]


def own_data():
    """In threes, 2 batches on rank 0 and 5 on rank 1."""
    return Augmented(5 + 9 * hvd.rank(), hvd.rank())


def shuffled(seed=None, **options):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return DataLoader(own_data(), 3, shuffle=True, generator=generator, **options)


def network():
    layers = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(), SyncBatchNorm(7), nn.Linear(7, 1)
    return nn.Sequential(*layers).double()


def train(
    path,
    seed=0,
    *,
    kind="plain",
    build=network,
    loader=lambda seed: shuffled(),
    during=lambda model: None,
    **options,
):
    """The curve, and all ranks' weights. A resumed run is given another `seed`, to no effect."""
    for reseed in random.seed, np.random.seed, torch.manual_seed:
        reseed(seed + hvd.rank())
    model = build()
    optimizer = oracle.optimizer_for(kind, model)

    def loss_fn(model, batch):
        if not standing_in():
            during(model)
        return oracle.squared_error(model, batch)

    defaults = {"epochs": 2, "validation_batches": shuffled(), "progress": False}
    if "schedule" not in options:
        defaults["schedule"] = lr_scheduler.ExponentialLR(optimizer, 0.9)
        defaults["schedule_every"] = "step"
    curve = fit(model, optimizer, loader(seed), loss_fn, checkpoint=path, **defaults | options)
    weights = parallel.full_state_dict(model)
    return curve, {name: value.tolist() for name, value in weights.items()}


def sigterm_at(batch, rank, training=True, also=lambda: ()):
    """A `during` that signals `rank`, and the processes that `also` lists, at its n-th batch."""
    counter = itertools.count(1)

    def during(model):
        if model.training == training and next(counter) == batch and hvd.rank() == rank:
            for process in *also(), os.getpid():
                os.kill(process, signal.SIGTERM)

    return during


class Ended(Exception):
    pass


@contextlib.contextmanager
def surviving():
    """With a handler that raises, a rank outlives the SIGTERM that the block must end by."""

    def handler(number, frame):
        raise Ended

    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    except Ended:
        assert signal.getsignal(signal.SIGTERM) is handler
    else:
        raise AssertionError("fit has returned")
    finally:
        signal.signal(signal.SIGTERM, earlier)
