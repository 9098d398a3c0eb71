"""Tensors without memory of their own, and calls that something records: right, or refused."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import horovod.torch as hvd
import hvd as thin


def out_of_place(api):
    return [
        api.allreduce,
        api.allgather,
        api.alltoall,
        api.reducescatter,
        lambda t: api.broadcast(t, 1),
        lambda t: api.grouped_allreduce([t])[0],
        lambda t: api.grouped_allgather([t])[0],
        lambda t: api.grouped_reducescatter([t])[0],
    ]


def unrecorded():
    """The calls that bypass autograd."""
    return [
        *out_of_place(thin),
        hvd.allreduce_,
        lambda t: hvd.broadcast_(t, 1),
        lambda t: hvd.grouped_allreduce_([t])[0],
        lambda t: hvd.synchronize(hvd.allreduce_async(t)),
        lambda t: hvd.synchronize(hvd.allreduce_async_(t)),
        lambda t: hvd.synchronize(hvd.allgather_async(t)),
    ]


def every_call():
    return out_of_place(hvd) + unrecorded()


def own(rows=4):
    return torch.arange(rows * 1.0) + 10 * hvd.rank()


class Wrapper(torch.Tensor):
    """A subclass that only stands for a tensor, as DTensor does."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(*(getattr(arg, "inner", arg) for arg in args), **kwargs or {}))


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


def test_tensors_without_memory_are_refused(on_ranks):
    def run():
        cases = [
            (shrunk(own(), 0), ValueError, "needs 16 bytes, and its storage has 0"),
            (shrunk(own(), 12), ValueError, "needs 16 bytes, and its storage has 12"),
            (shrunk(own(8)[4:], 0), ValueError, "needs 32 bytes"),
            (shrunk(own(8)[4:], 16), ValueError, "needs 32 bytes"),
            (shrunk(own(8)[::2], 16), ValueError, "needs 28 bytes"),
            (shrunk(torch.nn.Parameter(own()), 0), ValueError, "freed"),
            (Wrapper(own()), TypeError, "Wrapper"),
            (FakeTensorMode().from_tensor(own()), TypeError, "FakeTensor"),
            (torch._to_functional_tensor(own()), ValueError, "no memory"),
            (torch._to_functional_tensor(own(8)[4:]), ValueError, "no memory"),
            (own().to("meta"), ValueError, "meta"),
            (torch.nested.nested_tensor([own(), own(2)]), ValueError, "nested"),
        ]
        if torch.__version__ >= "2.2":
            jagged = torch.nested.nested_tensor([own(), own(2)], layout=torch.jagged)
            cases.append((jagged, ValueError, "jagged"))
        for tensor, kind, message in cases:
            for call in every_call():
                with pytest.raises(kind, match=message):
                    call(tensor)
            for call, rows in (hvd.allgather, 2), (hvd.alltoall, 4), (hvd.reducescatter, 8):
                good = torch.empty(4)
                with pytest.raises(hvd.HorovodInternalError, match=message):
                    call(own(rows), out=tensor if hvd.rank() else good)
        for api in hvd, thin:
            with pytest.raises(ValueError, match="freed"):
                api.allreduce(shrunk(own(), 0), compression=hvd.Compression.fp16)

    on_ranks(2, run)


def test_lazy_tensors_give_their_values(on_ranks):
    class Tagged(torch.Tensor):
        pass

    def zeros(rows=4):
        weight = torch.ones(rows, requires_grad=True)
        return torch.autograd.grad(weight.sgn().sum(), weight)[0]

    def run():
        assert zeros()._is_zerotensor()
        makers = [
            lambda: own() if hvd.rank() else zeros(),
            lambda: own() if hvd.rank() else zeros(8)[4:],
            lambda: torch._neg_view(own()),
            lambda: (own() * 1j).conj(),
            lambda: (own() * 1j).conj().imag,
            lambda: own().as_subclass(Tagged),
            lambda: own(8)[4:],
        ]
        for make in makers:
            for call in every_call():
                plain = torch.tensor(make().tolist() if not make()._is_zerotensor() else [0.0] * 4)
                assert call(make()).tolist() == call(plain).tolist()
        assert hvd.allgather(own(2), out=zeros()).tolist() == [0, 1, 10, 11]

        weight = torch.nn.Parameter(torch.ones(2))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
        (weight if hvd.rank() else weight.sgn()).sum().backward()
        optimizer.step()
        assert weight.tolist() == [0.5, 0.5]

    on_ranks(2, run)


