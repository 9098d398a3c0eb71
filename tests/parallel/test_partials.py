"""Whole tensors that act on split activations get the plain model's gradients, or all raise."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.autograd import backward as imported_backward
from torch.nn import functional

import horovod.torch as hvd
from hvd import parallel, train
from hvd.parallel import ColumnSplit, RowSplit, parallelize
from tests.parallel import pretrained
from tests.parallel.support import (
    close,
    own_part,
    randn,
)

PLAN = {"up": ColumnSplit(False, heads=4), "down": RowSplit(True, heads=4)}
compiles = pytest.mark.skipif(torch.__version__ < "2.3", reason="older ones fail on a subclass")


def checkpoint(function, x, reentrant):
    return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=reentrant)


def assert_same_gradients(model, plain):
    for (name, param), full in zip(model.named_parameters(), plain.parameters(), strict=True):
        close(param.grad, None if full.grad is None else own_part(full.grad, param), msg=name)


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


def assert_exact(way):
    torch.manual_seed(0)
    plain = Block(way).double()
    model = parallelize(copy.deepcopy(plain), PLAN)
    for each in model, plain:
        each(randn(5, 3)).sin().sum().backward()
    assert_same_gradients(model, plain)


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
        for inputs in list(model.parameters()), [x]:  # the second as for a gradient penalty
            with pytest.raises(RuntimeError, match="it has no second derivative"):
                torch.autograd.grad(model(x).sum(), inputs, create_graph=True)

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


def test_members_with_unequal_heads_may_take_different_paths(on_ranks):
    """As transformers' repeat_kv returns its input if there is one head."""

    def way(block, heads, x, key):
        key, count = block.before(x[:, None]), heads.shape[1]
        return heads * (key if count == 1 else key.repeat(1, count, 1))

    on_ranks(3, assert_exact, way)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wrap", [None, "reentrant", "checkpoint"])
def test_an_input_that_reaches_no_column_layer_is_whole_if_all_have_it(on_ranks, wrap, training):
    def backward(block, wrap):
        def conditioned(x, condition):
            gate = block.before(condition).sigmoid()
            return down(block, heads_of(block, x) * gate[:, None]) + gate

        condition = randn(5, 3, seed=1).requires_grad_()
        WRAPS.get(wrap, lambda f: f)(conditioned)(randn(5, 3), condition).sin().sum().backward()
        return condition.grad

    def run():
        torch.manual_seed(0)
        plain = Block(None).double().train(training)
        model = parallelize(copy.deepcopy(plain), PLAN)
        close(backward(model, wrap), backward(plain, None))
        assert_same_gradients(model, plain)

    on_ranks(2, run)


def test_an_input_that_is_a_members_own_keeps_its_own_gradient(on_ranks):
    def run():
        torch.manual_seed(0)
        plain = Block(None).double()
        model = parallelize(copy.deepcopy(plain), PLAN)
        own = slice(2 * hvd.rank(), 2 * hvd.rank() + 2)
        alike, heads = randn(5, 2, 3).repeat(1, 2, 1), lambda block: heads_of(block, randn(5, 3))
        for full, use in [
            (randn(5, 4, 3), lambda block, leaf: heads(block) * block.norm(leaf)),
            (alike, lambda block, leaf: heads(block) + 0.1 * leaf),  # noise from one seed
            (torch.ones_like(alike), lambda block, leaf: heads(block) * leaf),  # a mask of heads
            (alike.clone(), lambda block, leaf: leaf),
        ]:
            part = full[:, own].clone().requires_grad_()
            for block, leaf in (plain, full.requires_grad_()), (model, part):
                down(block, use(block, leaf)).sin().sum().backward()
            close(part.grad, full.grad[:, own])
            assert_same_gradients(model, plain)

        leaves = [randn(5, 4, 3).requires_grad_() for _ in range(2)]  # whole, and sliced
        for block, leaf in (plain, leaves[0]), (model, leaves[1][:, own]):
            down(block, heads(block) * block.norm(leaf)).sin().sum().backward()
        close(leaves[1].grad, leaves[0].grad)
        assert_same_gradients(model, plain)

        gated = heads(model) * model.norm(randn(3).requires_grad_())
        with pytest.raises(ValueError, match="rank 1"):  # and the job goes on
            model.down(gated.flatten(1)[:, hvd.rank() :])
        close(down(model, heads(model)), down(plain, heads(plain)))

    on_ranks(2, run)


