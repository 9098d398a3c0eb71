"""What hvd/torch/_patches.py relies on in torch. A failure here means that torch has changed."""

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from hvd.torch import _patches

USES = {
    "method": lambda param: param.grad.norm(),
    "operator": lambda param: 2 * param.grad,
    "in place": lambda param: param.grad.mul_(1),
    "keyword": lambda param: torch.add(torch.ones(2), other=param.grad),
    "list": lambda param: torch._foreach_norm([param.grad]),
    "data": lambda param: param.grad.data,
    "numpy": lambda param: param.grad.numpy(),
    "clipping": lambda param: nn.utils.clip_grad_norm_([param], 100),
}


@pytest.mark.parametrize("use", USES)
def test_torch_still_reports_the_first_use_of_a_gradient_whose_class_is_swapped(use):
    param, calls = nn.Parameter(torch.zeros(2)), []
    param.grad = grad = torch.ones(2)
    address = grad.data_ptr()
    _patches.guard(grad, lambda: calls.append(use))
    assert not calls
    for _ in range(2):
        USES[use](param)
        assert calls == [use]
    assert param.grad is grad
    assert (type(grad), grad.data_ptr()) == (torch.Tensor, address)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no scaler for the CPU before 2.3")
@pytest.mark.parametrize("method", ["step", "unscale_"])
def test_grad_scaler_still_reads_gradients_only_in_the_method_that_is_wrapped(on_ranks, method):
    def run():
        weight, scaler = nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu", 8.0)
        # With a pass still to come, nothing is in flight, and so no swapped class can step in.
        optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD([weight], lr=1), backward_passes_per_step=2
        )
        scaler.scale((weight * [1, torch.inf][hvd.rank()]).sum()).backward()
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
