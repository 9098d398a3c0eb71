"""DistributedOptimizer(shard_state=True) in ordinary Horovod loops, against one process."""

import copy

import pytest
import torch
from torch import nn, optim

import horovod.torch as hvd
from tests.train import oracle
from tests.train.oracle import assert_same


def sharded(model, make=oracle.adam, **options):
    return hvd.DistributedOptimizer(
        make(model), model.named_parameters(), shard_state=True, **options
    )


def own_loss(model, step):
    return oracle.squared_error(model, oracle.examples(3, step, hvd.rank()))[0]


def joined_loss(model, step):
    batches = [oracle.examples(3, step, rank) for rank in range(hvd.size())]
    return oracle.squared_error(model, oracle.joined(batches))[0]


def plain_loop(model, optimizer, loss, steps=range(4)):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()


def assert_like_one_process(loop, make=oracle.adam, build=oracle.network, **options):
    model, alone = build(), build()
    optimizer, reference = sharded(model, make, **options), make(alone)
    loop(model, optimizer, own_loss)
    loop(alone, reference, joined_loss)
    assert_same(model.state_dict(), alone.state_dict())
    oracle.assert_replicas_identical(model.state_dict())
    return optimizer, reference


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.Adam, {"amsgrad": True, "foreach": True}),
        (optim.AdamW, {"fused": True}),
        (optim.Adagrad, {"initial_accumulator_value": 0.5}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5, "eps": 0.1}),
        *[(kind, {}) for kind in (optim.ASGD, optim.Adadelta, optim.Adamax)],
        *[(kind, {}) for kind in (optim.NAdam, optim.RAdam, optim.Rprop)],
    ],
)
def test_every_elementwise_optimizer_and_its_consolidated_state(on_ranks, kind, options):
    def run():
        optimizer, reference = assert_like_one_process(
            plain_loop, lambda model: kind(model.parameters(), lr=0.05, **options)
        )
        assert oracle.state_elements(optimizer) <= 0.4 * oracle.state_elements(reference)
        optimizer.consolidate_state_dict()
        assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"])

    on_ranks(3, run)


def clipping(model, optimizer, loss):
    for step in range(3):
        optimizer.zero_grad()
        loss(model, step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def clipping_after_synchronize(model, optimizer, loss):
    if loss is joined_loss:
        return clipping(model, optimizer, loss)
    for step in range(3):
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with optimizer.skip_synchronize():
            optimizer.step()
    return None


def clipping_in_a_hook(model, optimizer, loss):
    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)

    def shrink(*_):
        model[0].weight.detach().div_(model[0].weight.detach().norm())

    optimizer.register_step_pre_hook(clip)
    optimizer.register_step_post_hook(shrink)
    plain_loop(model, optimizer, loss)


def one_rank_reads_a_gradient(model, optimizer, loss):
    for step in range(3):
        optimizer.zero_grad()
        loss(model, step).backward()
        if hvd.rank() == 1:
            expected = torch.autograd.grad(
                joined_loss(twin := copy.deepcopy(model), step), twin[0].weight
            )
            assert_same(model[0].weight.grad.clone(), expected[0])
        optimizer.step()


def extra_passes_under_a_scheduler(model, optimizer, loss):
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(3):
        model.zero_grad()
        for extra in range(step + 1):
            loss(model, 10 * step + extra).backward()
        optimizer.step()
        scheduler.step()


def closures(model, optimizer, loss):
    for step in range(3):

        def closure(step=step):
            optimizer.zero_grad()
            loss(model, step).backward()
            return step

        assert optimizer.step(closure) == step


