"""Each layer against torch's unsharded one, with the same weights."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import horovod.torch as hvd
from hvd import parallel
from tests.parallel.support import (
    GRIDS,
    assert_same_on_all_ranks,
    close,
    generator,
    own_part,
    parallel_model,
    plain_copy,
    randn,
)

# Even, uneven, and with fewer features than ranks.
SIZES = [(12, 12), (7, 5), (1, 2), (2, 1)]
BATCHES = [(), (3,), (2, 3), (0,)]


def own_columns(tensor, k):
    return tensor.tensor_split(k, -1)[hvd.rank() % k]


def assert_same_gradients(layer, plain):
    for (name, param), full in zip(layer.named_parameters(), plain.parameters(), strict=True):
        close(param.grad, own_part(full.grad, param), msg=name)


@pytest.mark.parametrize(("size", "k"), GRIDS)
@pytest.mark.parametrize("kind", ["column", "row"])
def test_linear_layers_match_torch(on_ranks, size, k, kind):
    def run():
        for shape, batch, whole, has_bias in itertools.product(
            SIZES, BATCHES, *[(True, False)] * 2
        ):
            torch.manual_seed(0)
            plain = nn.Linear(*shape, has_bias, dtype=torch.float64)
            given = plain.weight, plain.bias if has_bias else False
            x = randn(*batch, shape[0], seed=hvd.rank() // k).requires_grad_()
            upstream = randn(*batch, shape[1], seed=9)
            expected = plain(x)
            expected.backward(upstream)
            own_x, x_grad = x.detach(), x.grad
            if kind == "column":
                layer = parallel.ColumnParallelLinear(shape, k, whole, *given, dtype=torch.float64)
                if not whole:
                    expected, upstream = own_columns(expected, k), own_columns(upstream, k)
            else:
                layer = parallel.RowParallelLinear(shape, k, not whole, *given, dtype=torch.float64)
                if not whole:
                    own_x, x_grad = own_columns(own_x, k), own_columns(x_grad, k)
            output = layer(own_x.requires_grad_())
            close(output, expected)
            output.backward(upstream)
            close(own_x.grad, x_grad)
            assert_same_gradients(layer, plain)
            split = plain.weight.tensor_split(k, 0 if kind == "column" else 1)
            assert torch.equal(layer.weight, split[hvd.rank() % k])

    on_ranks(size, run)


@pytest.mark.parametrize(("size", "k"), GRIDS)
def test_the_embedding_matches_torch(on_ranks, size, k):
    def run():
        for rows, batch, dtype in itertools.product(
            [12, 7, 1], BATCHES, [torch.int64, torch.int32]
        ):
            plain = nn.Embedding.from_pretrained(randn(rows, 3), freeze=False)
            layer = parallel.ParallelEmbedding(
                rows, 3, hvd.rank() % k, k, plain.weight, dtype=torch.float64
            )
            ids = torch.randint(rows, batch, generator=generator(hvd.rank() // k), dtype=dtype)
            close(layer(ids), plain(ids))
            for module in layer, plain:
                module(ids).backward(randn(*batch, 3))
            assert_same_gradients(layer, plain)

    on_ranks(size, run)


@pytest.mark.parametrize(("size", "k"), GRIDS)
def test_cross_entropy_matches_torch(on_ranks, size, k):
    def run():
        cases = itertools.product([11, 2], [0, 0.2], ["mean", "sum", "none"], [-100, 1], [1, 1000])
        for classes, smoothing, reduction, ignored, scale in cases:
            options = {
                "ignore_index": ignored,
                "reduction": reduction,
                "label_smoothing": smoothing,
            }
            logits = (scale * randn(2, 5, classes, seed=hvd.rank() // k)).requires_grad_()
            target = torch.randint(classes, (2, 5), generator=generator(hvd.rank() // k))
            target[0, 1] = ignored
            own = own_columns(logits.detach(), k).requires_grad_()
            found = parallel.vocab_parallel_cross_entropy(own, target, num_partitions=k, **options)
            expected = functional.cross_entropy(logits.transpose(1, 2), target, **options)
            close(found, expected)
            for loss in found, expected:
                loss.backward(randn(*loss.shape))
            close(own.grad, own_columns(logits.grad, k))

    on_ranks(size, run)


def test_cross_entropy_with_a_masked_shard_low_precision_or_no_target(on_ranks):
    def run():
        logits = randn(4, 6).bfloat16()
        logits[:, 3:] = -torch.inf  # all of rank 1's classes
        for target in torch.tensor([0, 1, 2, 0]), torch.full((4,), -100):
            full = logits.float().requires_grad_()
            own = own_columns(logits, 2).requires_grad_()
            found = parallel.vocab_parallel_cross_entropy(own, target)
            expected = functional.cross_entropy(full, target)
            torch.testing.assert_close(found, expected, equal_nan=True)
            (found + expected).backward()
            torch.testing.assert_close(own.grad, own_columns(full.grad, 2).bfloat16())

    on_ranks(2, run)


def test_a_seed_gives_the_same_full_weights_at_any_k(on_ranks):
    def run(k):
        torch.manual_seed(3)
        model = nn.Sequential(
            parallel.ParallelEmbedding(1001, 150, world_size=k),  # several blocks of the generator
            parallel.ColumnParallelLinear((301, 701), k),
            parallel.RowParallelLinear((701, 301), k),
            parallel.ColumnParallelLinear((9, 7), k, True, nn.init.orthogonal_, nn.init.normal_),
            parallel.RowParallelLinear((9, 7), k, False, torch.rand_like, nn.init.normal_),
            nn.Linear(3, 3),
        )
        return parallel.full_state_dict(model)

    states = [state for size, k in GRIDS for state in on_ranks(size, run, k)]
    for state in states:
        close(state, states[0], atol=0)
    weight, orthogonal = states[0]["1.weight"], states[0]["3.weight"]
    assert weight.std() == pytest.approx((2 / (301 + 701)) ** 0.5, rel=0.01)  # Xavier's
    assert len(weight.unique(dim=0)) == 701
    assert not states[0]["1.bias"].any()
    close(orthogonal @ orthogonal.T, torch.eye(7), atol=1e-5)


def test_second_derivatives_and_autocast(on_ranks):
    def run():
        torch.manual_seed(0)
        layers = parallel.ColumnParallelLinear((4, 5), 2), parallel.RowParallelLinear((5, 3), 2)
        model = nn.Sequential(layers[0], nn.Tanh(), layers[1])
        plain = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
        plain.load_state_dict(parallel.full_state_dict(model))
        with torch.autocast("cpu"):
            x = randn(2, 4).float()
            close(model(x), plain(x), atol=0.02)
        for module in model.double(), plain.double():
            x = randn(2, 4).requires_grad_()
            (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
            slope.square().sum().backward()
        assert_same_gradients(model, plain)

    on_ranks(2, run)


@pytest.mark.parametrize("way", ["checkpoint", "compile"])
def test_recomputed_and_compiled_layers(on_ranks, way):
    def run():
        torch.manual_seed(0)
        model = parallel_model(2)
        plain, ids = plain_copy(model), torch.arange(11)
        if way == "compile":
            output = torch.compile(model, backend="aot_eager")(ids)
        else:
            output = torch.utils.checkpoint.checkpoint(model, ids, use_reentrant=False)
        for found in output, plain(ids):
            found.sin().sum().backward()
        assert_same_gradients(model, plain)

    on_ranks(2, run)


def test_placements_survive_copies_conversions_and_a_second_init(on_ranks):
    def run():
        torch.manual_seed(0)
        model = parallel_model(2)
        expected = plain_copy(model)(torch.arange(11))
        with torch.device("meta"):
            empty = parallel_model(2)
        assert empty[2].weight.is_meta
        parallel.load_full_state_dict(empty.to_empty(device="cpu"), parallel.full_state_dict(model))
        assigned = parallel_model(2)
        assigned.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), empty, assigned]
        hvd.shutdown()
        hvd.init()
        for other in copies:
            hvd.broadcast_parameters(other.state_dict(), 0)
            close(other(torch.arange(11)), expected)
            assert_same_on_all_ranks(parallel.full_state_dict(other))
        placement = parallel.placement_of(model[4].weight)
        assert (placement.shape, placement.dim) == ((5, 7), 1)
        assert placement.ranges == [(range(4),), (range(4, 7),)][hvd.rank() % 2]
        assert placement.group.process_set.ranks == [[0, 1], [2, 3]][hvd.rank() // 2]
        assert placement.group.replicas().ranks == [[0, 2], [1, 3]][hvd.rank() % 2]
        assert parallel.placement_of(model[4].bias) is None
        assert hvd.add_process_set([0, 2]).size() == 2  # though hvd has made that set already

    on_ranks(4, run)


def test_one_partition_needs_no_init_and_paddles_names_work():
    column = parallel.ColumnParallelLiner((3, 4), bias_attr=False)
    row = parallel.RowParallelLiner((4, 2))
    x = torch.ones(5, 3)
    assert column.bias is None
    torch.testing.assert_close(row(column(x)), x @ column.weight.T @ row.weight.T + row.bias)
