"""What pin.py stores of whole runs. Files were made from these recipes, so change none."""

import random

import torch
from torch.utils.data import DataLoader, Dataset

import hvd
from tests.compat import samples, surface

STOPPED_AT = 6  # in the middle of the second epoch


class Noisy(Dataset):
    """With a generator of its own, beside its loader's."""

    def __init__(self, rank):
        self.rows, self.rng = samples.wave(8, 3, phase=100 * rank), random.Random(rank)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.rng.random()


def loader(rank):
    return DataLoader(Noisy(rank), 2, shuffle=True, generator=torch.Generator().manual_seed(rank))


def loss_fn(model, batch):
    return model(batch).square().mean(), len(batch)


def train(path, steps):
    model = samples.network()
    options = {"checkpoint": path, "save_every_steps": 5, "keep_last": 2, "progress": False}
    batches = loader(hvd.rank())
    hvd.train.fit(model, samples.adam(model), batches, loss_fn, max_steps=steps, **options)
    return list(model.parameters())


def train_alone(steps, ranks):
    model, loaders = samples.network(), [loader(rank) for rank in range(ranks)]
    optimizer, batches = samples.adam(model), []
    while len(batches) < steps:
        batches += map(torch.cat, zip(*map(list, loaders), strict=True))
    for batch in batches[:steps]:
        optimizer.zero_grad()
        loss_fn(model, batch)[0].backward()
        optimizer.step()
    return list(model.parameters())


def own_network(rank):
    model = samples.network()
    model[0].bias.data += rank
    return model


def save_unlike_ranks(path):
    hvd.train.save_checkpoint(path, own_network(hvd.rank()), state={"line": 10 * hvd.rank()})


def benchmark(*flags):
    sweep = "allreduce", "-b", "4", "-e", "64"
    status, output = surface.run_command("hvd-bench", *sweep, *map(str, flags))
    assert not status, output
