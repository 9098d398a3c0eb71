"""DDP and ZeroRedundancyOptimizer equal one process on the joined batch."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.c10d.groups import on_group
from tests.c10d.models import (
    BATCH,
    assert_close,
    assert_same,
    backward,
    batch,
    batches,
    network,
    sgd,
    train,
)

__all__ = ["on_group"]

BUCKETS = {"bucket_cap_mb": 0.01}  # three, once DDP has seen a backward pass


@pytest.mark.parametrize(("size", "hosts"), [(2, None), (4, None), (4, "aabb")], ids=str)
def test_ddp_with_each_option(on_group, size, hosts):
    def body(torch, dist, rank):
        alone = train(network())
        for options in {}, BUCKETS:
            for flag in None, "gradient_as_bucket_view", "static_graph", "find_unused_parameters":
                model = DDP(network(seed=rank), **options, **({flag: True} if flag else {}))
                assert_same(train(model, batches(rank, size)), alone)

    on_group(size, body, hosts=hosts)


def test_ddp_within_groups(on_group):
    def body(torch, dist, rank):
        pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        model = DDP(network(seed=rank), process_group=pair)
        assert_same(train(model, batches(rank // 2, 2)), train(network(seed=rank % 2)))

    on_group(4, body)


def test_hooks_that_average(on_group):
    def body(torch, dist, rank):
        def gathering(_, bucket):
            parts = [torch.empty_like(bucket.buffer()) for _ in range(4)]
            future = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()
            return future.then(lambda _: torch.stack(parts).mean(0))

        def averaging(_, bucket):
            work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, async_op=True)
            return work.get_future().then(lambda future: future.value()[0])

        for hook in default_hooks.allreduce_hook, gathering, averaging, None:
            model = DDP(network(), **BUCKETS)
            if hook:
                model.register_comm_hook(None, hook)
            else:
                model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
            assert_same(train(model, batches(rank, 4)), train(network()))

    on_group(4, body)


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_hooks_that_compress(on_group, name, dtype):
    """Two terms have one sum in any order, so one process can round as the ranks do."""

    def rounding(model, *parts):
        halves = []
        for share in zip(*(part.chunk(2) for part in parts), strict=True):
            backward(model, *share)
            halves.append([param.grad.to(dtype) / 2 for param in model.parameters()])
            model.zero_grad()
        for param, first, second in zip(model.parameters(), *halves, strict=True):
            param.grad = (first + second).double()

    def body(torch, dist, rank):
        model = DDP(network(), **BUCKETS)
        hook = getattr(default_hooks, f"{name}_compress_hook")
        # Without NCCL, DDP refuses the bf16 hook by its name, whatever the back end.
        model.register_comm_hook(None, lambda state, bucket: hook(state, bucket))
        assert_same(train(model, batches(rank, 2)), train(network(), backward=rounding))

    on_group(2, body)


def test_power_sgd(on_group):
    """A gradient's matrix rank is at most the batch's size, so this approximation loses nothing.

    Error feedback would only amplify the rounding.
    """

    def waiting(state, bucket):
        """The collectives in the hook's callbacks would race with the next bucket's, as on Gloo."""
        future = powerSGD_hook.powerSGD_hook(state, bucket)
        future.wait()
        return future

    def body(torch, dist, rank):
        alone = train(network(), batches(steps=range(8)))
        for options, hook in ({}, powerSGD_hook.powerSGD_hook), (BUCKETS, waiting):
            state = powerSGD_hook.PowerSGDState(None, BATCH, 2, use_error_feedback=False)
            model = DDP(network(), **options)
            model.register_comm_hook(state, hook)
            assert_same(train(model, batches(rank, 2, range(8))), alone)
            assert state.compression_stats()[0] > 5

    on_group(2, body)


def test_no_sync_accumulates(on_group):
    def accumulating(model, inputs, targets):
        with model.no_sync():
            (nn.functional.mse_loss(model(inputs[:3]), targets[:3]) / 2).backward()
        (nn.functional.mse_loss(model(inputs[3:]), targets[3:]) / 2).backward()

    def body(torch, dist, rank):
        model = train(DDP(network(), **BUCKETS), batches(rank, 2), backward=accumulating)
        assert_same(model, train(network()))

    on_group(2, body)


def test_parameters_that_some_ranks_or_all_leave_unused(on_group):
    class Branches(nn.ModuleList):
        def forward(self, inputs, choices):
            shares = zip(choices, inputs.chunk(len(choices)), strict=True)
            return torch.cat([self[choice](share) for choice, share in shares])

    def branching(model, inputs, targets, choices):
        nn.functional.mse_loss(model(inputs, choices), targets).backward()

    def body(torch, dist, rank):
        model, alone = (Branches(network(seed, (7, 5, 3)) for seed in range(4)) for _ in range(2))
        plan = list(enumerate([[0, 1], [2, 2], [1, 0], [0, 2]]))
        own = [(*batch(step, rank, 2), [choices[rank]]) for step, choices in plan]
        train(DDP(model, find_unused_parameters=True), own, backward=branching)
        train(alone, [(*batch(step), choices) for step, choices in plan], backward=branching)
        assert_same(model, alone)
        assert all(param.grad is None for param in model[3].parameters())

    on_group(2, body)


def test_buffers_follow_rank_0(on_group):
    class Shifted(nn.Sequential):
        def forward(self, inputs):
            outputs = super().forward(inputs - self.shift / self.count)
            self.shift, self.count = self.shift + inputs[0], self.count + 1
            return outputs

    def build(seed):
        model = Shifted(network(seed))
        model.register_buffer("shift", torch.randn(7, dtype=torch.float64))
        model.register_buffer("count", torch.tensor(seed + 1))
        return model

    def body(torch, dist, rank):
        model, alone = train(DDP(build(rank)), batches(rank, 2)), train(build(0))
        assert_close(list(model.parameters()), list(alone.parameters()))
        inputs, _ = batch(9)
        with torch.no_grad():
            assert_close(model(inputs), alone(inputs))
        assert_same(model, alone)

    on_group(2, body)


def test_sparse_gradients(on_group):
    def build():
        rest = network()
        return nn.Sequential(nn.EmbeddingBag(50, 7, sparse=True).double(), rest)

    def as_ids(data):
        return [((inputs.abs() * 10).long(), targets) for inputs, targets in data]

    def body(torch, dist, rank):
        model = train(DDP(build()), as_ids(batches(rank, 4)))
        assert model.module[0].weight.grad.is_sparse
        assert_same(model, train(build(), as_ids(batches())))

    on_group(4, body)


@pytest.mark.parametrize("counts_joined_ranks", [True, False])
def test_join_on_uneven_inputs(on_group, counts_joined_ranks):
    """Without the joined ranks, DDP's backward pass reads a work that only C++ still holds."""
    lengths = [2, 5, 0, 3]

    def remaining(model, step):
        shares = [batch(step, rank, 4) for rank in range(4) if step < lengths[rank]]
        backward(model, *map(torch.cat, zip(*shares, strict=True)))
        for param in model.parameters():
            param.grad *= len(shares) / 4 if counts_joined_ranks else 1

    def body(torch, dist, rank):
        alone = train(network(), [[step] for step in range(5)], backward=remaining)
        for has_extras in False, True:  # each adds a collective to the step
            model = network()
            model.register_buffer("extra", torch.ones(1) if has_extras else None, persistent=False)
            model = DDP(model, find_unused_parameters=has_extras, **BUCKETS)
            with Join([model], divide_by_initial_world_size=counts_joined_ranks):
                train(model, batches(rank, 4, range(lengths[rank])))
            assert_same(model, alone)

    on_group(4, body)


