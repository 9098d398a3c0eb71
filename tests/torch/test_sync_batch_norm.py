"""SyncBatchNorm against torch's BatchNorm on the joined batch."""

import pytest
import torch
from torch import nn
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
