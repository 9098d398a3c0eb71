"""Whatever a program does with `.grad`, and whenever, it gets what one process would.

Loops run several steps, since the first has no buckets.
"""

import copy
import gc
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import horovod.torch as hvd
from tests.torch.oracle import (
    Heads,
    assert_replicas_identical,
    backward,
    count_missing_as_zeros,
    error,
    flat,
    network,
    sgd,
)

OPS = pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])


def run_passes(job, model, step, counts):
    """Rank r runs `counts[r]` passes."""
    for index in range(max(counts)):
        data = 10 * step + index
        backward(
            job.total(lambda r, i=index, d=data: error(model, d, r) if i < counts[r] else None)
        )


def clip_data(params):
    grads = [param.grad.data for param in params if param.grad is not None]
    norm = sum(grad.square().sum().item() for grad in grads) ** 0.5
    for grad in grads:
        grad.mul_(min(1, 0.1 / norm))


def clip_by_assignment(params):
    for param in params:
        if param.grad is not None:
            param.grad = param.grad / (1 + param.grad.norm())


CLIPS = {
    "norm": lambda params: clip_grad_norm_(params, 0.1),
    "data": clip_data,
    "assignment": clip_by_assignment,
}


@OPS
@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("announced", [1, 2, 4])
def test_clipping_after_any_numbers_of_passes(check, announced, clip, op):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model, op=op, backward_passes_per_step=announced)
        for step, counts in enumerate([(1, 2, 3), (2, 2, 2), (1, 2, 1), (0, 1, 1), (3, 0, 1)]):
            optimizer.zero_grad()
            run_passes(job, model, step, counts)
            CLIPS[clip](model.parameters())
            optimizer.step()
        return model

    check(loop)


COPIES = {
    "tensor": torch.tensor,
    "as_tensor": lambda grad: torch.as_tensor(grad, dtype=torch.float32),
    "asarray": lambda grad: torch.asarray(grad, copy=True),
    "new_tensor": torch.ones(1).new_tensor,
    "Parameter": lambda grad: nn.Parameter(grad).clone(),
    "DLPack": lambda grad: torch.from_dlpack(torch.utils.dlpack.to_dlpack(grad)).clone(),
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_made_by_any_means_has_the_reduced_gradient(on_ranks, way):
    def run():
        weight, copies = nn.Parameter(torch.zeros(1)), []
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        for _ in range(2):
            optimizer.zero_grad()
            time.sleep(0.05 * hvd.rank())
            (weight * (1 + 2 * hvd.rank())).sum().backward()
            copies.append(COPIES[way](weight.grad).item())
            optimizer.step()
        return copies

    assert on_ranks(2, run) == [[2, 2]] * 2


@OPS
@pytest.mark.parametrize("announced", [1, 3])
@pytest.mark.parametrize("way", ["references", "flat buffer"])
def test_gradients_that_the_program_reaches_without_the_attribute(check, way, announced, op):
    def loop(job):
        model = network()
        params = list(model.parameters())
        optimizer = job.wrap(sgd(model), model, op=op, backward_passes_per_step=announced)
        if way == "references":
            grads = [torch.zeros_like(param) for param in params]
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
        else:
            grads = [torch.zeros_like(flat(model))]
            for param, part in zip(
                params, grads[0].split([p.numel() for p in params]), strict=True
            ):
                param.grad = part.view_as(param)
        for step, passes in enumerate([1, 1, 2, 1]):
            torch._foreach_zero_(grads)
            run_passes(job, model, step, [passes] * 3)
            torch._foreach_div_(grads, sum(grad.norm() for grad in grads).item())
            optimizer.step()
        return model

    check(loop)


@OPS
@pytest.mark.parametrize(
    "way",
    ["synchronize", "two optimizers", "clip between two", "no zero_grad", "put back", "by hand"],
)
def test_nothing_is_reduced_twice(check, way, op):
    def loop(job):
        model = network()
        params = list(model.parameters())
        optimizers = [job.wrap(sgd(model), model, op=op) for _ in range(1 + ("two" in way))]
        for step in range(4):
            if way == "by hand" and step:
                grads = torch.autograd.grad(job.loss(model, step), params)
                for param, grad in zip(params, grads, strict=True):
                    param.grad.data.copy_(grad)
            else:
                if way != "no zero_grad":
                    model.zero_grad()
                job.loss(model, step).backward()
            if way == "synchronize":
                job.synchronize(optimizers[0])
            if way == "put back":
                saved = [param.grad.clone() for param in params]
                model.zero_grad()
                for param, grad in zip(params, saved, strict=True):
                    param.grad = grad
            for optimizer in optimizers:
                optimizer.step()
                if way == "clip between two":
                    clip_grad_norm_(params, 0.1)
                assert all(param.grad.norm() > 0 for param in params)
        return model

    check(loop)


@OPS
@pytest.mark.parametrize("counts", [(2, 1, 0), (1, 2, 2), (2, 2, 2), (3, 1, 2)], ids=str)
@pytest.mark.parametrize("between", ["join", "allreduce"])
def test_another_collective_between_uneven_passes_and_the_step(check, between, counts, op):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model, op=op, backward_passes_per_step=2)
        for step in range(4):
            optimizer.zero_grad()
            run_passes(job, model, step, counts)
            hvd.join() if between == "join" else hvd.allreduce(torch.ones(()))
            optimizer.step()
        return model

    check(loop)


