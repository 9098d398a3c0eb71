"""The collectives, beyond what test_oracle.py draws."""

import pytest

from tests.c10d.groups import on_group

__all__ = ["on_group"]


def test_only_the_numbers_of_elements_must_agree(on_group):
    def body(torch, dist, rank):
        tensor = torch.ones((2, 3) if rank else (6,))
        dist.all_reduce(tensor)
        assert tensor.sum() == 12
        stacked = torch.empty(2, 1)
        dist.all_gather_into_tensor(stacked, torch.tensor(rank + 1.0))
        assert stacked.tolist() == [[1], [2]]
        scalar = torch.tensor(0.0)
        dist.reduce_scatter_tensor(scalar, stacked)
        assert scalar == 2 * (rank + 1)

    on_group(2, body)


@pytest.mark.parametrize("length", [3, 100_000])
def test_an_input_may_lie_within_the_output(on_group, length):
    def body(torch, dist, rank):
        whole = torch.zeros(2, length)
        whole[rank] = rank + 1
        dist.all_gather_into_tensor(whole, whole[rank])
        assert whole.unique(dim=1).tolist() == [[1], [2]]
        dist.all_to_all_single(whole, whole)
        assert whole.unique().tolist() == [rank + 1]
        whole[1] *= 10
        dist.reduce_scatter_tensor(whole[0], whole)
        assert whole[0].unique().tolist() == [30 if rank else 3]

    on_group(2, body)


def test_tensor_forms_make_no_copies(on_group):
    def body(torch, dist, rank):
        whole, part = torch.ones(2, 5000), torch.ones(5000)
        with torch.profiler.profile(profile_memory=True) as profile:
            for is_async in False, True:
                dist.all_reduce(part, async_op=is_async)
                dist.broadcast(part, 0, async_op=is_async)
                dist.all_gather_into_tensor(whole, part, async_op=is_async)
                dist.reduce_scatter_tensor(part, whole, async_op=is_async)
            dist.barrier()
        assert not [event.name for event in profile.events() if event.cpu_memory_usage > 0]
        assert part[0] == 16

    on_group(2, body)


def test_autograd_sees_nothing(on_group):
    def body(torch, dist, rank):
        weight = torch.nn.Parameter(torch.full((2, 2), rank + 1.0))
        loss = weight.square().sum()
        dist.broadcast(weight.t(), 0)
        dist.all_reduce(loss, async_op=True).wait()
        outputs = [torch.empty(2, 2), torch.empty(2, 2, requires_grad=True)]
        dist.all_gather(outputs, weight * 3)
        loss.backward()
        assert (loss.item(), weight.grad.sum(), outputs[1].sum()) == (20, 8, 12)
        assert not outputs[0].requires_grad

    on_group(2, body)


def test_tensors_of_inference_mode_are_written_from_any_thread(on_group):
    def body(torch, dist, rank):
        with torch.inference_mode():
            outputs, columns = [torch.empty(2), torch.empty(2)], torch.ones(2, 3).t()
            gathered = dist.all_gather(outputs, torch.full((2,), rank + 1.0), async_op=True)
            summed = dist.all_reduce(columns, async_op=True)
        assert [part.tolist() for part in gathered.get_future().wait()] == [[1, 1], [2, 2]]
        assert summed.get_future().wait()[0].sum() == 12

    on_group(2, body)


def test_sparse_tensors_are_summed(on_group):
    def body(torch, dist, rank):
        dense = torch.tensor([[[1.0, 2], [0, 0], [0, 0]], [[3, 4], [0, 0], [5, 6]]])
        for op, expected in (dist.ReduceOp.SUM, dense.sum(0)), (dist.ReduceOp.AVG, dense.mean(0)):
            tensor = dense[rank].to_sparse(1)
            (result,) = dist.all_reduce(tensor, op, async_op=True).get_future().wait()
            assert result is tensor and tensor.is_coalesced()
            assert torch.equal(tensor.to_dense(), expected)
        with pytest.raises(ValueError, match="a sparse tensor has no Max"):
            dist.all_reduce(tensor, dist.ReduceOp.MAX)

    on_group(2, body)


def test_a_factor_may_be_a_tensor(on_group):
    def body(torch, dist, rank):
        output, op = torch.empty(2), dist._make_nccl_premul_sum(torch.tensor([0.25]))
        dist.reduce_scatter_tensor(output, torch.arange(4.0), op)
        return output.tolist()

    assert on_group(2, body) == [[0, 0.5], [1, 1.5]]


