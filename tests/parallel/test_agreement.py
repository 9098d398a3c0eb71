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
PLAN = {"up": ColumnSplit(False, heads=4), "down": RowSplit(True, heads=4)}


def checkpoint(function, x, reentrant):
    return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=reentrant)


def assert_same_gradients(model, plain):
    for (name, param), full in zip(model.named_parameters(), plain.parameters(), strict=True):
        close(param.grad, own_part(full.grad, param), msg=name)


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


class Block(nn.Module):
    """Four heads of width three, on which whole tensors act in one of several ways."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        self.before, self.norm, self.side = nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 6)
        self.up, self.down = nn.Linear(3, 12), nn.Linear(12, 3)

    def forward(self, x):
        x = self.before(x)
        latent, key = self.side(x).split(3, -1)
        heads = self.up(self.norm(x + latent)).unflatten(-1, (-1, 3))
        return x + key + self.down(self.way(self, heads, x, key).flatten(1).tanh())


def own_heads(block, heads, x, key):
    placement = parallel.placement_of(block.up.weight)
    first = placement.ranges[0].start // 3 if placement else 0
    return heads * block.side.weight.exp()[first : first + heads.shape[1]]


WAYS = {
    "a norm that also acts on whole activations": lambda block, heads, x, key: block.norm(heads),
    "a key that all heads share": lambda block, heads, x, key: heads * key[:, None],
    "a whole layer on the input": lambda block, heads, x, key: heads * block.before(x)[:, None],
    "a slice of a parameter": own_heads,
    "a norm that is recomputed alone": lambda block, heads, *_: checkpoint(block.norm, heads, True),
}


@pytest.mark.parametrize("size", [2, 3])
def test_whole_tensors_on_split_activations_get_their_whole_gradients(on_ranks, size):
    def run():
        for way in WAYS.values():
            torch.manual_seed(0)
            plain = nn.Sequential(Block(way), Block(way)).double()
            model = parallelize(copy.deepcopy(plain), {f"*.{k}": v for k, v in PLAN.items()})
            plain(randn(5, 3)).sin().sum().backward()
            for reentrant in None, False, True:
                model.zero_grad()
                x = randn(5, 3).requires_grad_()
                y = model(x) if reentrant is None else checkpoint(model, x, reentrant)
                y.sin().sum().backward()
                assert_same_gradients(model, plain)
        model[0].way = model[1].way = own_heads
        with pytest.raises(RuntimeError, match="it has no second derivative"):
            torch.autograd.grad(model(x).sum(), list(model.parameters()), create_graph=True)

    on_ranks(size, run)


def test_a_whole_activation_may_feed_both_the_parts_and_the_whole(on_ranks):
    def output(block, x):
        gate = block.before(x).sigmoid()
        heads = block.up(x).unflatten(-1, (-1, 3)) * gate[:, None]
        return block.down(heads.flatten(1)) + gate

    def run():
        torch.manual_seed(0)
        plain = Block(None).double()
        model = parallelize(copy.deepcopy(plain), PLAN)
        inputs = [randn(5, 3).requires_grad_() for _ in range(2)]
        for each, x in zip((model, plain), inputs, strict=True):
            output(each, output(each, each.norm(each.side(x)[:, :3]))).sin().sum().backward()
        assert_same_gradients(model, plain)
        close(inputs[0].grad, inputs[1].grad)

    on_ranks(3, run)


def test_a_parameter_that_is_each_members_own_is_not_summed_in_silence(on_ranks):
    def run():
        model = dropping(6, nn.PReLU(3, init=hvd.rank()))
        with pytest.raises(ValueError, match=r"parameter of shape \(3,\) .* differs between ranks"):
            model(randn(2, 4))

    on_ranks(2, run)


def test_mirrors_of_whole_parameters_get_their_whole_gradients(on_ranks):
    def run():
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(3, 5), nn.PReLU(), nn.Linear(5, 2)).double()
        model = parallelize(copy.deepcopy(plain), {"0": ColumnSplit(False), "2": RowSplit(True)})
        x, optimizer = randn(4, 3), torch.optim.SGD(model.parameters(), 1)
        train.one_epoch(model, optimizer, [x, x], lambda m, x: (m(x).sum(), 1), devices=["cpu"] * 2)
        plain(x).sum().backward()
        torch.optim.SGD(plain.parameters(), 1).step()
        close(parallel.full_state_dict(model), plain.state_dict())

    on_ranks(2, run)


def test_a_function_of_both_whole_and_split_tensors_sums_only_the_parts(on_ranks):
    class Both(torch.autograd.Function):
        """As a compiled graph may be."""

        @staticmethod
        def forward(ctx, heads, scale, shift):
            ctx.save_for_backward(heads, scale)
            return heads * scale, shift.clone()

        @staticmethod
        def backward(ctx, grad, shift_grad):
            heads, scale = ctx.saved_tensors
            return grad * scale, (grad * heads).sum((0, 1)), shift_grad

    def output(block, x):
        heads = block.up(x).unflatten(-1, (-1, 3))
        heads, shift = Both.apply(heads, block.norm.weight, block.norm.bias)
        return block.side(block.before(block.down(heads.flatten(1)) + shift))

    def run():
        torch.manual_seed(0)
        plain = Block(None).double()
        model = parallelize(copy.deepcopy(plain), PLAN)
        for each in model, plain:
            output(each, randn(5, 3)).sin().sum().backward()
        assert_same_gradients(model, plain)

    on_ranks(2, run)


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
        assert_same_gradients(model, plain)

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


def compiled(function):
    return torch.compile(function, backend="aot_eager")


@pytest.mark.skipif(torch.__version__ < "2.3", reason="older releases compile no subclass")
def test_parts_that_nearly_agree_are_summed_behind_a_compiled_graph(on_ranks):
    def run():
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(4, 8, bias=False), nn.PReLU(), nn.Linear(8, 2)).double()
        plain[0].weight.data[4:] = 1.001 * plain[0].weight[:4]
        plain[2].weight.data[:, 4:] = plain[2].weight[:, :4]
        model = parallelize(copy.deepcopy(plain), {"0": ColumnSplit(False), "2": RowSplit(True)})
        plain(randn(5, 4)).sum().backward()
        model[2](compiled(lambda h: model[1](h))(model[0](randn(5, 4)))).sum().backward()
        assert_same_gradients(model, plain)

    on_ranks(2, run)


@pytest.mark.skipif(torch.__version__ < "2.3", reason="older releases compile no subclass")
@pytest.mark.parametrize("takes_split", [False, True])
def test_a_compiled_graph_may_feed_a_column_layer_and_its_split_output(on_ranks, takes_split):
    """As in latent attention, where one projection gives a latent and a key for all heads."""

    def output(block, x, wrap):
        def project(x, queries):
            latent, key = block.side(x).split(3, -1)
            return block.norm(latent), key.cos(), None if queries is None else queries.sin()

        queries = block.up(x)
        latent, key, rotated = wrap(project)(block.before(x), queries if takes_split else None)
        heads = block.up(latent) * (rotated if takes_split else queries)
        return block.down((heads.unflatten(-1, (-1, 3)) * key[:, None]).flatten(1))

    def run():
        torch.manual_seed(0)
        plain = Block(None).double()
        model = parallelize(copy.deepcopy(plain), PLAN)
        output(plain, randn(5, 3), lambda function: function).sin().sum().backward()
        output(model, randn(5, 3), compiled).sin().sum().backward()
        assert_same_gradients(model, plain)

    on_ranks(2, run)


def test_a_function_may_take_a_members_own_slice_or_sum_by_itself(on_ranks):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, heads, scale, sums):
            ctx.save_for_backward(heads, scale)
            ctx.sums = sums
            return heads * scale

        @staticmethod
        def backward(ctx, grad):
            heads, scale = ctx.saved_tensors
            own = (grad * heads).sum_to_size(scale.shape)
            return grad * scale, hvd.allreduce(own, op=hvd.Sum) if ctx.sums else own, None

    def way(block, heads, x, key):
        placement = parallel.placement_of(block.up.weight)
        first = placement.ranges[0].start // 3 if placement else 0
        heads = Scale.apply(heads, block.side.weight.exp()[first : first + heads.shape[1]], False)
        return Scale.apply(heads, block.norm.weight.cos(), placement is not None)

    def run():
        torch.manual_seed(0)
        plain = Block(way).double()
        model = parallelize(copy.deepcopy(plain), PLAN)
        for each in model, plain:
            each(randn(5, 3)).sin().sum().backward()
        assert_same_gradients(model, plain)

    on_ranks(3, run)