def test_a_parameter_that_is_each_members_own_is_not_summed_in_silence(on_ranks):
    def run():
        torch.manual_seed(0)
        layers = nn.Linear(4, 6), nn.PReLU(3, init=hvd.rank()), nn.Linear(6, 4)
        model = parallelize(
            nn.Sequential(*layers).double(), {"0": ColumnSplit(False), "2": RowSplit(True)}
        )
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


def compiled(function):
    return torch.compile(function, backend="aot_eager")


@compiles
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


@compiles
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

    on_ranks(3, assert_exact, way)


class Recompute(torch.autograd.Function):
    """A checkpoint of the user's, and so a function that may do anything."""

    @staticmethod
    def forward(ctx, name, function, *inputs):
        ctx.name = name
        setattr(ctx, name, function)
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx, *grads):
        inputs = [each.detach().requires_grad_() for each in ctx.saved_tensors]
        with torch.enable_grad():
            torch.autograd.backward(getattr(ctx, ctx.name)(*inputs), grads)
        return None, None, *(each.grad for each in inputs)


class Reordered(torch.autograd.Function):
    """A checkpoint whose saved tensors are not in the order of its inputs, as fairscale's."""

    @staticmethod
    def forward(ctx, unsaved, function, *inputs):
        ctx.run_function = function
        ctx.save_for_backward(*reversed(inputs))
        return function(*inputs)

    @staticmethod
    def backward(ctx, *grads):
        inputs = [each.detach().requires_grad_() for each in reversed(ctx.saved_tensors)]
        with torch.enable_grad():
            imported_backward(ctx.run_function(*inputs), grads)
        return None, None, *(each.grad for each in inputs)


def fused(function):
    return functools.partial(Recompute.apply, "kernel", function)


WRAPS = {
    "function": fused,
    "compiled": compiled,
    "custom checkpoint": lambda f: functools.partial(Recompute.apply, "run_function", f),
    "reordered": lambda f: functools.partial(Reordered.apply, torch.ones(0).requires_grad_(), f),
    "reentrant": lambda f: functools.partial(recomputed, f, use_reentrant=True),
    "checkpoint": lambda f: functools.partial(recomputed, f, use_reentrant=False),
}
CHECKPOINTS = "custom checkpoint", "reordered", "reentrant", "checkpoint"
KNOWS_SHAPES = hasattr(torch.ones(1, requires_grad=True).sin().grad_fn, "_input_metadata")
UNTRACEABLE = r"rank \d: .* shape \(5, 2, 3\) cannot be traced .* use_reentrant=False"


def recomputed(*args, **options):
    return torch.utils.checkpoint.checkpoint(*args, **options)


def heads_of(block, x):
    return block.up(x).unflatten(-1, (-1, 3))


def down(block, heads):
    return block.down(heads.flatten(1))


def norm_of_each_head(block, x, wrap):
    norm = wrap(lambda heads, weight, bias: functional.layer_norm(heads, (3,), weight, bias))
    return down(block, norm(heads_of(block, x), block.norm.weight, block.norm.bias))


def parameters_inside(block, x, wrap):
    return down(block, wrap(lambda heads: block.norm(heads))(heads_of(block, x)))


def rotation_and_attention(block, x, wrap):
    heads = block.norm(heads_of(block, x))
    q, k = wrap(lambda h, angle: (h * angle.cos(), h * angle.sin()))(heads, block.before.bias)
    return down(block, wrap(lambda q, k, v: (q * k).softmax(-1) * v)(q, k, heads))


def layers_inside(block, x, wrap):
    for _ in range(2):
        heads = wrap(lambda x: heads_of(block, x))(x)
        x = x + wrap(lambda heads: down(block, heads))(block.norm(heads))
    return x