def test_join_can_stop_every_rank_with_the_first(on_group):
    def body(torch, dist, rank):
        model = DDP(network())
        join = Join([model], throw_on_early_termination=True)
        with pytest.raises(RuntimeError, match="exhausted"), join:
            train(model, batches(rank, 2, range(2 + rank)))
        assert_same(model, train(network(), batches(steps=range(2))))

    on_group(2, body)


@pytest.mark.parametrize("as_views", [False, True])
def test_zero_redundancy_optimizer(on_group, as_views):
    def body(torch, dist, rank):
        from torch.distributed.optim import ZeroRedundancyOptimizer  # which takes seconds

        model, alone = DDP(network()), network()
        reference = sgd(alone.parameters())
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(),
            torch.optim.SGD,
            parameters_as_bucket_view=as_views,
            **reference.defaults,
        )
        assert_same(train(model, batches(rank, 4), optimizer), train(alone, optimizer=reference))
        optimizer.consolidate_state_dict(to=1)
        if rank == 1:
            assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])

    on_group(4, body)


def test_compiled_ddp(on_group):
    def body(torch, dist, rank):
        model = torch.compile(DDP(network()), backend="aot_eager")
        assert_same(train(model, batches(rank, 2)), train(network()))
        torch.compiler.reset()

    on_group(2, body)


def test_compiled_code_may_break_its_graph_at_a_call(on_group):
    """Dynamo then meets the frames of our methods, and must leave them alone."""

    def body(torch, dist, rank):
        @torch.compile(backend="aot_eager")
        def step(tensor):
            doubled = tensor * 2
            dist.broadcast(doubled, 1, async_op=True).wait()
            dist.barrier()
            return doubled + 1

        assert step(torch.full((3,), rank + 1.0)).tolist() == [5, 5, 5]
        torch.compiler.reset()

    on_group(2, body)
