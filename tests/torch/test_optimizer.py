"""DistributedOptimizer as an object: its arguments, its protocol and its failures."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import horovod.torch as hvd
import hvd as thin
from tests.torch.oracle import assert_replicas_identical, error, flat, network, sgd

pytestmark = pytest.mark.quick


def wrapped(**options):
    torch.manual_seed(0)
    model = network()
    return model, hvd.DistributedOptimizer(sgd(model), model.named_parameters(), **options)


def scalar(**options):
    weight = nn.Parameter(torch.zeros(1))
    return weight, hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), **options)


def train(model, optimizer, step=0):
    optimizer.zero_grad()
    error(model, step, hvd.rank()).backward()
    optimizer.step()


def test_it_looks_like_horovods(on_ranks):
    def look():
        model = network()
        base = sgd(model)
        optimizer = thin.DistributedOptimizer(base, model.named_parameters(), op=hvd.Sum)
        assert optimizer is not base
        assert isinstance(optimizer, torch.optim.SGD)
        assert str(type(optimizer)) == "<class 'horovod.torch.optimizer.SGD'>"
        assert optimizer.param_groups[0] is base.param_groups[0]
        assert (optimizer.op, optimizer.backward_passes_per_step) == (hvd.Sum, 1)
        assert optimizer.process_set is hvd.global_process_set
        assert optimizer._parameter_names[model[0].bias] == "0.bias"
        optimizer.set_backward_passes_per_step(3)
        assert optimizer.backward_passes_per_step == 3

    on_ranks(2, look)


def test_bad_arguments(on_ranks):
    def refuse():
        model = network()
        named, params = list(model.named_parameters()), list(model.parameters())
        for message, options in {
            "tuples": {"named_parameters": params},
            "unique": {"named_parameters": [("same", param) for param in params]},
            "omits 1": {"named_parameters": named[1:]},
            "is 0. Pass 1": {"backward_passes_per_step": 0},
            "is 1.5. Pass 1": {"backward_passes_per_step": 1.5},
            "finite divisor": {"gradient_predivide_factor": float("nan")},
            "Use Average": {"gradient_predivide_factor": 2, "op": hvd.Sum},
            "groups is -1": {"groups": -1},
            "groups holds": {"groups": params},
            "a group holds a str": {"groups": [["weight"]]},
            "twice": {"groups": [params, params[:1]]},
            "op is 17": {"op": 17},
        }.items():
            with pytest.raises(ValueError, match=f"on rank {hvd.rank()}: .*{message}"):
                hvd.DistributedOptimizer(sgd(model), **options)
        with pytest.raises(NotImplementedError, match="sparse_as_dense"):
            hvd.DistributedOptimizer(torch.optim.SparseAdam(params), op=hvd.Max)
        with pytest.raises(NotImplementedError, match="power of two"):
            hvd.DistributedOptimizer(sgd(model), op=hvd.Adasum)
        with pytest.warns(DeprecationWarning, match="num_groups") as caught:
            hvd.DistributedOptimizer(sgd(model), num_groups=2)
        assert caught[0].filename == refuse.__code__.co_filename

    on_ranks(3, refuse)


def test_an_assigned_op_or_process_set_counts_from_the_next_pass(on_ranks):
    def run():
        alone = [hvd.add_process_set([rank]) for rank in range(2)]
        weight, optimizer = scalar(op=hvd.Adasum)
        steps = []
        for name, value in [
            ("op", hvd.Sum),
            ("op", hvd.Adasum),
            ("op", hvd.Max),
            ("process_set", alone[hvd.rank()]),
            ("process_set", hvd.global_process_set),
        ]:
            setattr(optimizer, name, value)
            weight.data.zero_()
            optimizer.zero_grad()
            (weight * (1 + 2 * hvd.rank())).sum().backward()
            optimizer.step()
            steps.append(-weight.item())
        for process_set in alone:
            hvd.remove_process_set(process_set)
        return steps

    assert on_ranks(2, run) == [[4, 2, 3, 1, 3], [4, 2, 3, 3, 3]]


def test_a_bad_assignment_changes_nothing(on_ranks):
    def run():
        weight, optimizer = scalar(op=hvd.Sum, shard_state=True)
        for name, value, message in [
            ("op", 17, "op is 17"),
            ("op", hvd.Adasum, "shard_state does not work"),
            ("gradient_predivide_factor", 2, "Use Average"),
            ("backward_passes_per_step", 0, "is 0. Pass 1"),
            ("process_set", [0], "Pass a ProcessSet"),
            ("process_set", hvd.ProcessSet([0]), "Build another optimizer"),
        ]:
            with pytest.raises(ValueError, match=message):
                setattr(optimizer, name, value)
        weight.sum().backward()
        with pytest.raises(ValueError, match="Assign it after step"):
            optimizer.op = hvd.Average
        optimizer.step()
        return weight.item()

    assert on_ranks(2, run) == [-2, -2]


def test_max_applies_to_the_accumulated_gradient(on_ranks):
    def run():
        weight, optimizer = scalar(op=hvd.Max)
        for factor in [[5, 1], [1, 3]][hvd.rank()]:
            (weight * factor).sum().backward()
        optimizer.step()
        return weight.item()

    assert on_ranks(2, run) == [-6, -6]


def test_zero_grad_means_what_it_does_in_torch(on_ranks):
    def run():
        weight, optimizer = scalar()
        weight.sum().backward()
        optimizer.zero_grad(set_to_none=False)
        assert weight.grad.tolist() == [0]
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        assert weight.grad is None
        return weight.item()

    assert on_ranks(2, run) == [0, 0]


def test_discarding_a_sent_gradient_on_one_rank_is_an_error_on_all(on_ranks):
    def run():
        model, optimizer = wrapped()
        train(model, optimizer)  # the first step sends nothing early
        error(model, 0, hvd.rank()).backward()
        if hvd.rank() == 1:
            optimizer.zero_grad()
        with pytest.raises(AssertionError, match="some ranks discarded"):
            optimizer.step()
        train(model, optimizer)
        assert_replicas_identical(flat(model))

    on_ranks(2, run)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_clipping_holds_when_one_rank_leaves_a_parameter_unused(on_ranks, set_to_none):
    def run():
        weights = [nn.Parameter(torch.zeros(())) for _ in range(2)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1), op=hvd.Sum)
        for _ in range(2):
            optimizer.zero_grad(set_to_none)
            (3 * weights[0] + (8 * weights[1] if hvd.rank() else 0)).backward()
            nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
        return [weight.item() for weight in weights]

    assert on_ranks(2, run) == [pytest.approx([-1.2, -1.6])] * 2


def test_gradients_stay_views_of_a_flat_buffer_when_a_parameter_goes_unused(on_ranks):
    def run():
        weights, buffer = [nn.Parameter(torch.zeros(())) for _ in range(2)], torch.zeros(2)
        weights[0].grad, weights[1].grad = buffer
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1), op=hvd.Sum)
        for users in [(), (1,), (0, 1), (0, 1)]:
            buffer.zero_()
            (weights[0] + (weights[1] if hvd.rank() in users else 0)).backward()
            optimizer.step()
            assert buffer.tolist() == [2, len(users)]
        return [weight.item() for weight in weights]

    assert on_ranks(2, run) == [[-8, -5]] * 2


def test_ranks_may_list_their_parameters_in_different_orders(on_ranks):
    def run():
        weights = {name: nn.Parameter(torch.zeros(1)) for name in ["ab", "ba"][hvd.rank()]}
        base = torch.optim.SGD(weights.values(), lr=1)
        optimizer = hvd.DistributedOptimizer(base, weights.items(), groups=1)
        if hvd.rank() == 0:
            (2 * weights["a"]).sum().backward()
        optimizer.step()
        return weights["a"].item(), weights["b"].item()

    assert on_ranks(2, run) == [(-1, 0), (-1, 0)]


def test_mismatched_shapes_raise_and_leave_hvd_usable(on_ranks):
    def run():
        weight = nn.Parameter(torch.zeros(1 + hvd.rank()))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), [("odd", weight)])
        weight.sum().backward()
        with pytest.raises(hvd.HorovodInternalError, match="Mismatched"):
            optimizer.step()
        assert not weight.any()
        return hvd.allreduce(torch.ones(()), op=hvd.Sum).item()

    assert on_ranks(2, run) == [2, 2]


def test_non_members_step_on_their_own_gradients(on_ranks):
    def run(members):
        pair = hvd.add_process_set(members)
        weight, optimizer = scalar(process_set=pair)
        (weight * [1, 10, 5][hvd.rank()]).sum().backward()
        optimizer.step()
        hvd.remove_process_set(pair)
        return weight.item()

    assert on_ranks(3, run, [0, 2]) == [-3, -10, -3]
    assert on_ranks(3, run, [0, 1]) == [-5.5, -5.5, -5]  # this set gets the first one's id


@pytest.mark.parametrize("built_on", ["original", "wrapper"])
def test_a_schedule_outlives_load_state_dict(on_ranks, built_on):
    def run():
        model = network()
        base = sgd(model)
        if built_on == "original":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(base, 0.5)
        optimizer = hvd.DistributedOptimizer(base)
        if built_on == "wrapper":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        steps = []
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        optimizer.load_state_dict(optimizer.state_dict())
        hvd.broadcast_parameters(model.parameters(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for step in range(2):
                train(model, optimizer, step)
                scheduler.step()
        assert_replicas_identical(flat(model))
        return optimizer.param_groups[0]["lr"], len(steps)

    assert on_ranks(2, run) == [(0.025, 2)] * 2


@pytest.mark.parametrize("way", ["pickle", "deepcopy", "wrap again", "init again"])
def test_training_goes_on_alike_after(on_ranks, way):
    def run(way):
        model, optimizer = wrapped(op=hvd.Sum)
        train(model, optimizer)
        if way == "pickle":
            model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
        elif way == "deepcopy":
            model, optimizer = copy.deepcopy((model, optimizer))
        elif way == "wrap again":
            optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
        elif way == "init again":
            error(model, 9, hvd.rank()).backward()
            hvd.shutdown()
            hvd.init()
        train(model, optimizer, 1)
        return flat(model)

    for got, expected in zip(on_ranks(2, run, way), on_ranks(2, run, None), strict=True):
        assert torch.equal(got, expected)


def test_a_dropped_optimizer_leaves_gradients_local(on_ranks):
    def run():
        weight, optimizer = scalar()
        del optimizer
        (weight * hvd.rank()).sum().backward()
        return weight.grad.item()

    assert on_ranks(2, run) == [0, 1]


@pytest.mark.parametrize("sparse", [False, True])
def test_adasum_combines_updates(on_ranks, sparse):
    def run():
        def update(rank, wrap):
            torch.manual_seed(0)
            table = nn.Embedding(4, 2, sparse=sparse, dtype=torch.float64)
            start = flat(table)
            optimizer = wrap(
                (torch.optim.SparseAdam if sparse else torch.optim.Adam)([table.weight])
            )
            table(torch.tensor([rank, 3])).square().sum().backward()
            optimizer.step()
            return flat(table) - start

        a, b = (update(rank, lambda base: base) for rank in range(2))
        expected = (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b
        got = update(hvd.rank(), lambda base: hvd.DistributedOptimizer(base, op=hvd.Adasum))
        torch.testing.assert_close(got, expected, atol=1e-14, rtol=0)
        assert_replicas_identical(got)

    on_ranks(2, run)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no scaler for the CPU before 2.3")
def test_adasum_with_a_scaler_skips_on_all_ranks(on_ranks):
    def run():
        weight, optimizer = scalar(op=hvd.Adasum)
        with pytest.raises(AssertionError, match="Adasum"), optimizer.skip_synchronize():
            pass
        scaler = torch.amp.GradScaler("cpu", 8.0)
        for factor in [[1, 1], [torch.inf, 1]][hvd.rank()]:
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight.item(), scaler.get_scale()

    assert on_ranks(2, run) == [(-1, 4)] * 2