def row_layer_inside(block, x, wrap):
    rest = wrap(lambda heads, key: down(block, heads * key[:, None]))
    return x + rest(block.norm(heads_of(block, x)), block.side(x)[:, :3])


def nested(block, x, wrap):
    inner = wrap(lambda heads, key: down(block, heads * key[:, None]))
    outer = wrap(lambda heads, key: inner(heads.clone(), key))
    return x + outer(block.norm(heads_of(block, x)), block.side(x)[:, :3])


def within_a_checkpoint(block, x, wrap):
    inner = wrap(lambda heads: down(block, heads))
    return checkpoint(lambda heads: inner(heads.sin()), block.norm(heads_of(block, x)), False)


def round_a_checkpoint(block, x, wrap):
    outer = wrap(lambda heads: checkpoint(lambda h: down(block, h.sin()), heads, False))
    return outer(block.norm(heads_of(block, x)))


def unpacking_a_checkpoint(block, x, wrap):
    """The function's backward starts the recomputation, which meets a leaf that is no input."""
    last, own = wrap(torch.sin), torch.ones((), requires_grad=True)
    return checkpoint(lambda x: last(down(block, heads_of(block, x) * own)), x, False)


def separate_inputs(block, x, wrap):
    both = wrap(lambda heads, scale, shift: (heads * scale, shift.cos()))
    heads, shift = both(heads_of(block, x), block.norm.weight, block.norm.bias)
    return down(block, heads) + shift


def one_input_for_both(block, x, wrap):
    both = wrap(lambda heads, scale: (heads * scale, scale.cos()))
    heads, shift = both(heads_of(block, x), block.norm.weight)
    return down(block, heads) + shift


def one_result_for_both(block, x, wrap):
    heads, gate = wrap(lambda h, w: (h.sin(), w.cos()))(heads_of(block, x), block.norm.weight)
    gate = gate.exp()
    return down(block, heads * gate) + gate


def gate_for_both(block, x, wrap):
    gate = wrap(lambda w: w.cos())(block.norm.weight)
    return down(block, heads_of(block, x) * gate) + gate


def column_layer_and_key(block, x, wrap):
    heads, key = wrap(lambda x: (heads_of(block, x), x.cos()))(x)
    return down(block, heads * key[:, None])


def parameters_of_a_key(block, x, wrap):
    return down(block, heads_of(block, x) * wrap(lambda x: block.norm(x))(x)[:, None])


def row_layer_then_key(block, x, wrap):
    whole = wrap(lambda heads: down(block, heads))(heads_of(block, x))
    return whole + down(block, heads_of(block, x) * block.side(whole)[:, None, :3])


# Each program, the wraps under which it is exact, and those under which it is refused.
PROGRAMS = [
    (norm_of_each_head, WRAPS, ()),
    (parameters_inside, WRAPS, ()),
    (rotation_and_attention, WRAPS, ()),
    (layers_inside, CHECKPOINTS, ("function",)),
    (row_layer_inside, (*CHECKPOINTS, "function"), ()),
    (nested, (*CHECKPOINTS, "function"), ()),
    (within_a_checkpoint, ("reentrant", "function"), ()),
    (round_a_checkpoint, ("reentrant", "function"), ()),
    (unpacking_a_checkpoint, ("reentrant", "function"), ()),
    (separate_inputs, CHECKPOINTS, ("function", "compiled")),
    (one_input_for_both, CHECKPOINTS, ("function", "compiled")),
    (one_result_for_both, ("checkpoint",), ("function", "compiled", "reentrant")),
    (gate_for_both, ("checkpoint", "compiled"), ("function", "reentrant")),
    (column_layer_and_key, (*CHECKPOINTS, "function"), ()),
    (parameters_of_a_key, WRAPS, ()),
    (row_layer_then_key, ("checkpoint",), ("function", "reentrant")),
]


