"""The members of a group compute one output, and its gradients, as one process does."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import horovod.torch as hvd
from hvd import parallel, train
from hvd.parallel import ColumnSplit, RowSplit, parallelize
from hvd.parallel._base import agreement
from tests.parallel.support import (
    assert_same_on_all_ranks,
    close,
    own_part,
    parallel_model,
    plain_copy,
    randn,
)

Column, Row = parallel.ColumnParallelLinear, parallel.RowParallelLinear


def checkpoint(function, x, reentrant):
    return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=reentrant)


def test_members_with_different_batches_are_refused_at_any_step(on_ranks):
    def run():
        torch.manual_seed(0)
        model, x, ids = parallel_model(3), randn(200, 5), torch.arange(11)
        for part, good in [
            (model, ids),
            (model[2:5], x),
            (model[5], x),
            (Row((5, 2), 3), x.float()),
        ]:
            for training in True, False:
                expected = part.train(training)(good)
                with pytest.raises(ValueError, match=r"ranks 0 and 2 .* their inputs to it differ"):
                    part(good.flip(0) if hvd.rank() == 2 else good)
                close(part(good), expected, atol=0)
        close(model[5](x * (1 + 1e-7 * hvd.rank())), plain_copy(model)[5](x), atol=1e-5)
        assert model[5](x * torch.nan).isnan().all()

    on_ranks(3, run)


@pytest.mark.parametrize("shape", [(3, 1000), (5, 3001)])
def test_one_different_id_is_refused(on_ranks, shape):
    def run():
        layer = parallel.ParallelEmbedding(11, 2)
        ids = torch.randint(10, shape, generator=torch.Generator().manual_seed(0))
        for position in 1, 1234, -2:
            own = ids.clone()
            own.view(-1)[position] += hvd.rank()
            with pytest.raises(ValueError, match="their inputs to it differ"):
                layer(own)
        close(layer(ids.T.int().contiguous().T if hvd.rank() else ids), layer(ids), atol=0)
        assert layer(ids[:0]).shape == (0, shape[1], 2)

    on_ranks(2, run)


def test_sparse_inputs_and_those_of_a_loss_alone_are_compared_too(on_ranks):
    def run():
        torch.manual_seed(0)
        plain, target = nn.Sequential(nn.Linear(4, 6)).double(), torch.tensor([0, 5])
        model = parallelize(copy.deepcopy(plain), {"0": ColumnSplit(False)})
        for layout in torch.clone, torch.Tensor.to_sparse:
            x, own = layout(randn(2, 4)), layout(randn(2, 4, seed=hvd.rank()))
            with pytest.raises(ValueError, match="their inputs to it differ"):
                parallel.vocab_parallel_cross_entropy(model(own), target)
            loss = parallel.vocab_parallel_cross_entropy(model(x), target)
            close(loss, functional.cross_entropy(plain(x), target))

    on_ranks(2, run)


def test_members_that_agree_exchange_no_notes(on_ranks):
    def run():
        torch.manual_seed(0)
        model = dropping(9)
        model.load_state_dict(model.state_dict())
        with mock.patch.object(agreement, "_reconcile", wraps=agreement._reconcile) as reconcile:
            for step in range(4):
                model(randn(3, 4, seed=step)).sum().backward()
        return reconcile.call_count

    assert on_ranks(2, run) == [1, 1]  # for the load


def test_a_member_that_has_joined_does_not_count_as_zeros(on_ranks):
    def run():
        layer = Row((4, 4), 2)
        if hvd.rank() == 0:
            with pytest.raises(ValueError, match=r"one of ranks \[0, 1\] is in hvd.join"):
                layer(torch.ones(4))
        hvd.join()

    on_ranks(2, run)


def dropping(width, between=None):
    layers = Column((4, width), 2, False), between or nn.Dropout(), Row((width, 4), 2, True)
    return nn.Sequential(*layers, nn.Dropout()).double()


class Attending(nn.Module):
    """Its output is its attention's mask, scaled."""

    def forward(self, x):
        zeros, values = x.new_zeros(1, len(x), 1), torch.eye(x.shape[1], dtype=x.dtype)[None]
        return functional.scaled_dot_product_attention(
            zeros, values[..., :1] * 0, values, dropout_p=0.5
        )[0]


@pytest.mark.parametrize(("seeds", "width"), [((0, 1), 64), ((0, 0), 64), ((0, 0), 65)])
def test_dropout_gives_one_output_from_unrelated_masks(on_ranks, seeds, width):
    def run():
        for between in nn.Dropout(), Attending():
            torch.manual_seed(seeds[hvd.rank()])
            model, masks = dropping(width, between), []
            between.register_forward_hook(lambda *call, to=masks: to.append(call[2][:, :32] == 0))
            for _ in range(2):
                assert_same_on_all_ranks(model(randn(32, 4)).detach())
                torch.rand(hvd.rank())  # as for a log
            everyones = hvd.allgather(torch.stack(masks)).flatten(1).double()
            close(everyones.corrcoef(), torch.eye(4).double(), atol=0.15)

    on_ranks(2, run)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_members_that_gather_their_batches_go_on_drawing_their_own(on_ranks, reentrant):
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(Column((4, 6), 2), Row((6, 4), 2))
        own = torch.Generator().manual_seed(hvd.rank())
        torch.manual_seed(hvd.rank())
        for _ in range(3):
            close(batch := torch.randn(2, 4), torch.randn(2, 4, generator=own), atol=0)
            x = hvd.allgather(batch).requires_grad_()
            (model(x) if reentrant is None else checkpoint(model, x, reentrant)).sum().backward()

    on_ranks(2, run)


