"""fit, against loops written out with torch's own tools."""

import contextlib
import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import hvd
from hvd.torch import SyncBatchNorm
from hvd.train import fit
from tests.train import oracle
from tests.train.oracle import assert_identical, assert_same, squared_error

SIZES = [[3, 2, 4], [5]]


def own_batches():
    return oracle.batches_of(SIZES)[hvd.rank()]


def steps():
    return oracle.joined_steps(oracle.batches_of(SIZES))


def scripted(losses):
    """Arguments of fit under which the validation loss follows a script."""

    def loss_fn(model, batch):
        return (batch, 1) if isinstance(batch, float) else squared_error(model, batch)

    return {"loss_fn": loss_fn, "validation_batches": lambda epoch: [float(losses[epoch])]}


def weights_by_epoch(epochs, model=None):
    model = model or oracle.network()
    optimizer, history = oracle.adam(model), []
    for _ in range(epochs):
        oracle.train_alone(model, optimizer, steps())
        history.append(copy.deepcopy(model))
    return history


@pytest.mark.parametrize("kind", oracle.OPTIMIZERS)
@pytest.mark.parametrize("every", ["epoch", "step"])
def test_it_starts_from_rank_0_and_follows_a_torch_scheduler(on_ranks, kind, every):
    def run():
        model, alone = oracle.network(seed=hvd.rank()), oracle.network()
        optimizer, reference = oracle.optimizer_for(kind, model), oracle.adam(alone)
        ours, theirs = (lr_scheduler.ExponentialLR(each, 0.8) for each in (optimizer, reference))
        options = {"validation_batches": own_batches(), "validate_every": 2, "smoothing": 0.25}
        options |= {"schedule": ours, "schedule_every": every}
        curve = fit(model, optimizer, own_batches(), squared_error, epochs=4, **options)
        if every == "step":
            reference.register_step_post_hook(lambda *_: theirs.step())
        smoothed = None
        for epoch, result in enumerate(curve):
            rate = reference.param_groups[0]["lr"]
            loss = oracle.train_alone(alone, reference, steps())
            if every == "epoch":
                theirs.step()
            validation = squared_error(alone, oracle.joined(steps()))[0].item()
            if epoch % 2 == 0:
                smoothed = 0.25 * validation + 0.75 * (smoothed or validation)
            checks = (None, None) if epoch % 2 else (validation, smoothed)
            assert_same(tuple(result), (epoch, loss, *checks, rate))
        assert len(curve) == 4
        assert_same(model.state_dict(), alone.state_dict())

    on_ranks(2, run)


def test_patience_stops_it_and_the_best_model_is_kept(on_ranks):
    def run():
        model = oracle.network()
        options = scripted([5, 6, 3, 3, "nan", 4, 1]) | {"patience": 3, "keep_best": True}
        curve = fit(model, oracle.adam(model), own_batches(), epochs=7, **options)
        assert len(curve) == 6
        assert_same(model.state_dict(), weights_by_epoch(3)[2].state_dict())

    on_ranks(2, run)


def test_a_plateau_scheduler_and_a_function_see_the_validation_loss(on_ranks):
    def rates(schedule_of):
        model = oracle.network()
        optimizer = oracle.adam(model)
        options = scripted([4, 5, 2, 3, 0, 0]) | {"schedule": schedule_of(optimizer)}
        curve = fit(model, optimizer, own_batches(), epochs=6, **options)
        return [result.learning_rate / 0.05 for result in curve]

    def run():
        plateau = rates(lambda each: lr_scheduler.ReduceLROnPlateau(each, factor=0.5, patience=0))
        assert plateau == pytest.approx([1, 1, 0.5, 0.5, 0.25, 0.25])
        function = rates(lambda _: lambda epoch, loss: 1 if loss is None else loss / 10)
        assert function == pytest.approx([1, 0.4, 0.5, 0.2, 0.3])

    on_ranks(2, run)


@pytest.mark.parametrize("kind", [bool, np.bool_, torch.tensor])
def test_one_ranks_callback_stops_all(on_ranks, kind):
    def run():
        model = oracle.network()
        options = {"callback": lambda result: kind(result.epoch == 1 and hvd.rank() == 1)}
        return len(fit(model, oracle.adam(model), [], squared_error, epochs=5, **options))

    assert on_ranks(2, run) == [2, 2]


def test_averaging_equals_torchs_with_fresh_statistics(on_ranks):
    def build(norm):
        first, *rest = oracle.network()
        return nn.Sequential(first, norm(7).double(), *rest)

    def run():
        model = build(SyncBatchNorm)
        fit(model, oracle.adam(model), own_batches(), squared_error, epochs=5, average_from=2)
        expected = swa_utils.AveragedModel(build(nn.BatchNorm1d))
        for sample in weights_by_epoch(5, build(nn.BatchNorm1d))[2:]:
            expected.update_parameters(sample)
        swa_utils.update_bn(steps(), expected)
        torch.testing.assert_close(model.state_dict(), expected.module.state_dict())
        assert model[1].momentum == 0.1

    on_ranks(2, run)


@pytest.mark.parametrize("average_wins", [False, True])
def test_the_average_competes_with_the_best(on_ranks, average_wins):
    def run():
        model = oracle.network()
        options = scripted([2, 3, 1 if average_wins else 4]) | {"keep_best": True}
        fit(model, oracle.adam(model), own_batches(), epochs=2, average_from=0, **options)
        first, second = (each[0].weight for each in weights_by_epoch(2))
        assert_same(model[0].weight, (first + second) / 2 if average_wins else first)

    on_ranks(2, run)


def test_a_sampler_is_told_the_epoch_and_rank_0_shows_progress(on_ranks):
    def run():
        data = TensorDataset(*oracle.examples(8))
        sampler = DistributedSampler(data, hvd.size(), hvd.rank())
        model, epochs = oracle.network(), []
        options = {"epochs": 3, "callback": lambda _: epochs.append(sampler.epoch)}
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            loader = DataLoader(data, 2, sampler=sampler)
            curve = fit(model, oracle.adam(model), loader, squared_error, **options)
        assert epochs == [0, 1, 2]
        return shown.getvalue(), curve[-1].training_loss

    (shown, loss), (hidden, _) = on_ranks(2, run)
    assert not hidden
    assert all(part in shown.splitlines()[-1] for part in ("epoch 2", "2/2", f"loss {loss:.4g}"))


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ({"batches": iter([])}, "cannot be read once an epoch"),
        ({"epochs": 3}, "epochs is 2 on rank 0 and 3 on rank 1"),
        ({"validation_batches": []}, "validation_batches is None` is True on rank 0"),
        ({"patience": 2}, "patience needs a validation loss"),
        ({"smoothing": 0}, "smoothing is 0"),
        ({"schedule": 0.5}, "schedule is 0.5"),
        ({"schedule_every": "step"}, "needs a torch scheduler"),
        ({"devices": ["tpu"]}, "device 'tpu' is unknown"),
    ],
)
def test_one_ranks_bad_input_raises_on_all_before_the_broadcast(on_ranks, fault, problem):
    def run():
        model = oracle.network(hvd.rank())
        given = {"batches": own_batches(), "epochs": 2} | (fault if hvd.rank() else {})
        with pytest.raises((TypeError, ValueError), match=f"fit on rank {hvd.rank()}: .*{problem}"):
            fit(model, oracle.adam(model), loss_fn=squared_error, **given)
        assert_identical(model.state_dict(), oracle.network(hvd.rank()).state_dict())

    on_ranks(2, run)