@pytest.mark.parametrize(
    ("program", "wrap", "is_exact"),
    [(each, wrap, wrap in exact) for each, exact, rest in PROGRAMS for wrap in (*exact, *rest)],
)
def test_gradients_behind_a_function_are_exact_or_refused(on_ranks, program, wrap, is_exact):
    if wrap == "compiled" and torch.__version__ < "2.3":
        pytest.skip("older releases fail on a subclass")
    is_exact |= wrap == "compiled" and torch.__version__ < "2.8"  # which run subclasses eagerly

    def backward(block, wrap):
        program(block, block.before(randn(5, 3)), wrap).sin().sum().backward()

    def run():
        torch.manual_seed(0)
        plain = Block(None).double()
        model = parallelize(copy.deepcopy(plain), PLAN)
        backward(plain, lambda function: function)
        if program is within_a_checkpoint and not KNOWS_SHAPES:
            with pytest.raises(RuntimeError, match=UNTRACEABLE):
                backward(model, WRAPS[wrap])
        elif is_exact:
            backward(model, WRAPS[wrap])
            assert_same_gradients(model, plain)
        else:
            with pytest.raises(RuntimeError, match=rf"rank {hvd.rank()}: .* shape .* outside"):
                backward(model, WRAPS[wrap])

    on_ranks(2, run)


def test_a_checkpoint_may_pass_keywords_and_expect_one_tensor_back(on_ranks):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, heads):
            ctx.run_function, ctx.heads = function, heads
            return function(heads, scale=2)

        @staticmethod
        def backward(ctx, grad):
            heads = ctx.heads.detach().requires_grad_()
            with torch.enable_grad():
                ctx.run_function(heads, scale=2).backward(grad)
            return None, heads.grad

    def way(block, heads, *_):
        return Scaled.apply(lambda heads, scale: block.norm(heads) * scale, heads)

    on_ranks(2, assert_exact, way)


def test_inputs_of_one_shape_that_unpack_only_once_are_refused(on_ranks):
    def run():
        torch.manual_seed(0)
        model = parallelize(Block(None).double(), PLAN)
        inner = WRAPS["reentrant"](lambda q, k: down(model, q * k))
        heads = heads_of(model, randn(5, 3))
        output = checkpoint(lambda heads: inner(heads.sin(), model.norm(heads)), heads, False)
        with pytest.raises(RuntimeError, match=UNTRACEABLE):
            output.sum().backward()

    on_ranks(2, run)


@pytest.mark.parametrize("ratio", [1.001, 1])
def test_a_scalars_parts_are_summed_if_close_and_refused_if_equal(on_ranks, ratio):
    def run():
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(4, 8, bias=False), nn.PReLU(), nn.Linear(8, 2)).double()
        plain[0].weight.data[4:] = ratio * plain[0].weight[:4]
        plain[2].weight.data[:, 4:] = plain[2].weight[:, :4]
        model = parallelize(copy.deepcopy(plain), {"0": ColumnSplit(False), "2": RowSplit(True)})
        plain(randn(5, 4)).sum().backward()
        loss = model[2](fused(functional.prelu)(model[0](randn(5, 4)), model[1].weight)).sum()
        if ratio == 1:
            with pytest.raises(RuntimeError, match=r"shape \(1,\) .* may have summed them"):
                loss.backward()
        else:
            loss.backward()
            assert_same_gradients(model, plain)

    on_ranks(2, run)


def test_an_overflow_behind_a_function_is_left_for_the_loss_scaler(on_ranks):
    def run():
        torch.manual_seed(0)
        model = parallelize(Block(None).double(), PLAN)
        (norm_of_each_head(model, randn(5, 3), fused).sum() * torch.inf).backward()
        assert not model.norm.weight.grad.isfinite().any()

    on_ranks(2, run)


@compiles
@pytest.mark.parametrize("family", ["norm of each head", "latent attention"])
def test_compiled_models_with_whole_tensors_on_their_heads(on_ranks, tmp_path, family):
    pytest.importorskip("transformers")

    def run():
        plain = pretrained.saved(tmp_path, family)
        model = pretrained.load(tmp_path)
        pretrained.close(pretrained.train(compiled(model), 2, 1), pretrained.train(plain, None, 1))
        pretrained.close(parallel.full_state_dict(model), plain.state_dict())
        torch.compiler.reset()

    on_ranks(2, run)
