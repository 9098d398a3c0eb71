"""Gradients through the collectives follow Horovod's rules."""

import pytest
import torch

import horovod.torch as hvd


def gradient(collective, rows=3):
    """On rank r, the gradient of `collective` when its output's row i gets 10 r + i."""
    tensor = torch.ones(rows, 2, requires_grad=True)
    output = collective(tensor)
    output.backward((10.0 * hvd.rank() + torch.arange(len(output)))[:, None].expand(-1, 2))
    return tensor.grad[:, 0].tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [10, 11, 12]),
        ({"op": hvd.Sum, "prescale_factor": 4, "postscale_factor": 0.5}, [60, 66, 72]),
        ({"compression": hvd.Compression.fp16}, [10, 11, 12]),
    ],
)
def test_allreduce(on_ranks, options, expected):
    assert on_ranks(3, gradient, lambda t: hvd.allreduce(t, **options)) == [expected] * 3
    grouped = on_ranks(3, gradient, lambda t: hvd.grouped_allreduce([t * 2, t], **options)[1])
    assert grouped == [expected] * 3


@pytest.mark.parametrize(
    ("op", "alone", "factor"), [(hvd.Max, torch.amax, 1), (hvd.Min, torch.amin, -2)]
)
def test_an_extreme_has_the_derivatives_of_one_process(on_ranks, op, alone, factor):
    def derivatives(loss_of, x):
        x = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss_of(x), x, create_graph=True)
        return torch.stack([first.detach(), *torch.autograd.grad(first.square().sum(), x)])

    def run():
        rows, weight = torch.tensor([[1.0, 5, 2], [3, 4, 2], [0, 5, 2]]), 1 + hvd.rank()
        expected = derivatives(lambda x: 6 * alone(x * factor, 0).pow(3).sum(), rows)
        found = derivatives(
            lambda x: weight * hvd.allreduce(x, op=op, prescale_factor=factor).pow(3).sum(),
            rows[hvd.rank()],
        )
        torch.testing.assert_close(found, expected[:, hvd.rank()])

    on_ranks(3, run)


@pytest.mark.parametrize("op", [hvd.Product, hvd.Adasum])
def test_other_ops_have_no_gradient(on_ranks, op):
    def run():
        with pytest.raises(NotImplementedError, match="has no gradient"):
            gradient(lambda t: hvd.allreduce(t, op=op))

    on_ranks(2, run)


@pytest.mark.parametrize(
    "collective", [hvd.allgather, lambda t: hvd.grouped_allgather([t[:1] * 2, t])[1]]
)
def test_ragged_allgather(on_ranks, collective):
    got = on_ranks(3, lambda: gradient(collective, rows=[2, 0, 1][hvd.rank()]))
    assert got == [[10, 11], [], [12]]


def test_broadcast(on_ranks):
    assert on_ranks(3, gradient, lambda t: hvd.broadcast(t, 1), 2) == [[0, 0], [10, 11], [0, 0]]


def test_alltoall(on_ranks):
    assert on_ranks(3, gradient, hvd.alltoall) == [[0, 10, 20], [1, 11, 21], [2, 12, 22]]
    with_an_unsent_row = on_ranks(3, gradient, lambda t: hvd.alltoall(t, [0, 2, 0])[0])
    assert with_an_unsent_row == [[10, 11, 0], [12, 13, 0], [14, 15, 0]]


@pytest.mark.parametrize(("op", "factor"), [(hvd.Average, 2), (hvd.Sum, 6)])
def test_reducescatter(on_ranks, op, factor):
    options = {"op": op, "prescale_factor": 2}
    expected = [[factor * value for value in (0, 1, 10, 20)]] * 3
    assert on_ranks(3, gradient, lambda t: hvd.reducescatter(t, **options), 4) == expected
    grouped = on_ranks(3, gradient, lambda t: hvd.grouped_reducescatter([t], **options)[0], 4)
    assert grouped == expected


def test_in_a_process_set(on_ranks):
    def run():
        pair, grads = hvd.add_process_set([1, 2]), None
        if pair.included():
            grads = [
                gradient(lambda t: hvd.allgather(t, process_set=pair), 1),
                gradient(lambda t: hvd.broadcast(t, 2, process_set=pair), 1),
            ]
        hvd.remove_process_set(pair)
        return grads

    assert on_ranks(3, run) == [None, [[15], [0]], [[16], [15]]]


def test_second_derivative(on_ranks):
    def run():
        x = torch.tensor(1.0 + hvd.rank(), requires_grad=True)
        (slope,) = torch.autograd.grad(hvd.allreduce(x, op=hvd.Sum) ** 2, x, create_graph=True)
        return slope.item(), torch.autograd.grad(slope, x)[0].item()

    assert on_ranks(2, run) == [(12, 8)] * 2


def test_only_blocking_out_of_place_calls_are_recorded(on_ranks):
    def run():
        leaf = torch.ones(2, requires_grad=True)
        assert hvd.allreduce(leaf).grad_fn is not None
        assert hvd.allreduce(leaf.detach()).grad_fn is None
        assert hvd.synchronize(hvd.allreduce_async(leaf)).grad_fn is None
        assert hvd.allreduce_(leaf) is leaf
        with torch.no_grad():
            assert hvd.allgather(leaf).grad_fn is None
        with pytest.raises(IndexError, match="0-d"):
            hvd.allgather(leaf[0])
        with pytest.raises(NotImplementedError, match="Max has no gradient"):
            hvd.reducescatter(leaf, op=hvd.Max).sum().backward()

    on_ranks(2, run)


@pytest.mark.parametrize("kind", ["reduce", "gather", "scatter"])
def test_rooted_collectives_have_the_derivatives_of_one_process(on_ranks, kind):
    def inputs():
        rows = (4, 4, 4) if kind == "reduce" else (1, 4, 2)
        return [
            torch.arange(2.0 * n).reshape(n, 2).add(n + r).requires_grad_()
            for r, n in enumerate(rows)
        ]

    def derivatives(outputs, tensors):
        loss = sum(output.pow(3).sum() for output in outputs)
        first = torch.autograd.grad(loss, tensors, create_graph=True, materialize_grads=True)
        again = sum(grad.square().sum() for grad in first)
        return first, torch.autograd.grad(again, tensors, materialize_grads=True)

    def body():
        own = inputs()[hvd.rank()]
        options = {"prescale_factor": 2} if kind == "reduce" else {}
        first, second = derivatives([getattr(hvd, kind)(own, 1, **options)], [own])
        return first[0].detach(), second[0]

    every = inputs()
    if kind == "reduce":
        joined = sum(every) * 2 / 3
    else:
        joined = torch.cat(every) if kind == "gather" else every[1]
    expected = list(zip(*derivatives([joined], every), strict=True))
    torch.testing.assert_close(on_ranks(3, body), expected)
