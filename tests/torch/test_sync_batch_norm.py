"""SyncBatchNorm against torch's BatchNorm on the joined batch."""

import itertools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import horovod.torch as hvd


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3,), {}),
        ((3, 4), {"momentum": None}),
        ((3, 2, 2), {"affine": False, "eps": 0.1}),
        ((3, 2, 2), {"track_running_stats": False}),
    ],
)
@pytest.mark.parametrize("batches", [(4, 1, 2), (3, 0, 1)])
def test_outputs_gradients_and_statistics(on_ranks, batches, shape, options):
    def run():
        torch.manual_seed(0)
        plain = (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(3, **options).double()
        for param in plain.parameters():
            nn.init.normal_(param)
        synced = hvd.SyncBatchNorm(3, **options).double()
        synced.load_state_dict(plain.state_dict())

        def own(tensor):
            return tensor.split(batches)[hvd.rank()]

        for training in True, True, False:
            inputs, grads = torch.randn(2, sum(batches), *shape, dtype=torch.float64) * 3 + 1
            joined, part = inputs.clone().requires_grad_(), own(inputs).clone().requires_grad_()
            expected, got = plain.train(training)(joined), synced.train(training)(part)
            expected.backward(grads)
            got.backward(own(grads))
            assert_close(got, own(expected))
            assert_close(part.grad, own(joined.grad))
        assert_close(synced.state_dict(), plain.state_dict())
        for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
            assert_close(hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad)

    on_ranks(3, run)


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e4), (torch.bfloat16, 10)])
def test_a_large_mean_costs_no_accuracy(on_ranks, dtype, mean):
    def run():
        torch.manual_seed(0)
        inputs = (torch.randn(64, 2) + mean).to(dtype)
        part = inputs.chunk(2)[hvd.rank()].requires_grad_()
        got = hvd.SyncBatchNorm(2)(part)
        got.sum().backward()
        assert got.dtype == part.grad.dtype == dtype
        expected = nn.BatchNorm1d(2).double()(inputs.double()).chunk(2)[hvd.rank()]
        assert_close(got.double(), expected, atol=0.02, rtol=0)

    on_ranks(2, run)


def test_a_joined_rank_has_an_empty_batch(on_ranks):
    def run():
        if hvd.rank() == 1:
            inputs = torch.tensor([[1.0], [2.0], [6.0]], requires_grad=True)
            outputs = [norm(inputs) for norm in (hvd.SyncBatchNorm(1), nn.BatchNorm1d(1))]
            assert_close(*outputs)
            assert_close(*(torch.autograd.grad(output[0], inputs) for output in outputs))
        hvd.join()

    on_ranks(2, run)


def test_bad_input(on_ranks):
    def run():
        for inputs in torch.ones(3), torch.ones(2, 4):
            with pytest.raises(ValueError, match="got shape"):
                hvd.SyncBatchNorm(3)(inputs)
        with pytest.raises(ValueError, match="1 value per channel"):
            hvd.SyncBatchNorm(3)(torch.ones(hvd.rank(), 3))

    on_ranks(2, run)


def penalty_gradients(model, rows, inputs_named):
    """Of a loss that holds the output's slopes by the input."""
    rows, params = rows.clone().requires_grad_(), list(model.parameters())
    output = model(rows)
    (slope,) = torch.autograd.grad(output, rows, rows.detach(), create_graph=True)
    loss = output.sin().sum() + slope.square().sum()
    loss.backward(inputs=[rows, *params] if inputs_named else None)
    return rows.grad, [param.grad for param in params]


def network(norm, tail):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), norm)
    model.extend([nn.Tanh(), nn.Linear(3, 3)] if tail else [])
    for param in model.parameters():
        nn.init.normal_(param)
    return model.double()


@pytest.mark.parametrize("batches", [(4, 1, 2), (3, 0, 2), (3, None, 2)])
def test_second_derivatives(on_ranks, batches):
    def run():
        torch.manual_seed(1)
        sizes = [size or 0 for size in batches]
        rows = torch.randn(sum(sizes), 3, dtype=torch.float64)
        cases = itertools.product([False, True], repeat=3)
        for affine, tail, inputs_named in () if batches[hvd.rank()] is None else cases:
            plain = network(nn.BatchNorm1d(3, affine=affine), tail)
            synced = network(hvd.SyncBatchNorm(3, affine=affine), tail)
            slopes, expected = penalty_gradients(plain, rows, inputs_named)
            own, got = penalty_gradients(synced, rows.split(sizes)[hvd.rank()], inputs_named)
            assert_close(own, slopes.split(sizes)[hvd.rank()])
            assert_close(hvd.grouped_allreduce(got, op=hvd.Sum), expected)
            assert_close(synced.state_dict(), plain.state_dict())
        hvd.join()

    on_ranks(3, run)


def test_running_statistics_while_ranks_join_one_by_one(on_ranks):
    def run():
        torch.manual_seed(0)
        plain, synced = nn.BatchNorm1d(2, momentum=None), hvd.SyncBatchNorm(2, momentum=None)
        steps = [[torch.randn(2 + rank, 2) + rank for rank in range(3)] for _ in range(3)]
        for step, batches in enumerate(steps):
            expected = plain(torch.cat(batches[step:]))
            if hvd.rank() >= step:
                own = expected.split(list(map(len, batches[step:])))[hvd.rank() - step]
                assert_close(synced(batches[hvd.rank()]), own)
        hvd.broadcast_parameters(synced.state_dict(), hvd.join())
        assert_close(synced.state_dict(), plain.state_dict())

    on_ranks(3, run)


def test_it_can_be_traced_and_refuses_forward_mode(on_ranks):
    def run():
        torch.manual_seed(0)
        rows, synced = torch.randn(2, 5, 3), hvd.SyncBatchNorm(3)
        own = rows[hvd.rank()]
        traced = torch.jit.trace(synced, own[:2] * 3)
        assert_close(traced(own), nn.BatchNorm1d(3)(rows.flatten(0, 1)).chunk(2)[hvd.rank()])
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            synced(forward_ad.make_dual(own, own))
        with pytest.raises(NotImplementedError, match=r"torch\.func"):
            torch.func.vmap(synced)(rows)

    on_ranks(2, run)


def test_a_third_derivative_equals_that_of_the_formula(on_ranks):
    def third(norm, rows):
        rows = rows.clone().requires_grad_()
        loss = norm(rows).sin().sum()
        for _ in range(3):
            (slope,) = torch.autograd.grad(loss, rows, create_graph=True)
            loss = slope.square().sum()
        return slope

    def run():
        torch.manual_seed(0)
        rows = torch.randn(8, 3, dtype=torch.float64)
        expected = third(lambda x: (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt(), rows)
        got = third(hvd.SyncBatchNorm(3).double(), rows.chunk(2)[hvd.rank()])
        assert_close(got, expected.chunk(2)[hvd.rank()])

    on_ranks(2, run)
