"""torch's CUDA tensors: the collectives, and training against one process on the joined batch."""

import copy
from unittest import mock

import numpy as np
import pytest

import hvd
from tests.harness import cases


def test_random_calls_equal_numpy(on_devices):
    def body(torch, device):
        def wrap(rng, array):
            tensor = torch.from_numpy(array.copy()).to(device)
            # torch has no CUDA kernel to rearrange the wider unsigned types in some releases.
            if tensor.ndim > 1 and array.dtype.kind != "u" and rng.integers(2):
                return tensor.transpose(0, -1).contiguous().transpose(0, -1)
            return tensor

        def unwrap(tensor):
            assert tensor.device == device
            return tensor.cpu().numpy()

        cases.check_many(seed=5, wrap=wrap, unwrap=unwrap)

    on_devices(2, body)


@pytest.mark.native
def test_bfloat16_is_summed_in_float32(on_devices):
    def body(torch, device):
        torch.manual_seed(0)
        everyone = torch.randn(4, 30_000).bfloat16()
        own = everyone[hvd.rank()].to(device)
        for op, exact in [(hvd.Sum, sum(everyone.float())), (hvd.Max, everyone.amax(0))]:
            assert torch.equal(hvd.allreduce(own, op=op).cpu(), exact.bfloat16())

    on_devices(4, body)


def test_dtypes_without_arithmetic_move(on_devices):
    def body(torch, device):
        eight_bits = torch.tensor([hvd.rank() + 1.0]).to(torch.float8_e4m3fn).to(device)
        assert hvd.allgather(eight_bits).cpu().float().tolist() == [1, 2, 3, 4]
        with pytest.raises(hvd.HorovodInternalError, match="Mismatched data types"):
            hvd.allgather(eight_bits.view(torch.float8_e5m2) if hvd.rank() else eight_bits)

    on_devices(4, body)


def make_model(torch, device, sparse):
    torch.manual_seed(0)
    layers = torch.nn.EmbeddingBag(50, 40, sparse=sparse), torch.nn.Linear(40, 60), torch.nn.Tanh()
    return torch.nn.Sequential(*layers).double().to(device)


def loss(torch, model, device, step, rank):
    tokens = np.random.default_rng([step, rank]).integers(50, size=(6, 3))
    return model(torch.from_numpy(tokens).to(device)).square().mean()


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_training_with_a_join_equals_one_process(on_devices, sparse):
    def body(torch, device):
        import hvd.torch

        steps = [2, 4]  # on each rank
        model = make_model(torch, device, sparse)
        alone = copy.deepcopy(model)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.5))
        hvd.torch.broadcast_parameters(model.state_dict(), 0)
        for step in range(steps[hvd.rank()]):
            optimizer.zero_grad()
            loss(torch, model, device, step, hvd.rank()).backward()
            optimizer.step()
        hvd.torch.broadcast_parameters(model.state_dict(), hvd.torch.join())

        optimizer = torch.optim.SGD(alone.parameters(), lr=0.5)
        for step in range(max(steps)):
            optimizer.zero_grad()
            losses = [loss(torch, alone, device, step, r) for r in range(2) if step < steps[r]]
            (sum(losses) / 2).backward()
            optimizer.step()
        for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
            np.testing.assert_allclose(ours.tolist(), expected.tolist(), atol=1e-12)

    on_devices(2, body)


def test_adasum_training_combines_the_updates(on_devices):
    def body(torch, device):
        weight = torch.nn.Parameter(torch.zeros(3000, device=device))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Adasum)
        weight[hvd.rank() :: 2].sum().backward()  # orthogonal, so they add up
        optimizer.step()
        assert weight.tolist() == [-1] * 3000

    on_devices(2, body, hosts="ab")


