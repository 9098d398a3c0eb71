"""A resumed run reads the batches of an uninterrupted one, or says that it does not."""

import dataclasses
import random
import warnings
from collections import UserDict
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

import hvd
from hvd.train import ParameterStore, _checkpoint, fit, load_checkpoint
from hvd.train._checkpoint import pieces
from hvd.train._loop import reading, replicas
from hvd.train._loop.batches import batch_checksum
from tests.train import long_runs, oracle
from tests.train.long_runs import Augmented, shuffled, sigterm_at, surviving, train
from tests.train.test_max_steps import persistent, unsynchronised

DRAWS = {  # a bound method would reach the ranks with a copy of its generator
    "torch": lambda count: int(torch.randint(count, ())),
    "python": lambda count: random.randrange(count),
    "numpy": lambda count: np.random.randint(count),
}


class Buffered(IterableDataset):
    """Shuffles through a buffer, in which the examples wait with their augmentation."""

    def __init__(self, draw, count=24, size=8):
        self.draw, self.size, self.data = draw, size, Augmented(count - 3 * hvd.rank(), hvd.rank())

    def __iter__(self):
        held = []
        for index in range(len(self.data)):
            held.append(self.data[index])
            if len(held) == self.size:
                yield held.pop(self.draw(len(held)))
        yield from held


class Rounds:
    """A sampler that draws again and again."""

    def __iter__(self):
        for _ in range(3):
            yield from torch.randperm(8).tolist()


class Shuffling:
    """A sampler with a generator of its own, of any library."""

    def __init__(self, generator):
        self.rng = generator

    def __iter__(self):
        if isinstance(self.rng, torch.Generator):
            return iter(torch.randperm(9, generator=self.rng).tolist())
        self.rng.shuffle(order := list(range(9)))
        return iter(order)


def drawing(model):
    random.gauss(0, 1), np.random.normal()  # as dropout does from torch's


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function()
    return result, [str(each.message) for each in caught if "fit" in str(each.message)]


@pytest.mark.parametrize("case", [*DRAWS, "sampler"])
def test_data_that_shares_a_generator_with_the_model(on_ranks, tmp_path, case):
    def loader(seed):
        if case == "sampler":
            return DataLoader(Augmented(8, hvd.rank()), 3, sampler=Rounds())
        return DataLoader(Buffered(DRAWS[case]), 3)

    def run():
        options = {"loader": loader, "during": drawing}
        expected = train(None, **options)
        for seed, steps in enumerate([3, 5, 7, 12]):
            train(tmp_path / "resumed", seed, max_steps=steps, **options)
        assert warnings_of(lambda: train(tmp_path / "resumed", 9, **options)) == (expected, [])
        assert train(tmp_path / "saved", save_every_steps=3, **options) == expected

    on_ranks(2, run)


@pytest.mark.parametrize("by_function", [False, True])
@pytest.mark.parametrize(
    "seeded",
    [
        np.random.default_rng,
        np.random.RandomState,
        random.Random,
        lambda seed: torch.Generator().manual_seed(seed),
    ],
)
def test_a_samplers_own_generator_goes_on(on_ranks, tmp_path, seeded, by_function):
    def run():
        examples = list(zip(*oracle.examples(9), range(9), strict=True))
        seen = []

        def loss_fn(model, batch):
            seen.extend(batch[2].tolist())
            return oracle.squared_error(model, batch[:2])

        def go(steps):
            loader = DataLoader(examples, 3, sampler=Shuffling(seeded(hvd.rank())))
            model = long_runs.network()
            arguments = model, oracle.optimizer_for("plain", model)
            batches = (lambda epoch: loader) if by_function else loader
            fit(*arguments, batches, loss_fn, max_steps=steps, checkpoint=tmp_path, progress=False)

        for steps in 3, 7, 9, 12:  # at the ends of epochs, and within one
            assert warnings_of(partial(go, steps)) == (None, [])
        sampler = Shuffling(seeded(hvd.rank()))
        assert seen == [index for _ in range(4) for index in sampler]

    on_ranks(2, run)


