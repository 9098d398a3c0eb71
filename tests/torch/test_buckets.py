"""The usual step takes the fast path: few requests, in backward, in place, with little Python."""

import gc
import sys
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from hvd.torch._optimizer.reduction import Reduction
from hvd.torch._optimizer.slow_path import SlowPath
from tests.torch.oracle import Heads, error, network, sgd

pytestmark = pytest.mark.quick


@contextmanager
def spying(owner, method):
    """The arguments of each call."""
    calls, original = [], getattr(owner, method)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, lambda *args: calls.append(args[1:]) or original(*args))
        yield calls


def train(optimizer, loss, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("groups", "midway", "sizes"),
    [(None, 1, [2, 2]), (4, 2, [1] * 4), (1, 0, [4]), ("last three", 0, [1, 3])],
)
def test_buckets_are_sent_during_backward_once(on_ranks, groups, midway, sizes):
    def run():
        model, seen = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)), []
        listed = [list(model.parameters())[1:]] if groups == "last three" else groups
        optimizer = hvd.DistributedOptimizer(sgd(model), groups=listed)
        train(optimizer, lambda: model(torch.ones(2, 512)).sum())
        optimizer.zero_grad()
        with spying(Reduction, "start") as sent, spying(SlowPath, "run") as slow:
            hidden = model[0](torch.ones(2, 512))
            hidden.register_hook(lambda _: seen.append(len(sent)))
            model[1](hidden).sum().backward()
            assert sorted(len(call[0]) for call in sent) == sizes
            optimizer.step()
        assert (seen, len(sent), slow) == ([midway], len(sizes), [])

    on_ranks(2, run)


@pytest.mark.skipif(not hasattr(torch._C, "_storage_address"), reason="older releases need a copy")
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_gradients_are_reduced_where_autograd_left_them(on_ranks, layout, set_to_none):
    def run():
        model = nn.Conv2d(2, 3, 2).to(memory_format=getattr(torch, layout))
        optimizer = hvd.DistributedOptimizer(sgd(model))
        counters = lambda: hvd.global_process_set._engine.counters["plain_tensors"]  # noqa: E731
        for _ in range(3):
            optimizer.zero_grad(set_to_none)
            before = counters()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(torch.Tensor, "clone", None)
                model(torch.full((1, 2, 2, 2), 1.0 + 2 * hvd.rank())).sum().backward()
                sent = counters() - before
            optimizer.step()
        assert sent == 2  # and not through a buffer
        assert model.weight.grad.eq(2).all()

    on_ranks(2, run)


@pytest.mark.parametrize("options", [{}, {"op": hvd.Sum}, {"backward_passes_per_step": 2}], ids=str)
@pytest.mark.parametrize("clips", [False, True])
def test_python_calls_do_not_grow_with_the_parameters(on_ranks, options, clips):
    def calls_in_a_step(count):
        params = [nn.Parameter(torch.ones(2)) for _ in range(count)]
        optimizer, calls = hvd.DistributedOptimizer(torch.optim.SGD(params, 0.1), **options), []

        def note(frame, event, _):
            if "_answer" in (frame.f_code.co_name, frame.f_back.f_code.co_name):
                return  # a wait for a slower rank
            if event == "call" and frame.f_globals["__name__"].startswith("hvd."):
                calls.append(frame.f_code.co_name)

        for step in range(3):
            sys.setprofile(note if step == 2 else None)
            optimizer.zero_grad()
            for _ in range(optimizer.backward_passes_per_step):
                sum(param.square().sum() for param in params).backward()
            for param in params if clips else ():
                param.grad.clamp_(-1, 1)
            optimizer.step()
        sys.setprofile(None)
        return len(calls)

    def run():
        few, many = calls_in_a_step(4), calls_in_a_step(400)
        assert many < few + 100  # which is for waits, and is less than one for each parameter
        assert few < 300

    on_ranks(2, run)


@pytest.mark.parametrize("change", ["unused on one rank", "frozen", "thawed"])
def test_the_fast_path_outlasts(on_ranks, change):
    def run():
        model = Heads()
        model.heads[1].requires_grad_(change != "thawed")
        optimizer = hvd.DistributedOptimizer(sgd(model))
        both = lambda: sum(error(model.through(head), 0, 0) for head in (0, 1))  # noqa: E731
        train(optimizer, both)
        model.heads[1].requires_grad_(change != "frozen")
        train(optimizer, both)
        with spying(SlowPath, "run") as slow:
            if change == "unused on one rank" and hvd.rank():
                train(optimizer, lambda: error(model.through(0), 0, 0))
            else:
                train(optimizer, both)
        assert not slow
        assert (model.heads[1].weight.grad is None) == (change == "frozen")

    on_ranks(2, run)


def test_a_hook_that_reads_each_gradient_costs_linear_work(on_ranks):
    def lines_in_a_step(count):
        params, lines = [nn.Parameter(torch.ones(2)) for _ in range(count)], []
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 0.1))
        for param in params:
            param.register_post_accumulate_grad_hook(lambda each: each.grad.norm() and None)

        def note(frame, *_):
            lines.append(None)
            return note if "_optimizer" in frame.f_globals.get("__name__", "") else None

        train(optimizer, lambda: torch.stack(params).sum())
        sys.settrace(note)
        train(optimizer, lambda: torch.stack(params).sum())
        sys.settrace(None)
        return len(lines)

    def run():
        assert lines_in_a_step(200) < 12 * lines_in_a_step(20)

    on_ranks(2, run)


def test_a_model_goes_with_its_optimizer_without_the_collector(on_ranks):
    def run():
        model = network()
        optimizer = hvd.DistributedOptimizer(sgd(model))
        train(optimizer, lambda: error(model, 0, 0), steps=2)  # noqa: F821
        weight = weakref.ref(model[0].weight)
        gc.disable()
        del model, optimizer
        is_gone = weight() is None
        gc.enable()
        return is_gone

    assert on_ranks(2, run) == [True, True]


def test_a_compiled_model_stays_one_graph(on_ranks):
    def run():
        model, graphs = network(), []
        optimizer = hvd.DistributedOptimizer(sgd(model), backward_passes_per_step=2)
        compiled = torch.compile(
            model, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True
        )
        for step in range(6):
            error(compiled, step, hvd.rank()).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        torch.compiler.reset()
        return len(graphs)

    assert on_ranks(2, run) == [1, 1]
