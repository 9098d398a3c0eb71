"""fit resumes a generator wherever the data holds it. The oracle is an uninterrupted run."""

import random
import tempfile
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

import hvd
from hvd.train._loop.parts import held_by
from tests.train import oracle
from tests.train.long_runs import shuffled, train
from tests.train.test_resumed_data import warnings_of

KINDS = [
    np.random.default_rng,
    np.random.RandomState,
    random.Random,
    lambda seed: torch.Generator().manual_seed(seed),
]


def jitter(inputs, rng):
    is_torch = isinstance(rng, torch.Generator)
    return inputs + (torch.rand((), generator=rng) if is_torch else rng.random())


class Jitter(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def forward(self, inputs):
        return jitter(inputs, self.rng)


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, inputs):
        for transform in self.transforms:
            inputs = transform(inputs)
        return inputs


class OneOf:
    def __init__(self, *transforms):
        self.weighted = [(transform, 1.0) for transform in transforms]

    def __call__(self, inputs):
        return self.weighted[-1][0](inputs)


class Transformed(Dataset):
    def __init__(self, transform):
        self.examples = list(zip(*oracle.examples(9, hvd.rank()), strict=True))
        self.transform = transform

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        inputs, target = self.examples[index]
        return self.transform(inputs), target


def loader(transform=torch.clone, **options):
    return DataLoader(Transformed(transform), 3, shuffle=True, **options)


def collated(rng, examples):
    inputs, targets = default_collate(examples)
    return jitter(inputs, rng), targets


def listing(rng):
    return lambda epoch: [collated(rng, Transformed(None).examples) for _ in range(3)]


def yielding(inner):
    def batches(epoch):
        yield from inner

    return batches


def in_script(rng, name):
    script = """
def batches(epoch):
    return [(jitter(inputs, rng), targets) for inputs, targets in loader()]

class Transform:
    def __call__(self, inputs):
        return jitter(inputs, rng)
"""
    exec(script, scope := {"rng": rng, "jitter": jitter, "loader": loader, "__name__": "__main__"})
    return scope[name]


PLACES = {
    "transform": lambda rng: loader(Jitter(rng)),
    "Compose": lambda rng: loader(Compose(torch.clone, Compose(nn.Sequential(Jitter(rng))))),
    "many pairs": lambda rng: loader(OneOf(*[torch.clone] * 30, Jitter(rng))),
    "partial": lambda rng: loader(partial(jitter, rng=rng)),
    "bound method": lambda rng: loader(Jitter(rng).forward),
    "collate_fn": lambda rng: loader(collate_fn=partial(collated, rng)),
    "transform's closure": lambda rng: loader(lambda inputs: jitter(inputs, rng)),
    "default": lambda rng: loader(lambda inputs, rng=rng: jitter(inputs, rng)),
    "function's closure": listing,
    "new loaders": lambda rng: lambda epoch: loader(Jitter(rng)),
    "hidden loader": lambda rng: yielding(loader(Jitter(rng))),
    "function's global": lambda rng: in_script(rng, "batches"),
    "method's global": lambda rng: loader(in_script(rng, "Transform")()),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_generator_goes_on(on_ranks, tmp_path, place):
    def go(path, seeded, seed, steps):
        training, validation = (PLACES[place](seeded(seed + hvd.rank())) for _ in range(2))
        options = {"epochs": None, "max_steps": steps, "validation_batches": validation}
        return train(path, seed, loader=lambda _: training, **options)

    def run():
        for index, seeded in enumerate(KINDS):
            for seed, steps in enumerate([1, 3, 4, 6, 9]):  # within epochs, and at their ends
                got, said = warnings_of(partial(go, tmp_path / str(index), seeded, seed, steps))
                assert not said
            assert got == go(None, seeded, 0, 9)

    on_ranks(2, run)


def test_a_generator_that_a_function_shares_with_the_validation(on_ranks, tmp_path):
    def go(path, seed, steps):
        rng = torch.Generator().manual_seed(seed)
        options = {"epochs": None, "max_steps": steps, "validation_batches": loader(generator=rng)}
        return train(path, seed, loader=lambda _: listing(rng), **options)

    def run():
        results = [go(tmp_path, seed, steps) for seed, steps in enumerate([1, 3, 4, 5, 9])]
        assert results[-1] == go(None, 0, 9)

    on_ranks(1, run)


def test_a_missing_generator_is_named_by_its_path(on_ranks, tmp_path):
    def run():
        train(tmp_path, loader=lambda _: loader(Compose(Jitter(random.Random(0)))), epochs=1)
        return warnings_of(lambda: train(tmp_path, loader=lambda _: loader()))[1]

    ((said,),) = on_ranks(1, run)
    assert "generator `transform.transforms.0.rng` of batches" in said


def test_the_search_does_not_grow_with_the_examples():
    def visits(count):
        chain = None
        for _ in range(count):
            chain = SimpleNamespace(next=chain)
        examples = [SimpleNamespace(load=partial(int, index)) for index in range(count)]
        data = SimpleNamespace(listed=examples, keyed=dict(enumerate(examples)), chain=chain)
        return len(list(held_by({"0": data})))

    assert visits(200) == visits(2000)


def test_the_search_passes_over_what_is_not_the_datas():
    class Lazy(list):
        __iter__ = __len__ = None

    def function():
        return dead, unassigned, make, lazy, client

    dead, make, lazy = weakref.proxy(Compose()), tempfile.TemporaryFile, Lazy()
    client = mock.MagicMock()
    make().close()  # which makes tempfile's generator
    assert not any(type(value) is random.Random for _, value in held_by({"function": function}))
    unassigned = None


def persistent():
    return shuffled(num_workers=1, persistent_workers=True)


def with_set_epoch():
    (batches := persistent()).dataset.set_epoch = lambda epoch: None
    return batches


@pytest.mark.parametrize(
    ("make", "steps", "is_exact"),
    [
        (persistent, 1, True),
        (persistent, 2, False),
        (lambda: yielding(persistent()), 2, False),
        (with_set_epoch, 2, True),
        (lambda: lambda epoch: persistent(), 2, True),
    ],
)
def test_persistent_workers_resume_exactly_or_say_so(on_ranks, tmp_path, make, steps, is_exact):
    def run():
        go = partial(train, loader=lambda _: make(), epochs=3)
        go(tmp_path, max_steps=steps)
        got, said = warnings_of(lambda: go(tmp_path, 1))
        assert (got == go(None)) == is_exact
        assert ["persistent workers of batches" in each for each in said] == [True] * (not is_exact)

    on_ranks(1, run)
