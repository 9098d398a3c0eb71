"""one_epoch and validation_one_epoch, against one process that joins each step's batches."""

import logging
import math
import random

import pytest
import torch
from torch import nn

import hvd
from hvd.train import one_epoch, validation_one_epoch
from tests.train import oracle
from tests.train.oracle import assert_identical, assert_same, squared_error


def check_epochs(kind, sizes, accumulate=1, replicas=None):
    everyones = oracle.batches_of(sizes)
    model, alone = oracle.network(), oracle.network()
    optimizer, reference = oracle.optimizer_for(kind, model), oracle.adam(alone)
    own, options = everyones[hvd.rank()], {"devices": replicas and ["cpu"] * replicas}
    steps = oracle.joined_steps(everyones, accumulate, replicas or 1)
    for _ in range(2):
        loss = one_epoch(
            model, optimizer, iter(own), squared_error, accumulate=accumulate, **options
        )
        assert_same(loss, oracle.train_alone(alone, reference, steps))
        assert_same(model.state_dict(), alone.state_dict())
    validation = validation_one_epoch(model, own, squared_error, **options)
    expected = squared_error(alone, oracle.joined(steps))[0].item() if steps else math.nan
    assert_same(validation, expected)
    oracle.assert_replicas_identical(model.state_dict())
    assert len(set(hvd.allgather_object(repr((loss, validation))))) == 1


@pytest.mark.parametrize("kind", oracle.OPTIMIZERS)
@pytest.mark.parametrize(
    ("sizes", "accumulate", "replicas"),
    [
        ([[4, 1, 3, 2, 5], [], [2, 7]], 1, None),
        ([[], [4, 1, 3, 2, 5], [2, 7]], 2, None),
        ([[4, 0, 3, 2, 5], [0, 0], [2, 0, 0, 1, 6, 1, 1]], 3, 2),
        ([[], [], []], 2, None),
        ([[3, 1, 2]], 2, 2),
    ],
)
def test_unequal_empty_and_partial(on_ranks, kind, sizes, accumulate, replicas):
    on_ranks(len(sizes), check_epochs, kind, sizes, accumulate, replicas)


@pytest.mark.parametrize("size", [2, 3])
def test_random_streams(on_ranks, size):
    def run():
        draw = random.Random(size)
        for _ in range(15):
            sizes = [draw.choices(range(5), k=draw.randrange(7)) for _ in range(size)]
            kind, replicas = draw.choice(oracle.OPTIMIZERS), draw.choice([None, None, 1, 3])
            check_epochs(kind, sizes, draw.randint(1, 4), replicas)

    on_ranks(size, run)


@pytest.mark.parametrize("kind", oracle.OPTIMIZERS)
def test_sparse_gradients_and_buffers(on_ranks, kind):
    def build():
        torch.manual_seed(0)
        model = nn.Embedding(6, 1, sparse=True).double()
        model.register_buffer("graph", torch.eye(2).to_sparse())
        return model

    def adagrad(model):
        return torch.optim.Adagrad(model.parameters(), lr=0.1, eps=0.1)

    def loss_fn(model, batch):
        return squared_error(lambda inputs: model((inputs[:, 0] * 100).long() % 6), batch)

    def run():
        everyones, model, alone = oracle.batches_of([[2, 3, 1, 4, 1], [4]]), build(), build()
        optimizer, own = oracle.optimizer_for(kind, model, adagrad), everyones[hvd.rank()]
        one_epoch(model, optimizer, own, loss_fn, accumulate=2, devices=["cpu", "cpu"])
        oracle.train_alone(alone, adagrad(alone), oracle.joined_steps(everyones, 2, 2), loss_fn)
        assert_same(model.weight, alone.weight)

    on_ranks(2, run)


def test_a_distributed_optimizer_gets_its_options_back(on_ranks):
    def run():
        everyones = oracle.batches_of([[2, 3, 1], [4]])
        model, alone = oracle.network(), oracle.network()
        optimizer = hvd.DistributedOptimizer(
            oracle.adam(model), op=hvd.Sum, backward_passes_per_step=5
        )
        one_epoch(model, optimizer, everyones[hvd.rank()], squared_error)
        oracle.train_alone(alone, oracle.adam(alone), oracle.joined_steps(everyones))
        assert_same(model.state_dict(), alone.state_dict())
        assert (optimizer.op, optimizer.backward_passes_per_step) == (hvd.Sum, 5)

    on_ranks(2, run)


