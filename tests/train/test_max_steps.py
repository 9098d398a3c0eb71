"""Runs of fit that stop within an epoch, against one process and against one that goes through."""

import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import hvd
from hvd.train import fit, load_checkpoint, save_checkpoint
from tests.train import long_runs, oracle
from tests.train.long_runs import Augmented, shuffled, train
from tests.train.oracle import assert_same, squared_error
from tests.train.test_parallel_models import Recommender

SIZES = [[3, 2, 4, 1, 2], [5, 2]]


def plain_fit(batches=None, **options):
    model = oracle.network()
    batches = oracle.batches_of(SIZES)[hvd.rank()] if batches is None else batches
    curve = fit(model, oracle.adam(model), batches, squared_error, progress=False, **options)
    return curve, model.state_dict()


@pytest.mark.parametrize(("accumulate", "max_steps"), [(1, 0), (1, 7), (1, 10), (2, 3), (2, 5)])
def test_it_takes_so_many_steps(on_ranks, accumulate, max_steps):
    def run():
        called, own = [], oracle.batches_of(SIZES)[hvd.rank()]
        options = {"accumulate": accumulate, "callback": called.append, "validation_batches": own}
        curve, weights = plain_fit(max_steps=max_steps, **options)
        alone, steps = oracle.network(), oracle.joined_steps(oracle.batches_of(SIZES), accumulate)
        optimizer, expected = oracle.adam(alone), []
        for epoch, start in enumerate(range(0, max_steps, len(steps))):
            loss = oracle.train_alone(alone, optimizer, steps[: max_steps - start])
            validation = squared_error(alone, oracle.joined(steps))[0].item()
            expected.append((epoch, loss, validation, validation, 0.05))
        assert_same([tuple(result) for result in curve], expected)
        assert_same(weights, alone.state_dict())
        assert called == curve[: max_steps // len(steps)]

    on_ranks(2, run)


def test_the_earlier_limit_wins(on_ranks):
    def run():
        return [len(plain_fit(epochs=2, max_steps=steps)[0]) for steps in (4, 99)]

    assert on_ranks(2, run) == [[1, 2]] * 2


class Endless(IterableDataset):
    def __iter__(self):
        return (example for _ in itertools.count() for example in long_runs.own_data())


def distributed(seed):
    data = Augmented(23, 0)
    return DataLoader(data, 3, sampler=DistributedSampler(data, hvd.size(), hvd.rank()))


def whole_batches(seed):
    """Its sampler draws once more when it is asked for a batch after the last."""
    data, generator = Augmented(6 + 9 * hvd.rank(), 0), torch.Generator().manual_seed(seed)
    return DataLoader(data, 3, shuffle=True, generator=generator)


def persistent(seed):
    data = torch.utils.data.TensorDataset(*oracle.examples(9, hvd.rank()))
    return DataLoader(data, 3, shuffle=True, num_workers=1, persistent_workers=True)


def centred():
    """Its buffers steer the forward pass, and each device has its own."""
    return nn.Sequential(Centred(), *long_runs.network())


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(5, dtype=torch.float64))

    def forward(self, inputs):
        if self.training:
            self.mean.data.lerp_(inputs.mean(0), 0.5)
        return inputs - self.mean


def unsynchronised():
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 1)).double()


