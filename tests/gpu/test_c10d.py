"""CUDA tensors through the back end "hvd" of torch.distributed."""

import copy

import pytest

from tests.c10d.groups import default_group


@pytest.fixture
def in_group(on_devices):
    """As `on_devices`, for a function of torch, torch.distributed, the rank and a device."""

    def run(size, function):
        def body(torch, device):
            with default_group() as dist, pytest.MonkeyPatch.context() as patch:
                if device.type != "cuda":  # torch's `broadcast` asks the simulated one
                    patch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
                return function(torch, dist, dist.get_rank(), device)

        return on_devices(size, body)

    return run


def test_random_calls_equal_gloos_on_the_cpu(in_group):
    def body(torch, dist, rank, device):
        from tests.c10d import draws

        gloos = dist.new_group(backend="gloo")
        made = {draws.check(seed, dist.group.WORLD, gloos, device) for seed in range(150)}
        assert len(made) == len(draws.GLOO_HAS + draws.GLOO_LACKS)

    in_group(2, body)


def test_sparse_tensors_and_receiving_from_any_rank(in_group):
    def body(torch, dist, rank, device):
        tensor = torch.eye(2, device=device)[rank].to_sparse()
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        assert tensor.to_dense().tolist() == [1, 1]
        columns = torch.full((3, 2), rank + 1.0, device=device).t()
        if rank:
            dist.send(columns, 0)
        else:
            assert dist.recv(columns) == 1
        assert columns.sum() == 12

    in_group(2, body)


def test_results_follow_the_callers_streams(on_real_gpu):
    def body(gpu):
        import torch

        with gpu.torch_device() as device, default_group() as dist:
            check(torch, dist, dist.get_rank(), device)

    def check(torch, dist, rank, device):
        producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
        for way in "wait", "future", "then":
            with torch.cuda.stream(producer):
                source = torch.zeros(1 << 20, device=device)
                outputs = [torch.zeros_like(source) for _ in range(2)]
                torch.cuda._sleep(20_000_000)
                work = dist.all_gather(outputs, source.fill_(rank + 1), async_op=True)
                torch.cuda._sleep(200_000_000)  # the copies into `outputs` queue behind this
            with torch.cuda.stream(consumer):
                if way == "then":
                    total = work.get_future().then(lambda done: sum(done.value())).wait()
                else:
                    (work if way == "wait" else work.get_future()).wait()
                    total = sum(outputs)
                assert total.unique().tolist() == [3], way
            torch.cuda.synchronize()

    on_real_gpu(2, body)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_training_equals_one_process(in_group, wrapper):
    def body(torch, dist, rank, device):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        alone = torch.nn.Sequential(*(torch.nn.Linear(65, 65) for _ in range(3)))
        alone, batches = alone.double().to(device), torch.randn(3, 2, 4, 65).double().to(device)
        model = copy.deepcopy(alone)
        if wrapper == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.03)
        else:
            mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
            for module in *model, model:
                fully_shard(module, mesh=mesh)
        for each, inputs in (model, batches[:, rank]), (alone, batches):
            optimizer = torch.optim.SGD(each.parameters(), lr=0.5)
            for batch in inputs:
                optimizer.zero_grad()
                each(batch).square().mean().backward()
                optimizer.step()
        torch.testing.assert_close(model(batches[0]), alone(batches[0]))

    in_group(2, body)