@pytest.mark.parametrize("where", ["same set", "another set"])
@pytest.mark.parametrize("announced", [1, 2])
def test_one_rank_reads_while_the_others_wait_for_it_elsewhere(on_ranks, announced, where):
    def run():
        used, unused = (nn.Parameter(torch.zeros(())) for _ in range(2))
        base, seen = torch.optim.SGD([used, unused], lr=1), []
        optimizer = hvd.DistributedOptimizer(base, op=hvd.Sum, backward_passes_per_step=announced)
        pair = hvd.add_process_set([0, 1]) if where == "another set" else None
        for _ in range(3):
            optimizer.zero_grad()
            (used * 10 ** hvd.rank()).backward()
            if hvd.rank() == 0:
                seen.append((used.grad.item(), unused.grad.item()))
            if pair is None:
                hvd.barrier()
            elif pair.included():
                hvd.barrier(pair)
            optimizer.step()
        return seen, used.item()

    assert on_ranks(3, run) == [([(111, 0)] * 3, -333), ([], -333), ([], -333)]


def test_one_rank_logs_after_each_pass_and_all_clip_after_the_last(check):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model, backward_passes_per_step=3)
        for step in range(9):
            job.loss(model, step).backward()
            if hvd.rank() == 0:
                model[0].weight.grad.norm()
            if step % 3 == 2:
                clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return model

    check(loop)


def test_a_step_that_is_skipped_after_uneven_passes(check):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model)
        for step in range(5):
            model.zero_grad()
            run_passes(job, model, step, (1, 2, 1))
            clip_grad_norm_(model.parameters(), 0.1)
            if step != 2:
                optimizer.step()
        return model

    check(loop)


@pytest.mark.parametrize("dropped", ["all", "one layer"])
@pytest.mark.parametrize("first", [0, 1])
def test_one_rank_reads_gradients_that_all_then_drop(check, first, dropped):
    def loop(job):
        model, seen = network(), []
        optimizer = job.wrap(sgd(model), model)
        for step in range(5):
            optimizer.zero_grad()
            job.loss(model, step).backward()
            if step in (first, 3):
                if 0 in job.ranks:
                    seen.append(model[0].bias.grad.clone())
                if dropped == "all":
                    continue
                model[0].zero_grad()
            count_missing_as_zeros(job, model)
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        model.seen = nn.Parameter(hvd.broadcast(seen[-1] if seen else model[0].bias.data, 0))
        return model

    check(loop)


def test_ranks_that_read_different_models_first(check):
    def loop(job):
        models = nn.Sequential(network(), network())
        optimizers = [job.wrap(sgd(model), model) for model in models]
        for step in range(3):
            models.zero_grad()
            job.loss(models, step).backward()
            if hvd.rank() == 0:
                models[0][0].bias.grad.norm()
            clip_grad_norm_(models[1].parameters(), 0.1)
            for optimizer in optimizers:
                optimizer.step()
        return models

    check(loop, size=2)