def test_sync_batch_norm_equals_the_joined_batch(on_devices):
    def body(torch, device):
        import hvd.torch

        torch.manual_seed(0)
        batch = torch.randn(8, 3, dtype=torch.float64).to(device).requires_grad_()
        own = batch.detach().chunk(2)[hvd.rank()].requires_grad_()
        expected = torch.nn.BatchNorm1d(3).double().to(device)(batch)
        output = hvd.torch.SyncBatchNorm(3).double().to(device)(own)
        for result in (expected, output):
            result.exp().sum().backward()
        for ours, whole in [(output, expected), (own.grad, batch.grad)]:
            np.testing.assert_allclose(ours.tolist(), whole.chunk(2)[hvd.rank()].tolist())

    on_devices(2, body)


def test_buckets_are_longer_under_nccl(on_simulator):
    def body(gpu):
        import torch

        from hvd.torch._optimizer.taps import attached

        with gpu.torch_device():
            weights = [torch.nn.Parameter(torch.zeros(1 << 18)) for _ in range(3)]
            optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1))
            sum(weight.sum() for weight in weights).backward()
            optimizer.step()
            return len(attached[id(weights[0])].reducer._buckets.plan), gpu.nccl

    buckets, nccl = on_simulator(2, body)[0]
    assert buckets == (1 if nccl else 3)


def test_a_bucket_follows_the_stream_of_each_of_its_gradients(on_ranks):
    def body():
        import torch

        streams = [mock.Mock(device="cuda") for _ in range(2)]
        current = [streams[0]]
        weights = [torch.nn.Parameter(torch.zeros(3)) for _ in streams]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1))
        for weight, stream in zip(weights, streams, strict=True):
            weight.register_hook(lambda _, stream=stream: current.append(stream))
        for _ in range(2):  # the first step has no buckets
            optimizer.zero_grad()
            with (
                mock.patch.object(torch.Tensor, "is_cuda", True),
                mock.patch.object(torch.cuda, "is_initialized", lambda: True),
                mock.patch.object(torch.cuda, "current_stream", lambda _: current[-1]),
            ):
                (weights[0].sum() + weights[1].sum()).backward()
            optimizer.step()
        current[-1].wait_stream.assert_called_once_with(current[-2])

    on_ranks(2, body)


def test_a_model_on_two_streams_trains_as_on_one(on_real_gpu):
    def body(gpu):
        import torch

        with gpu.torch_device() as device:
            early, late = (torch.zeros(999, device=device, requires_grad=True) for _ in range(2))
            optimizer = hvd.DistributedOptimizer(torch.optim.SGD([early, late], lr=1))
            main, side = torch.cuda.current_stream(), torch.cuda.Stream()
            for _ in range(3):
                optimizer.zero_grad()
                loss = late.sum()
                side.wait_stream(main)
                with torch.cuda.stream(side):  # backward comes here first, and is slow here
                    branch = early * (hvd.rank() + 1.0)
                    branch.register_hook(lambda _: torch.cuda._sleep(50_000_000))
                    branch = branch.sum()
                main.wait_stream(side)
                (loss + branch).backward()
                optimizer.step()
            assert (set(early.tolist()), set(late.tolist())) == ({-4.5}, {-3})

    on_real_gpu(2, body)


def test_streams_devices_and_memory_on_a_real_gpu(on_real_gpu):
    def body(gpu):
        import torch

        torch.cuda.set_device(gpu.index)
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(1 << 20, device="cuda")
            torch.cuda._sleep(100_000_000)
            handle = hvd.allreduce_async(tensor.add_(1), op=hvd.Sum)
        assert (hvd.synchronize(handle) == 2).all()

        mixed = tensor if hvd.rank() else tensor.cpu()
        for name in ("cpu", "cuda", tensor.device):
            mean = hvd.allreduce(mixed, device_dense=name)
            assert mean.device == mixed.device
            assert torch.equal(mean, mixed)

        with pytest.raises(hvd.HorovodInternalError, match="rank 1: the GPU is out of memory"):
            hvd.allreduce(tensor[:1].expand(1 << 40) if hvd.rank() else tensor)

    on_real_gpu(2, body)
