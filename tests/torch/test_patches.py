"""What hvd's patches and hooks rely on in torch. A failure here means that torch has changed."""

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from hvd.torch import _patches


def test_tensor_subclasses_still_know_the_attribute_that_is_intercepted(on_ranks):
    def run():
        seen = []

        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                seen.append(func)
                return super().__torch_function__(func, types, args, kwargs)

        weight = torch.zeros(2).as_subclass(Watched).requires_grad_()
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        seen.clear()
        assert weight.grad is None
        assert seen == [torch.Tensor.grad.__get__]
        for _ in range(2):
            (weight * (1 + 2 * hvd.rank())).sum().backward()
            assert weight.grad.tolist() == [2, 2]
            optimizer.step()
            del weight.grad
        return weight.tolist(), weight.grad

    assert on_ranks(2, run) == [([-4, -4], None)] * 2


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older releases compile no subclass")
def test_a_tensor_subclass_is_still_compiled_whole(on_ranks):
    def run():
        class Plain(torch.Tensor):
            pass

        kept = hvd.DistributedOptimizer(torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1))
        compiled = torch.compile(lambda x: x.cos() + 1, backend="eager", fullgraph=True)
        result = compiled(torch.zeros(1).as_subclass(Plain)).item()
        torch.compiler.reset()
        return result, kept.op

    assert on_ranks(2, run) == [(2, hvd.Average)] * 2


def test_torch_still_tells_backward_from_autograd_grad():
    weight, seen = nn.Parameter(torch.zeros(1)), []
    weight.register_hook(lambda _: seen.append(_patches.accumulates()))
    weight.sum().backward()
    weight.sum().backward(inputs=[weight])
    torch.autograd.grad(weight.sum(), weight)
    assert seen == [True, True, False]


def test_torch_still_tells_when_it_is_in_backward_and_when_it_compiles():
    weight, seen = nn.Parameter(torch.zeros(1)), []

    def note(*_):
        seen.append((_patches.in_backward(), _patches.is_compiling()))

    note()
    weight.register_post_accumulate_grad_hook(note)
    weight.sum().backward()
    torch.compile(lambda x: x + 1, backend=lambda graph, _: note() or graph.forward)(weight)
    torch.compiler.reset()
    assert seen == [(False, False), (True, False), (False, True)]


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no scaler for the CPU before 2.3")
@pytest.mark.parametrize("method", ["step", "unscale_"])
def test_grad_scaler_still_reads_gradients_only_in_the_method_that_is_wrapped(on_ranks, method):
    def run():
        weight, scaler = nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu", 8.0)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        loss = scaler.scale((weight * torch.inf).sum())
        if hvd.rank():  # the other has no gradient whose use would wait
            loss.backward()
        optimizer.step = lambda: None  # a rank that stepped alone would wait for ever
        getattr(scaler, method)(optimizer)
        scaler.update()
        return scaler.get_scale()

    assert on_ranks(2, run) == [4, 4]


def test_dynamo_still_keeps_out_of_hvds_code(on_ranks):
    def run():
        weight, traced = nn.Parameter(torch.zeros(1)), []
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))

        def record(graph, _):
            traced.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
            return graph.forward

        @torch.compile(backend=record)
        def train():
            (weight * (1 + 2 * hvd.rank())).sum().backward()
            optimizer.step()

        train()
        torch.compiler.reset()
        assert traced
        assert not [stack for stack in traced if "/hvd/torch/" in stack]
        return weight.item()

    assert on_ranks(2, run) == [-2, -2]