@pytest.mark.parametrize("kind", oracle.OPTIMIZERS)
def test_the_rate_factor_never_compounds_and_a_hook_clips_reduced_gradients(on_ranks, kind):
    def adamw(model):
        groups = [{"params": model[0].parameters(), "lr": 0.2}, {"params": model[2].parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=0.05, eps=0.1, weight_decay=0.1)

        def clip(*_):
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)

        optimizer.register_step_pre_hook(clip)
        return optimizer

    def run():
        everyones = oracle.batches_of([[2, 3], [4]])
        model, alone = oracle.network(), oracle.network()
        optimizer, reference = oracle.optimizer_for(kind, model, adamw), adamw(alone)
        for factor in 0.5, 0.5, 1:
            own = everyones[hvd.rank()]
            one_epoch(model, optimizer, own, squared_error, learning_rate_factor=factor)
            for group, rate in zip(reference.param_groups, (0.2, 0.05), strict=True):
                group["lr"] = rate * factor
            oracle.train_alone(alone, reference, oracle.joined_steps(everyones))
        assert_same(model.state_dict(), alone.state_dict())

    on_ranks(2, run)


def test_modes_statistics_callbacks_and_the_log(on_ranks):
    def run():
        model = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout().eval(), oracle.network()).double()
        everyones = oracle.batches_of([[2], [3, 4]])
        events, logger = [], logging.Logger("test")
        logger.info = events.append

        def loss_fn(model, batch):
            events.append((model.training, model[1].training, torch.is_grad_enabled()))
            return squared_error(model, batch)

        options = {"epoch": 7, "callback": lambda *args: events.append(args), "logger": logger}
        own = everyones[hvd.rank()]
        first = one_epoch(model, oracle.adam(model), own, loss_fn, **options)
        second = validation_one_epoch(model, own, loss_fn, **options)
        assert (model.training, model[1].training) == (True, False)
        lines = [event for event in events if isinstance(event, str)]
        assert [event for event in events if event not in lines] == [
            *[(True, False, True)] * len(own),
            (7, first),
            *[(False, False, False)] * len(own),
            (7, second),
        ]
        busiest = nn.BatchNorm1d(5).double()
        for inputs, _ in everyones[1]:
            busiest(inputs)
        assert_identical(list(model[0].buffers()), list(busiest.buffers()))
        return [line.rpartition(",")[0] for line in lines], first, second

    (lines, first, second), (others, *_) = on_ranks(2, run)
    assert not others
    assert lines == [
        f"epoch 7: training loss {first:.6g} on 9 examples",
        f"epoch 7: validation loss {second:.6g} on 9 examples",
    ]


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ({"devices": ["cpu", "cuda:99"]}, "device 'cuda:99' is unknown"),
        ({"accumulate": 0}, "accumulate is 0"),
        ({"accumulate": 2}, "accumulate is 1 on rank 0 and 2 on rank 1"),
        ({"learning_rate_factor": math.nan}, "learning_rate_factor is nan"),
        ({"batches": None}, "batches is a NoneType"),
        ({"optimizer": None}, "optimizer is a NoneType"),
        ({"callback": 3}, "callback is 3"),
        ({"loss_fn": lambda m, b: m(b[0]).sum()}, "loss_fn returned a Tensor"),
        ({"loss_fn": lambda m, b: (m(b[0]), 2)}, r"a loss of shape \(2, 1\)"),
        ({"loss_fn": lambda m, b: (m(b[0]).sum(), -1)}, "the count -1"),
        ({"loss_fn": lambda m, b: (m(b[0]).sum().item(), 2)}, "has no gradient"),
    ],
)
def test_one_ranks_bad_input_raises_on_all_and_changes_nothing(on_ranks, fault, problem):
    def run():
        model = oracle.network()
        given = {"optimizer": oracle.adam(model), "batches": [oracle.examples(2)]}
        given |= {"loss_fn": squared_error} | (fault if hvd.rank() == 1 else {})
        expected = f"one_epoch on rank {hvd.rank()}: .*{problem}"
        with pytest.raises((TypeError, ValueError), match=expected):
            one_epoch(model, **given)
        assert_identical(model.state_dict(), oracle.network().state_dict())

    on_ranks(2, run)


def test_optimizers_that_cannot_weight_examples(on_ranks):
    def run():
        model = oracle.network()
        for optimizer, problem in [
            (torch.optim.LBFGS(model.parameters()), "LBFGS needs a closure"),
            (hvd.DistributedOptimizer(oracle.adam(model), op=hvd.Max), "op=Max"),
        ]:
            with pytest.raises(ValueError, match=problem):
                one_epoch(model, optimizer, [], squared_error)

    on_ranks(2, run)