CASES = {
    "global generator": (10, {"keep_best": True, "average_from": 0}),
    "own generator": (10, {"loader": whole_batches, "kind": "distributed"}),
    "DistributedSampler": (8, {"loader": distributed, "kind": "sharded server"}),
    "workers": (4, {"loader": lambda _: shuffled(num_workers=2), "accumulate": 3}),
    "persistent workers": (6, {"loader": persistent}),
    "accumulation": (6, {"accumulate": 2, "kind": "shard_state"}),
    "devices": (6, {"devices": ["cpu", "cpu"], "build": centred}),
    "no dummy batches": (6, {"devices": ["cpu", "cpu"], "build": unsynchronised}),
    "a rank without batches": (10, {"loader": lambda _: shuffled() if hvd.rank() else []}),
    "a factor": (10, {"schedule": lambda epoch, loss: 0.3 + torch.rand(()).item()}),
    "a model in eval mode": (10, {"build": lambda: long_runs.network().eval()}),
    "tables": (10, {"build": lambda: Recommender("mod")}),
    "an endless stream": (5, {"loader": lambda _: DataLoader(Endless(), 3), "epochs": None}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_after_each_step(on_ranks, tmp_path, case):
    def run():
        last, options = CASES[case]
        expected = train(None, max_steps=last, **options)
        for steps in range(1, last + 1):
            got = train(tmp_path / "resumed", 10 * (steps - 1), max_steps=steps, **options)
        assert got == expected
        assert train(tmp_path / "saved", max_steps=last, save_every_steps=2, **options) == expected

    on_ranks(2, run)


def test_a_resume_with_parallel_layers(on_ranks, tmp_path):
    def run():
        options = {
            "build": lambda: Recommender("mod", partitions=2),
            "loader": lambda _: [oracle.examples(3, index) for index in range(4)],
            "validation_batches": None,
            "kind": "shard_state",
        }
        train(tmp_path, max_steps=3, **options)
        assert train(tmp_path, **options) == train(None, **options)

    on_ranks(2, run)


def test_a_lasting_loader_that_a_function_gives(on_ranks, tmp_path):
    def loader(seed):
        lasting = shuffled(seed)
        return lambda epoch: lasting

    def run():
        train(tmp_path, max_steps=6, loader=loader, epochs=3)
        assert train(tmp_path, 1, loader=loader, epochs=3) == train(None, loader=loader, epochs=3)

    on_ranks(2, run)


def test_a_finished_run_gives_the_same_again_without_training(on_ranks, tmp_path):
    def during(model):
        assert not model.training

    def run():
        options = {"max_steps": 8, "keep_best": True}
        first = train(tmp_path, **options)
        assert train(tmp_path, 1, during=during, **options) == first == train(None, **options)

    on_ranks(2, run)


def test_other_ranks_or_batches_start_the_epoch_again(on_ranks, tmp_path):
    steps = oracle.joined_steps(oracle.batches_of(SIZES))

    def stop():
        plain_fit(max_steps=7, checkpoint=tmp_path)

    def go_on(batches, max_steps, what):
        with pytest.warns(UserWarning, match=f"within epoch 1 with another number of {what}"):
            return plain_fit(batches, max_steps=max_steps, checkpoint=tmp_path)

    def load():
        model = oracle.network()
        return load_checkpoint(tmp_path, model, oracle.adam(model))["steps"]

    on_ranks(2, stop)
    assert on_ranks(1, load) == [7]
    on_ranks(1, go_on, steps, 10, "ranks")
    ((curve, weights),) = on_ranks(1, go_on, steps[1:], 12, "batches")
    alone = oracle.network()
    optimizer = oracle.adam(alone)
    oracle.train_alone(alone, optimizer, [*steps, *steps[:2], *steps[:3]])
    assert_same(curve[1].training_loss, oracle.train_alone(alone, optimizer, steps[1:3]))
    assert_same(weights, alone.state_dict())


def test_a_stream_that_has_become_too_short(on_ranks, tmp_path):
    def run():
        own = oracle.batches_of(SIZES)[hvd.rank()]
        plain_fit(lambda _: iter(own), max_steps=4, checkpoint=tmp_path)
        with pytest.raises(ValueError, match="after batch 4 of an epoch that now has 3"):
            plain_fit(lambda _: iter(own[:3]), max_steps=5, checkpoint=tmp_path)

    on_ranks(2, run)


def test_a_checkpoint_without_a_count_of_steps(on_ranks, tmp_path):
    def run():
        model = oracle.network()
        state = {"curve": [], "scheduler_class": None, "scheduler": None, "averaged": 0}
        save_checkpoint(tmp_path, model, oracle.adam(model), state=state)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert plain_fit(max_steps=2, checkpoint=tmp_path)[0] == plain_fit(max_steps=2)[0]
        return ["max_steps counts from here" in str(each.message) for each in caught]

    assert on_ranks(2, run) == [[True], []]


def test_no_examples_and_no_epochs(on_ranks):
    def run():
        with pytest.raises(ValueError, match="epoch 0 has no examples, so max_steps=3"):
            plain_fit([], max_steps=3)

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ({"max_steps": None}, "epochs and max_steps are both None"),
        ({"max_steps": 1e3}, "max_steps is 1000.0. Pass an integer"),
        ({"max_steps": 3}, "max_steps is 2 on rank 0 and 3 on rank 1"),
        ({"save_every_steps": 0}, "save_every_steps is 0"),
        ({"save_every_steps": 5}, "save_every_steps is None on rank 0 and 5 on rank 1"),
        ({"save_every_minutes": "5"}, "save_every_minutes is '5'"),
        ({"save_every_minutes": 0}, "save_every_minutes is 0"),
        ({"keep_last": True}, "keep_last is True"),
        ({"keep_last": 2, "checkpoint": None}, "keep_last is 2, but checkpoint is None"),
    ],
)
def test_one_ranks_bad_input_raises_on_all(on_ranks, tmp_path, fault, problem):
    def run():
        given = {"max_steps": 2, "checkpoint": tmp_path} | (fault if hvd.rank() else {})
        with pytest.raises((TypeError, ValueError), match=f"fit on rank {hvd.rank()}: .*{problem}"):
            plain_fit(**given)

    on_ranks(2, run)


@pytest.mark.parametrize("kind", ["plain", "distributed"])
@pytest.mark.parametrize("stop", ["max_steps", "SIGTERM in the validation"])
def test_what_was_switched_within_the_epoch(on_ranks, tmp_path, kind, stop):
    def go(path, **options):
        torch.manual_seed(0)
        model = unsynchronised()
        optimizer = oracle.optimizer_for(kind, model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        during = options.pop("during", lambda model: None)

        def loss_fn(model, batch):
            during(model)
            if scheduler.last_epoch == 1:
                model[0].requires_grad_(False)
                model[1].eval()
            return squared_error(model, batch)

        batches = [oracle.examples(3, 4 * hvd.rank() + index) for index in range(4)]
        options |= {"schedule": scheduler, "schedule_every": "step", "validation_batches": batches}
        fit(
            model, optimizer, batches, loss_fn, epochs=2, checkpoint=path, progress=False, **options
        )
        return {name: value.tolist() for name, value in model.state_dict().items()}

    def run():
        if stop == "max_steps":
            go(tmp_path, max_steps=3)
        else:
            with long_runs.surviving():
                go(tmp_path, during=long_runs.sigterm_at(1, 0, training=False))
        assert go(tmp_path) == go(None)

    on_ranks(2, run)