class Late(Shuffling):
    """Makes its generator, and more, as it is first read."""

    def __init__(self, seeded):
        self.seeded = seeded

    def __iter__(self):
        if not hasattr(self, "rng"):
            self.rng, self.first = self.seeded(), [0, 1, 2]
        return iter([*self.first, *super().__iter__()][:9])


def sampled(path, steps, sampler, drawer=None, by_function=False):
    """`train` on three batches an epoch. The `drawer` draws from the samplers' generators too."""
    samplers = sampler(), sampler()
    training, validation = (DataLoader(Augmented(9, 0), 3, sampler=each) for each in samplers)

    def draw(_):
        for each in samplers:
            each.rng.random()

    options = {"loader": lambda _: (lambda epoch: training) if by_function else training}
    options |= {drawer: draw} if drawer else {}
    return train(path, epochs=None, max_steps=steps, validation_batches=validation, **options)


@pytest.mark.parametrize("by_function", [False, True])
@pytest.mark.parametrize("case", ["during", "callback", "late"])
def test_a_samplers_generator_that_others_use_or_is_made_late(
    on_ranks, tmp_path, case, by_function
):
    def run():
        seeded = partial(np.random.default_rng, hvd.rank())
        go = partial(sampled, sampler=lambda: Shuffling(seeded()), drawer=case)
        if case == "late":
            go = partial(sampled, sampler=lambda: Late(seeded))
        for steps in 1, 3, 4, 6, 9:
            got, said = warnings_of(partial(go, tmp_path, steps, by_function=by_function))
            assert not said
        assert got == go(None, 9)

    on_ranks(2, run)


@pytest.mark.parametrize(
    "other", [np.random.default_rng, random.Random, lambda s: torch.Generator().manual_seed(s)]
)
def test_another_kind_of_generator_is_reported(on_ranks, tmp_path, other):
    def run():
        sampled(tmp_path, 4, lambda: Shuffling(np.random.Generator(np.random.MT19937(0))))
        (curve, _), said = warnings_of(lambda: sampled(tmp_path, 9, lambda: Shuffling(other(0))))
        assert len(curve) == 3
        assert sum("generator `rng` of batches, which is now missing or" in s for s in said) == 1

    on_ranks(1, run)


class Part(Augmented):
    def __init__(self, seed):
        super().__init__(1, seed)
        self.rng = random.Random(seed)

    def __getitem__(self, index):
        return self.inputs[index] + self.rng.gauss(0, 1), self.targets[index]