@pytest.mark.parametrize("way", ["poll", "thread", "inference mode", "skip_synchronize"])
def test_one_rank_reads_in_an_unusual_loop(check, way):
    def train(job, model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            job.loss(model.through(0), step).backward()
            if hvd.rank() == 0:
                with torch.inference_mode(way == "inference mode"):
                    model.trunk.bias.grad.norm()
            count_missing_as_zeros(job, model)
            if way == "skip_synchronize":
                with job.skip_synchronize(optimizer):
                    optimizer.step()
                continue
            handle = hvd.allreduce_async(torch.ones(1), name="loss")
            while way == "poll" and not hvd.poll(handle):
                time.sleep(0.001)
            hvd.synchronize(handle)
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    def loop(job):
        model = Heads()
        arguments = job, model, job.wrap(sgd(model), model)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(train, *arguments).result() if way == "thread" else train(*arguments)
        return model

    check(loop, size=2)


def test_a_rank_joins_with_gradients_that_the_others_drop(on_ranks):
    def run():
        generator, critic = network(), network()
        optimizers = [hvd.DistributedOptimizer(sgd(model)) for model in (generator, critic)]
        for step in range(3 + 2 * hvd.rank()):
            critic.zero_grad()
            error(critic, step, 0).backward()
            optimizers[1].step()
            generator.zero_grad()
            error(lambda inputs: critic(generator(inputs)), step, 0).backward()
            optimizers[0].step()
        return hvd.join()

    assert on_ranks(2, run) == [1, 1]


def test_one_rank_converts_a_model_with_a_pass_left_over_once_the_other_has_left(on_ranks):
    def run():
        model = network()
        optimizer = hvd.DistributedOptimizer(sgd(model), backward_passes_per_step=2)
        error(model, 0, 0).backward()
        if hvd.rank() == 0:
            model.double()
        hvd.shutdown()
        return optimizer.param_groups[0]["params"][0].dtype

    assert on_ranks(2, run) == [torch.float64, torch.float32]


def test_a_rank_without_a_pass_follows_a_change_that_leaves_the_sum_alone(on_ranks):
    def run():
        weight = nn.Parameter(torch.zeros(2))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        if hvd.rank():
            (8 * (weight[0] - weight[1])).backward()
            weight.grad.clamp_(-1, 1)
        optimizer.step()
        return weight.tolist()

    assert on_ranks(2, run) == [[-1, 1]] * 2


@pytest.mark.parametrize("synchronizes", [False, True])
@pytest.mark.parametrize("length", [4, 1 << 15])
def test_a_change_on_one_rank_that_keeps_the_sum_and_the_norm(on_ranks, length, synchronizes):
    def run():
        weight = nn.Parameter(torch.zeros(length))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        (2 * weight[0]).backward()
        if synchronizes:
            optimizer.synchronize()
        weight.grad.data.copy_(weight.grad.roll(hvd.rank()))
        if synchronizes:
            optimizer.step()
        else:
            with pytest.raises(AssertionError, match=r"was changed.*rank 0 has other values"):
                optimizer.step()
        return weight[:3].tolist()

    assert on_ranks(2, run) == [[-1, -1, 0] if synchronizes else [0, 0, 0]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_versions_that_differ_in_one_last_bit_leave_the_replicas_identical(on_ranks, dtype):
    def run():
        weight = nn.Parameter(torch.zeros(1000, dtype=dtype))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        (weight[1:].sum() + weight[0] / 1024).backward()
        weight.grad[0] *= 1 + hvd.rank() % 2 * torch.finfo(dtype).eps
        optimizer.step()
        assert_replicas_identical(weight.detach().float())
        assert weight[0].item() == pytest.approx(-1 / 1024, rel=2 * torch.finfo(dtype).eps)

    on_ranks(3, run)


def test_no_pass_is_added_to_a_maximum_that_has_been_read(on_ranks):
    def run():
        weight = nn.Parameter(torch.zeros(()))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Max)
        weight.backward()
        assert weight.grad == 1
        weight.backward()
        with pytest.raises(AssertionError, match=r"op=Max.*after the last pass"):
            optimizer.step()

    on_ranks(2, run)


def test_a_lazy_module(check):
    def loop(job):
        model = nn.LazyLinear(4)
        optimizer = job.wrap(sgd(model), model)
        for step in range(3):
            job.loss(model, step).backward()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return model

    check(loop)


@pytest.mark.parametrize("registered", ["before wrapping", "after"])
def test_a_hook_that_updates_during_backward(check, registered):
    @torch.no_grad()
    def update(param):
        param -= 0.1 * param.grad
        param.grad = None

    def loop(job):
        model = network()
        kept = [job.wrap(sgd(model), model)] if registered == "after" else []
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(update)
        kept = kept or [job.wrap(sgd(model), model)]
        for step in range(3):
            job.loss(model, step).backward()
        return model

    check(loop)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "fault", ["only one rank clips", "a clip before another's pass", "weights", "a sum"]
)
def test_changes_that_cannot_be_what_was_meant_raise_on_all_ranks(on_ranks, fault, sparse):
    def run():
        torch.manual_seed(0)
        model = nn.Embedding(4, 2, sparse=sparse)
        op = hvd.Sum if fault == "a sum" else hvd.Average
        optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters(), op=op)
        start = flat(model)

        def step():
            model(torch.tensor([hvd.rank()])).sum().backward()
            if fault == "a sum":
                optimizer.synchronize()
            if hvd.rank() == 0:
                model.weight.grad.data.mul_(0.5) if not sparse else model.weight.grad.mul_(0.5)
            elif fault != "only one rank clips":
                assert model.weight.grad is not None
            if hvd.rank() and fault == "a clip before another's pass":
                model(torch.tensor([3])).sum().backward()
            optimizer.step()

        with pytest.raises(AssertionError, match=r"weight.* was changed.*synchronize"):
            step()
        assert torch.equal(flat(model), start)
        optimizer.zero_grad()
        model(torch.tensor([hvd.rank()])).sum().backward()
        optimizer.step()
        assert_replicas_identical(flat(model))

    on_ranks(2, run)