def test_objects(on_group):
    def body(torch, dist, rank):
        own, everyone = "x" * rank, ["x" * each for each in range(4)]
        dist.all_gather_object(gathered := [None] * 4, own)
        assert gathered == everyone
        dist.gather_object(own, gathered := [None] * 4 if rank == 2 else None, dst=2)
        assert gathered == (everyone if rank == 2 else None)
        dist.scatter_object_list(scattered := [None], everyone if rank == 1 else None, src=1)
        assert scattered == [own]
        dist.broadcast_object_list(objects := [own, rank], src=3)
        assert objects == ["xxx", 3]
        if rank == 3:
            dist.send_object_list(everyone, dst=0)
        elif rank == 0:
            assert dist.recv_object_list(received := [None] * 4, src=3) == 3
            assert received == everyone

    on_group(4, body)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_coalescing(on_group, device):
    def body(torch, dist, rank):
        where = device and torch.device(device)
        parts = [torch.full((length,), rank + 1.0) for length in (1, 2)]
        wholes = [torch.empty(2), torch.empty(4)]
        with dist._coalescing_manager(device=where):
            for part in parts:
                dist.all_reduce(part)
        with dist._coalescing_manager(device=where, async_ops=True) as manager:
            for whole, part in zip(wholes, parts, strict=True):
                dist.all_gather_into_tensor(whole, part)
        manager.wait()
        assert torch.cat(wholes).tolist() == [3] * 6
        with dist._coalescing_manager(device=where):
            for whole, part in zip(wholes, parts, strict=True):
                dist.reduce_scatter_tensor(part, whole)
        assert torch.cat(parts).tolist() == [6] * 3

    on_group(2, body)


def test_the_groups_methods_take_plain_arguments(on_group):
    def body(torch, dist, rank):
        group, tensor = dist.group.WORLD, torch.tensor([rank + 1.0])
        group.allreduce(tensor).wait()
        group.allreduce([tensor], dist.ReduceOp.PRODUCT).wait()
        group.reduce(tensor, 1, op=dist.ReduceOp.SUM).wait()
        assert tensor == (18 if rank else 9)
        group.gather_single(whole := torch.zeros(2), tensor, root=0).wait()
        assert whole.tolist() == ([0, 0] if rank else [9, 18])
        group.broadcast(tensor, root=1).wait()
        group.barrier().wait()
        assert tensor == 18
        assert (group.name(), group.group_desc) == ("hvd", "default_pg")

    on_group(2, body)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_functional_collectives(on_group, compiler):
    def body(torch, dist, rank):
        from torch.distributed import _functional_collectives as functional

        group = dist.group.WORLD

        def calls(tensor):
            gathered = functional.all_gather_tensor(tensor, 0, group)
            return [
                functional.all_reduce(tensor, "avg", group) + 0,
                functional.reduce_scatter_tensor(gathered, "sum", 0, group) + 0,
                functional.all_to_all_single(tensor, None, None, group) + 0,
                functional.broadcast(tensor, 1, group) + 0,
            ]

        run = torch.compile(calls, backend=compiler, fullgraph=True) if compiler else calls
        results = [each.tolist() for each in run(torch.tensor([1.0, 2]) + 2 * rank)]
        assert results == [[2, 3], [[2, 4], [6, 8]][rank], [[1, 3], [2, 4]][rank], [3, 4]]

    on_group(2, body)


def test_the_result_of_a_functional_collective_is_awaited(on_group):
    def body(torch, dist, rank):
        from torch.distributed import _functional_collectives as functional

        tensor = functional.all_reduce(torch.ones(3), "sum", dist.group.WORLD)
        dist.all_reduce(tensor)
        return tensor.tolist()

    assert on_group(2, body) == [[4, 4, 4]] * 2


@pytest.mark.parametrize("backend", ["hvd", "gloo"])
def test_the_gather_that_inductor_emits_serves_any_group(on_group, backend):
    def body(torch, dist, rank):
        ops, name = torch.ops._c10d_functional, dist.new_group(backend=backend).group_name
        out = torch.empty(2)
        ops.wait_tensor(
            ops.all_gather_into_tensor_out(torch.tensor([rank + 1.0]), 2, name, out=out)
        )
        return out.tolist()

    assert on_group(2, body) == [[1, 2]] * 2