def test_transforms_and_exports_are_refused(on_ranks):
    class Model(torch.nn.Module):
        def __init__(self, call):
            super().__init__()
            self.call = call

        def forward(self, tensor):
            return self.call(tensor)

    def dual(call, tensor):
        with forward_ad.dual_level():
            call(forward_ad.make_dual(tensor, own()))

    def faked(call):
        tensor = own()
        with FakeTensorMode(allow_non_fake_inputs=True):
            call(tensor)

    def run():
        attempts = [
            lambda call: dual(call, own()),
            lambda call: dual(call, own().requires_grad_()),
            lambda call: torch.func.jvp(call, (own(),), (own(),)),
            lambda call: torch.func.grad(lambda t: call(t * 2).sum())(own()),
            lambda call: torch.func.vmap(call)(torch.ones(3, 4)),
            lambda call: torch.func.functionalize(call)(own()),
            lambda call: make_fx(lambda t: call(t))(own()),
            lambda call: make_fx(lambda t: call(t), pre_dispatch=True)(own()),
        ]
        if torch.__version__ >= "2.5":  # earlier, its tensors are refused as having no memory
            attempts.append(lambda call: torch.export.export(Model(call), (own(),), strict=False))
        for call in every_call():
            for attempt in attempts:
                with pytest.raises(
                    (ValueError, NotImplementedError), match=f"on rank {hvd.rank()}"
                ):
                    attempt(call)
            with pytest.raises(TypeError, match="FakeTensor"):
                faked(call)
        for call in out_of_place(hvd):
            with pytest.raises(NotImplementedError, match="forward-mode"):  # as Horovod does
                dual(call, own())
        for call in unrecorded():
            with pytest.raises(ValueError, match=r"torch\.jit\.trace"):
                torch.jit.trace(lambda t, call=call: call(t), own())

    on_ranks(2, run)


def test_a_constant_may_be_sent_where_nothing_is_lost(on_ranks):
    def run():
        modes = [forward_ad.dual_level, lambda: FlopCounterMode(display=False)]
        for call in every_call():
            expected = call(own())
            for mode in *modes, lambda: torch.device("cpu"), torch.inference_mode:
                with mode():
                    assert_close(call(own()), expected)
            for transform in torch.func.vmap, torch.func.functionalize:
                tensor = own()
                scaled = transform(lambda t, call=call, tensor=tensor: t * call(tensor))
                assert_close(scaled(torch.ones(1, 1)), expected[None])

    on_ranks(2, run)


def test_a_trace_repeats_the_collective_and_its_gradient(on_ranks):
    def gradient(function, *inputs):
        tensor = inputs[0].clone().requires_grad_()
        output = function(tensor, *inputs[1:])
        return output, torch.autograd.grad(output.square().sum(), tensor)

    def run():
        halved = [lambda t: hvd.allreduce(t, compression=hvd.Compression.fp16)]
        for call in out_of_place(hvd) + halved:
            traced = torch.jit.trace(lambda t, call=call: call(t) + 0, torch.ones(2))
            assert_close(traced(own(6)), call(own(6)))
            assert_close(gradient(traced, own(6)), gradient(call, own(6)))

        def uneven(tensor, splits):
            return hvd.alltoall(tensor, splits)[0]

        traced = torch.jit.trace(uneven, (own(2), torch.tensor([1, 1])))
        inputs = own(5), torch.tensor([1, 3])
        assert_close(gradient(traced, *inputs), gradient(uneven, *inputs))

    on_ranks(2, run)