def test_a_term_that_each_rank_adds_after_synchronize_is_averaged(check):
    def loop(job):
        model = network()
        params = list(model.parameters())
        optimizer = job.wrap(sgd(model), model)
        for step in range(3):
            optimizer.zero_grad()
            job.loss(model, step).backward()
            job.synchronize(optimizer)
            terms = torch.autograd.grad(job.loss(model, step + 5), params)
            for param, term in zip(params, terms, strict=True):
                param.grad += term
            optimizer.step()
        return model

    check(loop)


@pytest.mark.parametrize("way", ["dropped", "collected on one rank", "pickled", "copied", "init"])
def test_clipping_is_right_whatever_has_become_of_the_wrapper(check, way):
    def loop(job):
        model = network()
        original = sgd(model)
        optimizer = job.wrap(original, model)
        for step in range(4):
            if step == 0 and way == "dropped":
                optimizer = original
            elif step == 2 and way == "collected on one rank":
                gc.disable()
                cycle = [job.wrap(sgd(model), model)]
                cycle.append(cycle)
                del cycle
                if hvd.rank() == 0:
                    gc.collect()
            elif step == 2 and way == "pickled":
                model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
            elif step == 2 and way == "copied":
                model, optimizer = copy.deepcopy((model, optimizer))
            elif step == 2 and way == "init":
                hvd.shutdown()
                hvd.init()
            model.zero_grad()
            job.loss(model, step).backward()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        gc.enable()
        return model

    check(loop, size=2)


def test_optimizers_with_different_ops_take_turns(on_ranks):
    def run():
        weight, moves = nn.Parameter(torch.zeros(())), []
        ops = [hvd.Sum, hvd.Average, hvd.Max]
        wrapped = [hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=op) for op in ops]
        for which in 0, 0, 1, 1, 2, 2, 0:
            weight.data.zero_()
            wrapped[which].zero_grad()
            (weight * (1 + 2 * hvd.rank())).backward()
            wrapped[which].step()
            moves.append(-weight.item())
        wrapped[0].zero_grad()
        (weight * (1 + 2 * hvd.rank())).backward()
        with pytest.raises(ValueError, match="reduced for another optimizer"):
            wrapped[2].step()
        wrapped[1].synchronize()
        return moves, weight.grad.item()

    assert on_ranks(2, run) == [([4, 4, 2, 2, 3, 3, 4], 2)] * 2


@pytest.mark.skipif(not hasattr(torch.utils, "swap_tensors"), reason="since torch 2.3")
def test_clipping_after_tensors_are_swapped(check):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model, momentum=0), model)
        torch.__future__.set_swap_module_params_on_conversion(True)
        for step in range(4):
            model.zero_grad()
            model.float().double()
            job.loss(model, step).backward()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        torch.__future__.set_swap_module_params_on_conversion(False)
        return model

    check(loop)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="since torch 2.10")
def test_gradients_keep_a_dtype_of_their_own(on_ranks):
    def run():
        params = [nn.Parameter(torch.ones(2, dtype=torch.bfloat16)) for _ in range(3)]
        for param in params:
            param.grad_dtype = torch.float32
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 0.1))
        hvd.broadcast_optimizer_state(optimizer, 0)
        for passes in 1, 2, 1:
            optimizer.zero_grad()
            for _ in range(passes):
                (sum(params[: 1 + hvd.rank()]) * (1 + hvd.rank())).sum().backward()
            for param, mean in zip(params, [1.5, 1, 0], strict=True):
                torch.testing.assert_close(param.grad, torch.full((2,), float(passes * mean)))
            optimizer.step()

    on_ranks(2, run)


def test_compiled_clipping_sees_a_gradient_that_only_other_ranks_have(check):
    def loop(job):
        model = Heads()
        optimizer = job.wrap(sgd(model), model)

        @torch.compile(backend="eager")
        def clip():
            grads = [param.grad for param in model.parameters() if param.grad is not None]
            norm = torch.stack([grad.norm() for grad in grads]).norm()
            for grad in grads:
                grad.div_(norm)

        for step in range(3):
            optimizer.zero_grad()
            job.total(lambda rank, s=step: error(model.through((rank + s) % 3), s, rank)).backward()
            clip()
            count_missing_as_zeros(job, model)
            optimizer.step()
        torch.compiler.reset()
        return model

    check(loop, size=2)
