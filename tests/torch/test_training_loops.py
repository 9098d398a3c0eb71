"""Training loops as people write them, each against one process on the joined batch."""

import functools
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import horovod.torch as hvd
from tests.torch.oracle import Heads, backward, count_missing_as_zeros, error, network, sgd


def plain(job, make=sgd, options=None):
    model = network()
    optimizer = job.wrap(make(model), model, **options or {})
    for step in range(4):
        optimizer.zero_grad()
        job.loss(model, step).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("size", [1, 2, 3])
def test_plain_loop(check, size):
    check(plain, size=size)


@pytest.mark.parametrize(
    "options",
    [
        {"op": hvd.Sum},
        {"gradient_predivide_factor": 3.0},
        {"groups": 2},
        {"groups": 99, "gradient_predivide_factor": 2.0},
        {"backward_passes_per_step": 5},
    ],
    ids=str,
)
def test_options(check, options):
    check(plain, sgd, options)


@pytest.mark.parametrize(("name", "tolerance"), [("fp16", 1e-3), ("bf16", 5e-3)])
def test_compression(check, name, tolerance):
    check(plain, sgd, {"compression": getattr(hvd.Compression, name)}, tolerance=tolerance)


@pytest.mark.parametrize("kernel", ["foreach", "fused"])
def test_fast_optimizers(check, kernel):
    check(plain, lambda model: torch.optim.AdamW(model.parameters(), 0.01, **{kernel: True}))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("announced", [1, 2, 3])
def test_accumulation_across_an_epoch_boundary(check, announced, set_to_none):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model, backward_passes_per_step=announced, op=hvd.Sum)
        for epoch in range(2):
            for index in range(5):  # the fifth batch is left over for the next epoch's first step
                job.loss(model, 5 * epoch + index).backward()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none)
        return model

    check(loop)


@pytest.mark.parametrize("clip", [False, True])
def test_each_rank_uses_another_head_and_one_is_unused(check, clip):
    def loop(job):
        model = Heads()
        optimizer = job.wrap(sgd(model, weight_decay=0.1), model)
        for step in range(3):
            optimizer.zero_grad()
            job.total(lambda rank, s=step: error(model.through((rank + s) % 3), s, rank)).backward()
            if clip:
                clip_grad_norm_(model.parameters(), 0.1)
            count_missing_as_zeros(job, model)
            optimizer.step()
        return model

    check(loop)


@pytest.mark.parametrize("seed", [*range(32), 72, 125])
def test_random_loops(check, seed):
    """Each rank runs its own number of passes through its own heads; some are discarded or read."""

    def loop(job):
        choose, model = random.Random(seed), Heads()
        optimizer = job.wrap(
            sgd(model),
            model,
            op=choose.choice([hvd.Sum, hvd.Average]),
            backward_passes_per_step=choose.choice([1, 1, 2, 3]),
            groups=choose.choice([None, None, 2]),
        )

        def some_pass(chance):
            data, heads = choose.randrange(1000), [choose.randrange(5) for _ in range(3)]
            runs = [choose.random() < chance for _ in range(3)]

            def loss(rank):
                used = [heads[rank]] if heads[rank] < 4 else range(4)
                return (
                    sum(error(model.through(h), data, rank) for h in used) if runs[rank] else None
                )

            backward(job.total(loss))

        for _ in range(8):
            if choose.random() < 0.3:
                some_pass(1)
            choose.choice([optimizer, model]).zero_grad(set_to_none=True)
            for _ in range(choose.randrange(1, 4)):
                some_pass(0.8)
                if choose.randrange(9) in job.ranks and model.trunk.weight.grad is not None:
                    model.trunk.weight.grad.norm()
            count_missing_as_zeros(job, model)
            optimizer.step()
        return model

    check(loop, tolerance=1e-9)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("style", ["horovod", "norm", "value", "data"])
def test_clipping(check, style, passes):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model, op=hvd.Sum)
        for step in range(3):
            optimizer.zero_grad()
            for index in range(passes):
                job.loss(model, 2 * step + index).backward()
            if style == "horovod":
                job.synchronize(optimizer)
                clip_grad_norm_(model.parameters(), 0.1)
                with job.skip_synchronize(optimizer):
                    optimizer.step()
                continue
            if style == "norm":
                clip_grad_norm_(model.parameters(), 0.1, foreach=True)
            elif style == "value":
                nn.utils.clip_grad_value_(model.parameters(), 0.05)
            else:
                for param in model.parameters():
                    param.grad.data.clamp_(-0.05, 0.05)
            optimizer.step()
        return model

    check(loop)


def test_one_rank_logs_gradients_before_another_collective(check):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model)
        for step in range(3):
            optimizer.zero_grad()
            job.loss(model, step).backward()
            if hvd.rank() == 0:
                assert all(param.grad.norm() > 0 for param in model.parameters())
            hvd.barrier()
            optimizer.step()
        return model

    check(loop)


@pytest.mark.parametrize("announced", [1, 2])
@pytest.mark.parametrize("style", ["step", "unscale", "horovod", "fused"])
def test_grad_scaler_with_an_infinity_on_one_rank(check, style, announced):
    def loop(job):
        model, scaler = network(), torch.amp.GradScaler("cpu", 1024.0, growth_interval=2)
        base = torch.optim.Adam(model.parameters(), 0.01, fused=style == "fused")
        optimizer = job.wrap(base, model, backward_passes_per_step=announced)
        scales = []
        for step in range(5):
            optimizer.zero_grad()

            def loss(rank, step=step):
                return error(model, step, rank) * (torch.inf if rank == step == 1 else 1)

            scaler.scale(job.total(loss)).backward()
            if style == "horovod":
                job.synchronize(optimizer)
                with job.skip_synchronize(optimizer):
                    scaler.step(optimizer)
            else:
                if style == "unscale":
                    scaler.unscale_(optimizer)
                    clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [1024, 512, 512, 1024, 1024]
        return model

    check(loop, dtype=torch.float32, tolerance=1e-5)


def test_autocast(check):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model)
        for step in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = job.loss(model, step)
            loss.backward()
            optimizer.step()
        return model

    check(loop, dtype=torch.float32, tolerance=2e-3)


@pytest.mark.parametrize("kind", ["SGD", "LBFGS"])
def test_closures(check, kind):
    def loop(job):
        model = network()
        lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        optimizer = job.wrap(lbfgs if kind == "LBFGS" else sgd(model), model)
        for step in range(2):

            def closure(step=step):
                optimizer.zero_grad()
                loss = job.loss(model, step)
                loss.backward()
                return loss

            assert optimizer.step(closure) > 0
        return model

    check(loop, tolerance=1e-9)


def test_lightning_style(check):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model)

        def micro_batch(step):
            job.loss(model, step).backward()
            job.synchronize(optimizer)

        with job.skip_synchronize(optimizer):
            for step in range(0, 6, 2):
                optimizer.zero_grad()
                micro_batch(step)
                optimizer.step(closure=functools.partial(micro_batch, step + 1))
        return model

    check(loop)