def test_a_programs_own_collective_makes_a_split_activation_whole(on_ranks):
    def run():
        torch.manual_seed(0)
        split = Column((4, 8), 2, False)(torch.ones(8, 4))
        for join in hvd.allreduce, hvd.allgather:
            assert_same_on_all_ranks(functional.dropout(join(split)).detach())

    on_ranks(2, run)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older releases compile no subclass")
def test_split_activations_and_shards_are_still_compiled(on_ranks):
    def run():
        from torch._dynamo import lookup_backend

        traced = []

        def record(graph, inputs):
            traced.extend(node.target for node in graph.graph.nodes)
            return lookup_backend("aot_eager")(graph, inputs)

        column = Column((4, 8), 2, False)
        masked = torch.compile(
            lambda x: functional.dropout(column(x).cos() * column.bias.exp()), backend=record
        )
        torch.manual_seed(0)
        first, second = hvd.allgather(masked(torch.ones(16, 4)).detach()[None]) == 0
        assert "cos" in traced
        assert (first != second).any()

    on_ranks(2, run)


def test_dropout_before_the_first_parallel_layer(on_ranks):
    def run():
        torch.manual_seed(0)
        model = parallelize(nn.Sequential(nn.Dropout(), nn.Linear(4, 4)), {"1": RowSplit()})
        torch.manual_seed(hvd.rank())
        found = model(torch.ones(8, 4))
        plain = nn.Sequential(nn.Dropout(), nn.Linear(4, 4))
        plain.load_state_dict(parallel.full_state_dict(model))
        torch.manual_seed(0)
        close(found, plain(torch.ones(8, 4)), atol=1e-6)

    on_ranks(2, run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_repeats_the_masks(on_ranks, reentrant):
    def saving(function, x):
        return checkpoint(function, x, reentrant)

    def offloaded(m, x):
        with torch.autograd.graph.save_on_cpu():
            return m[2:](saving(m[1], m[0](x)))

    ways = [
        lambda m, x: m(x),
        lambda m, x: saving(m, x),
        lambda m, x: m[2:](saving(m[:2], x)),
        lambda m, x: saving(m[1:], m[0](x)),
        lambda m, x: m[2:](m[1](saving(m[0], x))),
        lambda m, x: saving(lambda x: m[2:](saving(m[1], m[0](x))), x),
        offloaded,
        lambda m, x: torch.compile(m, backend="eager")(x),
    ]

    def run():
        results = []
        for way in ways:
            torch.manual_seed(hvd.rank())
            model, x = dropping(9), randn(6, 4).requires_grad_()
            way(model, x).sin().sum().backward()
            results.append([x.grad, *(p.grad for p in model.parameters()), torch.rand(1)])
            close(results[-1], results[0], atol=0, msg=f"way {len(results)}")

    on_ranks(2, run)


def test_a_resumed_run_draws_the_masks_of_an_uninterrupted_one(on_ranks, tmp_path):
    def trained(epochs, path):
        torch.manual_seed(hvd.rank())
        model = dropping(9)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batches = [randn(6, 4, seed=hvd.rank() // 2)] * 2
        options = {"epochs": epochs, "checkpoint": path, "progress": False}
        train.fit(model, optimizer, batches, lambda m, x: (m(x).sin().mean(), len(x)), **options)
        return parallel.full_state_dict(model)

    def run():
        trained(1, tmp_path)
        close(trained(2, tmp_path), trained(2, None), atol=0)

    on_ranks(4, run)


def test_the_loss_is_right_in_the_second_order_and_forward_mode_is_refused(on_ranks):
    def run():
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 7)).double()
        model = parallelize(copy.deepcopy(plain), {"0": RowSplit(), "2": ColumnSplit(False)})
        target = torch.tensor([0, 6, -100])
        losses = parallel.vocab_parallel_cross_entropy, functional.cross_entropy
        for each, loss in zip((model, plain), losses, strict=True):
            x = randn(3, 4).requires_grad_()
            value = loss(each(x), target, label_smoothing=0.1).square()
            (slope,) = torch.autograd.grad(value, x, create_graph=True)
            (value + slope.square().sum()).backward(inputs=list(each.parameters()))
        for param, full in zip(model.parameters(), plain.parameters(), strict=True):
            close(param.grad, own_part(full.grad, param))

        with forward_ad.dual_level():
            x = forward_ad.make_dual(randn(3, 4), randn(3, 4))
            for call in (
                model,
                Column((4, 4), 2).double(),
                lambda x: losses[0](x + hvd.rank(), target),
            ):
                with pytest.raises(NotImplementedError, match="jvp"):
                    call(x)

    on_ranks(2, run)


def test_the_loss_refuses_gathered_logits(on_ranks):
    def run():
        target = torch.tensor([0, 3])
        with pytest.raises(ValueError, match="all passed the same 4 logits"):
            parallel.vocab_parallel_cross_entropy(randn(2, 4), target)
        return parallel.vocab_parallel_cross_entropy(torch.zeros(2, 4), target).exp().item()

    assert on_ranks(2, run) == pytest.approx([8, 8])