def a_gradient_scaler(model, optimizer, loss):
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    for step in range(4):
        optimizer.zero_grad()
        overflows = step == 1 and (loss is joined_loss or hvd.rank() == 1)
        scaler.scale(loss(model, step) * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


def thawing(model, optimizer, loss):
    model[0].requires_grad_(False)
    plain_loop(model, optimizer, loss, range(2))
    model[0].requires_grad_(True)
    plain_loop(model, optimizer, loss, range(2, 4))


@pytest.mark.parametrize(
    "loop",
    [
        clipping,
        clipping_after_synchronize,
        clipping_in_a_hook,
        one_rank_reads_a_gradient,
        extra_passes_under_a_scheduler,
        closures,
        a_gradient_scaler,
        thawing,
    ],
)
def test_loops(on_ranks, loop):
    on_ranks(3, lambda: assert_like_one_process(loop) and None)


def test_strided_scalar_and_complex_parameters_across_hosts(on_ranks):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.transposed = nn.Parameter(torch.randn(4, 5, dtype=torch.float64).t())
            self.complex = nn.Parameter(torch.randn(4, dtype=torch.complex128))
            self.scalar = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

        def forward(self, inputs):
            return (inputs @ self.transposed * self.complex).sum(1, True).abs() * self.scalar

    on_ranks(3, lambda: assert_like_one_process(plain_loop, build=Odd) and None, hosts="aab")


def test_it_sends_no_more_than_an_allreduce(on_ranks):
    def bytes_sent(**options):
        model = nn.Linear(512, 512)
        optimizer = hvd.DistributedOptimizer(oracle.adam(model), **options)
        engine = hvd.global_process_set._engine
        for _ in range(2):  # the first has no buckets
            before = engine.counters["data_bytes"]
            model(torch.ones(512)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return engine.counters["data_bytes"] - before

    for ratio in on_ranks(3, lambda: bytes_sent(shard_state=True) / bytes_sent(), hosts="abc"):
        assert ratio == pytest.approx(1, abs=0.01)


def test_compression(on_ranks):
    def run():
        weight = nn.Parameter(torch.zeros(3))
        optimizer = hvd.DistributedOptimizer(
            optim.SGD([weight], lr=1), compression=hvd.Compression.bf16, shard_state=True
        )
        (weight * torch.tensor([1.001, 2, 3]) * (1 + 2 * hvd.rank())).sum().backward()
        optimizer.step()
        return weight.tolist()

    assert on_ranks(2, run) == [[-2, -4, -6]] * 2


def test_rank_0_alone_saves_and_loads_as_in_horovod(on_ranks):
    def loop(model, optimizer, loss):
        plain_loop(model, optimizer, loss, range(2))
        if loss is own_loss:
            with pytest.raises(RuntimeError, match=r"Call consolidate_state_dict\(\) on every"):
                optimizer.state_dict()
            hvd.broadcast_optimizer_state(optimizer, 0)  # must leave the slices alone
            plain_loop(model, optimizer, loss, [2])
            optimizer.consolidate_state_dict()
            saved = copy.deepcopy(optimizer.state_dict())
            optimizer = sharded(model)
            if hvd.rank() == 0:
                optimizer.load_state_dict(saved)
            hvd.broadcast_optimizer_state(optimizer, 0)
        plain_loop(model, optimizer, loss, range(2 + (loss is own_loss), 5))

    on_ranks(3, lambda: assert_like_one_process(loop) and None)


def test_a_join_is_an_error_and_not_a_hang(on_ranks):
    def run():
        model = oracle.network()
        optimizer = sharded(model)
        if hvd.rank() == 0:
            with pytest.raises(hvd.HorovodInternalError, match=r"(?i)join"):
                plain_loop(model, optimizer, own_loss)
        hvd.join()
        assert_same(model.state_dict(), oracle.network().state_dict())

    on_ranks(2, run)


def test_other_optimizers_must_declare_themselves_elementwise(on_ranks):
    class Clamping(optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.grad.clamp_(-0.1, 0.1)
            super().step()

    def make(model):
        return Clamping(model.parameters(), lr=0.1)

    def run():
        for refused in make, lambda model: optim.Adafactor(model.parameters()):
            with pytest.raises(ValueError, match=r"cannot be sharded.*elementwise = True"):
                sharded(oracle.network(), refused)
        with pytest.raises(ValueError, match="shard_state does not work with op=Adasum"):
            sharded(oracle.network(), op=hvd.Adasum)
        Clamping.elementwise = True
        assert_like_one_process(plain_loop, make)

    on_ranks(2, run)
