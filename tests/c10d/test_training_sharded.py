"""FSDP2, tensor parallelism, pipelines and checkpoints equal one process on the joined batch."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, debug, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from tests.c10d.groups import on_group
from tests.c10d.models import (
    assert_close,
    assert_same,
    backward,
    batch,
    batches,
    clipping,
    network,
    sgd,
    train,
)

__all__ = ["on_group"]

EVEN = 7, 304, 260, 32, 3  # torch cannot shard an uneven tensor twice


def new_mesh(**sizes):
    # DTensor's caches would bring back an earlier test's equal mesh, whose groups are destroyed.
    getattr(debug, "_clear_sharding_prop_cache", lambda: None)()
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def sharded(model, mesh, **options):
    for block in model:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def split(model, mesh):
    plan = {f"{block}.0": ColwiseParallel(use_local_output=False) for block in (0, 2)}
    plan |= {f"{block}.0": RowwiseParallel() for block in (1, 3)}
    return parallelize_module(model, mesh, plan)


@pytest.mark.parametrize(("size", "hosts"), [(2, None), (4, None), (4, "aabb")], ids=str)
def test_fsdp_with_uneven_and_empty_shards(on_group, size, hosts):
    def body(torch, dist, rank):
        mesh, alone = new_mesh(data=size), train(network())
        for reshards in True, False:
            model = sharded(network(), mesh, reshard_after_forward=reshards)
            assert_same(train(model, batches(rank, size)), alone)

    on_group(size, body, hosts=hosts)


@pytest.mark.parametrize("sizes", [{"data": 4}, {"copies": 2, "data": 2}], ids=["fsdp", "hsdp"])
def test_fsdp_clips_and_divides(on_group, sizes):
    def scaled(model, *parts):
        backward(model, *parts)
        for param in model.parameters():
            param.grad *= 4 / 16

    def body(torch, dist, rank):
        mesh, norms, expected = new_mesh(**sizes), [], []
        model = train(sharded(network(), mesh), batches(rank, 4), backward=clipping(norms))
        assert_same(model, train(network(), backward=clipping(expected)))
        assert_close(norms, expected)

        model = sharded(network(), mesh)
        for block in model:
            block.set_gradient_divide_factor(16.0)
        assert_same(train(model, batches(rank, 4)), train(network(), backward=scaled))

    def in_float32(torch, dist, rank):
        """Only there does FSDP leave the division to the back end, as AVG or PREMUL_SUM."""
        mesh = new_mesh(**sizes)
        own, joined = ([[p.float() for p in b] for b in d] for d in (batches(rank, 4), batches()))
        for factor, reference in (None, backward), (16.0, scaled):
            model = sharded(network().float(), mesh)
            for block in model if factor else ():
                block.set_gradient_divide_factor(factor)
            alone = train(network().float(), joined, backward=reference)
            assert_same(train(model, own), alone, atol=2e-7)

    on_group(4, body)
    on_group(4, in_float32)


@pytest.mark.parametrize("reduce_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fsdp_in_mixed_precision(on_group, reduce_dtype):
    """Two terms have one sum in any order, so one process can round as the ranks do."""

    def rounding(model, *parts):
        halves = []
        for inputs, targets in zip(*(part.chunk(2) for part in parts), strict=True):
            low = network().bfloat16()
            low.load_state_dict(model.state_dict())
            backward(low, inputs.bfloat16(), targets)
            halves.append([param.grad.to(reduce_dtype) for param in low.parameters()])
        for param, first, second in zip(model.parameters(), *halves, strict=True):
            param.grad = ((first + second) / 2).float()

    def body(torch, dist, rank):
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
        model = sharded(network().float(), new_mesh(data=2), mp_policy=policy)
        alone = train(network().float(), backward=rounding)
        assert_same(train(model, batches(rank, 2)), alone, atol=0)

    on_group(2, body)


@pytest.mark.parametrize("size", [2, 4])
def test_tensor_parallelism(on_group, size):
    def body(torch, dist, rank):
        assert_same(train(split(network(), new_mesh(tensor=size))), train(network()))

    on_group(size, body)


def test_a_loss_over_split_classes(on_group):
    def body(torch, dist, rank):
        logits, labels = batch(0)[0].requires_grad_(), torch.arange(12) % 7
        parts = distribute_tensor(logits.detach(), new_mesh(tensor=4), [Shard(1)]).requires_grad_()
        (expected := nn.functional.cross_entropy(logits, labels)).backward()
        with loss_parallel():
            (loss := nn.functional.cross_entropy(parts, labels)).backward()
        assert_close([loss.full_tensor(), parts.grad.full_tensor()], [expected, logits.grad])

    on_group(4, body)


def test_a_dtensor_goes_from_any_placement_to_any_other(on_group):
    def body(torch, dist, rank):
        mesh, (tensor, _) = new_mesh(rows=2, columns=2), batch(0)
        kinds = Replicate(), Shard(0), Shard(1)
        placements = [(first, second) for first in kinds for second in kinds]
        for source in placements:
            parts = distribute_tensor(tensor * (rank == 0), mesh, source)
            for target in placements:
                assert_close(parts.redistribute(mesh, target).full_tensor(), tensor, atol=0)

    on_group(4, body)


def test_fsdp_and_tensor_parallelism_on_one_mesh(on_group):
    def body(torch, dist, rank):
        mesh = new_mesh(data=2, tensor=2)
        model = sharded(split(network(widths=EVEN), mesh["tensor"]), mesh["data"])
        assert_same(train(model, batches(rank // 2, 2)), train(network(widths=EVEN)))

    on_group(4, body)


def test_compiled_tensor_parallelism(on_group):
    def body(torch, dist, rank):
        model = split(network(widths=EVEN), new_mesh(tensor=2))
        train(torch.compile(model, backend="aot_eager", fullgraph=True))
        assert_same(model, train(network(widths=EVEN)))
        torch.compiler.reset()

    on_group(2, body)


@pytest.mark.parametrize(
    ("name", "size"),
    [("GPipe", 4), ("1F1B", 4), ("Interleaved1F1B", 2), ("InterleavedZeroBubble", 2)],
)
def test_pipelines(on_group, name, size):
    def body(torch, dist, rank):
        own, cpu, losses, expected = network()[rank::size], torch.device("cpu"), [], []
        stages = [
            pipelining.PipelineStage(block, rank + size * index, 4, cpu)
            for index, block in enumerate(own)
        ]
        kind = getattr(pipelining, f"Schedule{name}")
        schedule = kind(stages if size == 2 else stages[0], 6, loss_fn=nn.functional.mse_loss)

        def piped(_, inputs, targets):
            if rank == size - 1:
                schedule.step(target=targets, losses=(parts := []))
                losses.append(torch.stack(parts).mean())
            else:
                schedule.step(*[inputs] * (rank == 0))

        alone = train(network(), backward=lambda *args: expected.append(backward(*args)))
        assert_same(train(own, backward=piped), alone[rank::size])
        assert_close(losses, expected if rank == size - 1 else [])

    on_group(size, body)


def state_of(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


@pytest.mark.parametrize(("savers", "loaders", "is_async"), [(4, 2, False), (2, 4, True)])
def test_a_checkpoint_resumes_on_another_size(on_group, tmp_path, savers, loaders, is_async):
    def save(torch, dist, rank):
        model = sharded(network(), new_mesh(data=savers))
        optimizer = sgd(model.parameters())
        train(model, batches(rank, savers, range(2)), optimizer)
        if not is_async:
            dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path)
            return
        # Its thread makes collectives, so it needs a group apart from the one that trains on.
        options = {"checkpoint_id": tmp_path, "process_group": dist.new_group()}
        saving = dcp.async_save(state_of(model, optimizer), **options)
        train(model, batches(rank, savers, range(2, 4)), optimizer)
        saving.result()
        assert_same(model, train(network()))

    def resume(torch, dist, rank):
        model = sharded(network(seed=1), new_mesh(data=loaders))
        optimizer = sgd(model.parameters())
        dcp.load(state := state_of(model, optimizer), checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_same(train(model, batches(rank, loaders, range(2, 4)), optimizer), train(network()))

    on_group(savers, save)
    on_group(loaders, resume)


def test_a_whole_state_goes_from_rank_0_and_back(on_group):
    def body(torch, dist, rank):
        model = sharded(network(seed=1), new_mesh(data=4))
        from_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if rank else network().state_dict(), options=from_0)
        train(model, batches(rank, 4))
        to_0 = StateDictOptions(full_state_dict=True, cpu_offload=True)
        state = get_model_state_dict(model, options=to_0)
        assert_close(state, {} if rank else train(network()).state_dict())

    on_group(4, body)