def test_many_generators_are_saved_in_as_few_tensors_as_one(on_ranks, tmp_path):
    def go(path, parts, **options):
        loader = DataLoader(ConcatDataset(map(Part, range(parts))), parts // 2)
        return train(path, loader=lambda _: loader, epochs=3, **options)

    def run():
        counts, write = [], pieces.Writer.write

        def counting(self, *arguments):
            counts.append(len(self._tensors))
            return write(self, *arguments)

        with mock.patch.object(pieces.Writer, "write", counting):
            go(tmp_path / "few", 4, max_steps=3)
            go(tmp_path / "many", 40, max_steps=3)
        assert counts[:2] == counts[2:]
        assert go(tmp_path / "many", 40) == go(None, 40)

    on_ranks(1, run)


def test_a_model_on_none_of_the_devices_is_saved_with_its_latest_buffers(on_ranks, tmp_path):
    def run():
        options = {"devices": ["cpu", "cpu"], "build": unsynchronised}
        options |= {"loader": lambda _: [oracle.examples(3, index) for index in range(6)]}
        with mock.patch.object(replicas, "ParameterStore", partial(ParameterStore, copy=True)):
            _, weights = train(tmp_path / "resumed", max_steps=2, **options)
            load_checkpoint(tmp_path / "resumed", model := unsynchronised())
            assert {name: each.tolist() for name, each in model.state_dict().items()} == weights
            expected = train(None, **options)
            assert train(tmp_path / "resumed", 1, **options) == expected
            assert train(tmp_path / "saved", save_every_steps=1, **options) == expected

    on_ranks(1, run)


@pytest.mark.parametrize(("size", "is_exact"), [(2, True), (60, False)])
def test_only_the_latest_states_are_kept(on_ranks, tmp_path, size, is_exact):
    def run():
        options = {"loader": lambda _: DataLoader(Buffered(DRAWS["torch"], 120, size), 3)}
        options |= {"epochs": 1}
        with mock.patch.object(reading, "_MOST_STATES", 4):
            train(tmp_path, max_steps=15, **options)
            got, said = warnings_of(lambda: train(tmp_path, **options))
        assert (got == train(None, **options)) == is_exact == (not said)

    on_ranks(1, run)


def test_another_order_is_reported(on_ranks, tmp_path):
    def loader(seed):
        return DataLoader(Buffered(lambda count: seed * hvd.rank()), 3)

    def run():
        train(tmp_path, max_steps=3, loader=loader)
        return warnings_of(lambda: train(tmp_path, 1, loader=loader))[1]

    (said,), nothing = on_ranks(2, run)
    assert "within epoch 0, but rank 1's next batch is not what it was" in said
    assert not nothing


def test_augmentation_alone_is_neither_noted_nor_reported(on_ranks, tmp_path):
    def run():
        with mock.patch.object(reading, "_Trail", side_effect=AssertionError):
            train(tmp_path, max_steps=3)
            assert warnings_of(lambda: train(tmp_path, 1)) == (train(None), [])

    on_ranks(2, run)


def test_an_error_in_the_next_batch_stops_no_save(on_ranks, tmp_path):
    def batches(epoch):
        yield from [oracle.examples(3)] * 2
        raise ZeroDivisionError

    def run():
        with pytest.raises(ZeroDivisionError):
            train(tmp_path, loader=lambda _: batches, save_every_steps=2)
        return load_checkpoint(tmp_path, long_runs.network())["steps"]

    assert on_ranks(1, run) == [2]


def test_persistent_workers_after_a_signal_in_the_first_validation(on_ranks, tmp_path):
    def run():
        with surviving():
            train(tmp_path, loader=persistent, during=sigterm_at(1, 0, training=False))
        assert train(tmp_path, 1, loader=persistent) == train(None, loader=persistent)

    on_ranks(1, run)


def test_persistent_workers_and_a_checkpoint_without_a_position(on_ranks, tmp_path):
    def run():
        save = _checkpoint.save
        with mock.patch.object(_checkpoint, "save", lambda *arguments: save(*arguments[:-1])):
            train(tmp_path, loader=persistent, epochs=1)
        assert train(tmp_path, 1, loader=persistent) == train(None, loader=persistent)

    on_ranks(1, run)


@pytest.mark.parametrize("steps", [2, 3, 4])
@pytest.mark.parametrize("lasting", [shuffled, persistent])
def test_lasting_loaders_that_functions_give(on_ranks, tmp_path, lasting, steps):
    def go(path, seed, **options):
        training, validation = lasting(0), lasting(0)
        options |= {"loader": lambda _: lambda epoch: training, "epochs": 3}
        return train(path, seed, validation_batches=lambda epoch: validation, **options)

    def run():
        go(tmp_path, 0, max_steps=steps)
        assert go(tmp_path, 1) == go(None, 0)

    on_ranks(1, run)


def test_what_a_checksum_sees():
    @dataclasses.dataclass
    class Fields:
        value: object

    def batches(value):
        tensor = torch.full((2, 3), value, dtype=torch.bfloat16).T
        return [tensor, np.full(2, value), str(value), Fields([value]), UserDict(ids=tensor)]

    assert len(set(map(batch_checksum, batches(1) + batches(2)))) == 10
    assert batch_checksum(batches(1)) == batch_checksum(batches(1))
    assert batch_checksum({"a": 1, "b": object()}) == batch_checksum({"b": object(), "a": 1})
    batch_checksum([torch.eye(2).to_sparse(), torch.empty(0), np.array([None]), "\ud800"])
