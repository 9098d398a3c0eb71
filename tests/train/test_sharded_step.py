"""What follows the reduction in a sharded step: packs, runs and the layout that is kept."""

import copy
import io
import pickle
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import hvd
from hvd.torch._sharding import parameters_of, shard, slices
from tests.train import oracle

# Every remainder among 2 and 3 ranks, too few elements to cut, and too many for a pack.
SHAPES = [(4, 3), (7,), (2, 3, 2, 2), (5,), (), (3, 3), (2,), (70, 71), (13,), (6,)]


class Twins:
    """The same parameters under a sharded optimizer and a plain one."""

    def __init__(self, make=lambda params: optim.Adam(params, 0.05, eps=0.1), shapes=SHAPES):
        torch.manual_seed(0)
        self.params = [nn.Parameter(torch.randn(shape, dtype=torch.float64)) for shape in shapes]
        self.plain_params = copy.deepcopy(self.params)
        self.optimizer, self.plain = make(self.params), make(self.plain_params)
        self.sharding = shard("test", self.optimizer, hvd.global_process_set)

    def both(self, change):
        change(self.params, self.optimizer)
        change(self.plain_params, self.plain)

    def give_gradients(self, without=()):
        """Outside this rank's slice they are NaN."""
        for index, (param, twin) in enumerate(zip(self.params, self.plain_params, strict=True)):
            param.grad = twin.grad = None
            if index not in without:
                twin.grad = torch.randn_like(twin)
                flat = twin.grad.flatten().clone()
                if owners := self.sharding.owners(param):
                    span = slices.own_span(param, owners)
                    flat[: span.start] = flat[span.stop :] = torch.nan
                param.grad = torch.empty_like(param).copy_(flat.view(param.shape))

    def sharded_step(self):
        """Returns how many tensors the optimizer stepped."""

        def plain_step():
            self.optimizer.step()
            return sum(param.grad is not None for param in parameters_of(self.optimizer))

        return self.sharding.step(self.optimizer, plain_step)

    def step(self, without=()):
        self.give_gradients(without)
        self.plain.step()
        count = self.sharded_step()
        assert_alike(self.params, self.plain_params)
        return count

    def assert_same_state(self):
        self.sharding.consolidate(self.optimizer)
        state, expected = self.optimizer.state_dict()["state"], self.plain.state_dict()["state"]
        assert list(state) == list(expected)
        assert_alike(state, expected)


def assert_alike(got, expected):
    assert_close(got, expected, atol=1e-11, rtol=1e-11)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        (optim.Adam, {"amsgrad": True, "foreach": True}),
        (optim.AdamW, {"fused": True}),
        (optim.Adagrad, {"lr_decay": 0.1}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (optim.ASGD, {"t0": 1}),
        *[(kind, {}) for kind in (optim.Adadelta, optim.Adamax, optim.NAdam)],
        *[(kind, {}) for kind in (optim.RAdam, optim.Rprop)],
    ],
)
def test_missing_gradients_in_two_groups(on_ranks, kind, options):
    def make(params):
        groups = [{"params": params[:4], "lr": 0.01}, {"params": params[4:]}]
        return kind(groups, lr=0.05, **options)

    def run():
        twins = Twins(make)
        for without in [0, 5], [], [], [1, 2], [1, 2], [], [], range(9), range(10), [], []:
            twins.step(without)
        twins.assert_same_state()

    on_ranks(3, run)


def test_small_slices_are_stepped_as_one_while_their_counters_agree(on_ranks):
    def run():
        twins = Twins(shapes=[(5,)] * 6)
        steps = [], [], [0, 1], [], [], [2, 3, 4, 5], []
        assert [twins.step(without) for without in steps] == [1, 1, 1, 2, 2, 1, 1]
        twins.both(lambda params, optimizer: optimizer.state[params[3]]["step"].fill_(50))
        assert twins.step() == 2
        twins.assert_same_state()

    on_ranks(2, run)


def test_a_long_run_is_divided(on_ranks):
    assert on_ranks(2, lambda: Twins(shapes=[(4096,)] * 70).step()) == [2, 2]


def test_an_optimizer_of_another_class_gets_a_slice_for_each_parameter(on_ranks):
    class ByPosition(optim.Optimizer):
        elementwise = True

        def step(self):
            self.state["steps"] = {"count": self.state["steps"].get("count", 0) + 1}
            for index, param in enumerate(self.param_groups[0]["params"]):
                self.state[param] = {"sum": self.state[param].get("sum", 0) + param.grad}
                param.detach().sub_(self.state[param]["sum"] * index / self.state["steps"]["count"])

    def run():
        twins = Twins(lambda params: ByPosition(params, {}))
        assert [twins.step() for _ in range(3)] == [len(SHAPES)] * 3

    on_ranks(3, run)


def calls_into_hvd(function):
    root, calls = str(Path(hvd.__file__).parent), []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(root):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


def channels_last(params, _):
    for param in params:
        if param.ndim == 4:
            param.data = param.data.contiguous(memory_format=torch.channels_last)


def test_calls_do_not_grow_with_the_small_parameters(on_ranks):
    def calls(layers):
        twins = Twins(shapes=[s for i in range(layers) for s in ((3 + i, 2, 2, 2), (3 + i,), ())])
        twins.both(channels_last)
        for _ in range(2):
            twins.step()
        return calls_into_hvd(twins.sharded_step)

    for few, many in on_ranks(3, lambda: (calls(3), calls(40))):
        assert few == many


def new_memory(params, _):
    for param in params:
        param.data = param.data + 1


def edited(params, _):
    for param in params:
        param.data.mul_(2)


def transposed_in_place(params, _):
    params[5].data = params[5].data.t()


def strided(params, _):
    params[1].data = torch.stack([params[1].data] * 2, 1)[:, 0]


def shared_memory(params, _):
    for param in params:
        param.share_memory_()


def complex_numbers(params, optimizer):
    for param in params[:2]:
        param.data = param.data * (1 + 2j)
        del optimizer.state[param]


def resized(params, optimizer):
    params[8].data = params[8].data[:9]
    del optimizer.state[params[8]]


def added(params, optimizer):
    params += [nn.Parameter(torch.ones(5, dtype=torch.float64)) for _ in range(2)]
    optimizer.add_param_group({"params": params[-2:], "lr": 0.3})


def regrouped(params, optimizer):
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.3})


def listed_twice(params, optimizer):
    optimizer.param_groups[0]["params"].append(params[0])


def tied(params, optimizer):
    params.append(nn.Parameter(params[0].data))
    optimizer.param_groups[0]["params"].append(params[-1])


def state_cleared(_, optimizer):
    optimizer.state.clear()


def state_replaced(_, optimizer):
    for entry in optimizer.state.values():
        entry["exp_avg"] = entry["exp_avg"] * 2


def state_annotated(params, optimizer):
    for index, param in enumerate(params[:2]):
        optimizer.state[param]["note"] = [index]


def counted_in_python(params, optimizer):
    for index, param in enumerate(params):
        optimizer.state[param]["count"] = index % 2


def rate_changed(_, optimizer):
    optimizer.param_groups[0]["lr"] = 0.2


@pytest.mark.parametrize(
    "change",
    [
        *(channels_last, new_memory, edited, transposed_in_place, strided, shared_memory),
        *(complex_numbers, resized, added, regrouped, listed_twice, tied),
        *(state_cleared, state_replaced, state_annotated, counted_in_python, rate_changed),
    ],
)
def test_a_change_between_steps(on_ranks, change):
    def run():
        twins = Twins()
        for each in None, None, change, None, edited:
            if each:
                twins.both(each)
            twins.step()
        twins.assert_same_state()

    on_ranks(3, run)


def test_ranks_may_lay_their_parameters_out_differently(on_ranks):
    def run():
        twins = Twins()
        if hvd.rank() == 1:
            channels_last(twins.params, None)
        for _ in range(3):
            twins.step()

    on_ranks(3, run, hosts="aab")


def test_state_that_is_consolidated_or_loaded_is_cut_again(on_ranks):
    def run():
        twins = Twins()
        for _ in range(2):
            twins.step()
        earlier = copy.deepcopy(twins.plain.state_dict())
        for _ in range(2):
            twins.assert_same_state()
            twins.step()
        twins.both(lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(earlier)))
        twins.step()
        assert oracle.state_elements(twins.optimizer) <= 0.34 * oracle.state_elements(twins.plain)
        twins.assert_same_state()

    on_ranks(3, run)


def test_other_forms_of_gradients(on_ranks):
    def run():
        twins = Twins(lambda params: optim.SGD(params, 0.1))
        for form in torch.clone, torch.Tensor.to_sparse, lambda grad: torch.stack([grad] * 2)[1]:
            twins.give_gradients()
            for param in twins.params:
                param.grad = form(param.grad) if twins.sharding.owners(param) else param.grad
            twins.plain.step()
            twins.sharded_step()
            assert_alike(twins.params, twins.plain_params)

    on_ranks(2, run)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a newer torch")
def test_gradients_of_another_dtype(on_ranks):
    def run():
        twins = Twins(lambda params: optim.SGD(params, 0.1))
        twins.step()
        for param in *twins.params[5:], *twins.plain_params[5:]:
            grad, param.grad, param.grad_dtype = param.grad, None, torch.float32
            param.grad = grad.float()
        twins.plain.step()
        twins.sharded_step()
        assert_alike(twins.params, twins.plain_params)

    on_ranks(2, run)


def test_half_precision_under_autocast(on_ranks):
    def run():
        params = [nn.Parameter(torch.ones(4, dtype=torch.float16)) for _ in range(2)]
        optimizer = optim.SGD(params, 0.5)
        for param in params:
            param.grad = torch.ones_like(param)
        with torch.autocast("cpu", torch.bfloat16):
            shard("test", optimizer, hvd.global_process_set).step(optimizer, optimizer.step)
        return [param.tolist() for param in params]

    assert on_ranks(2, run) == [[[0.5] * 4] * 2] * 2


def test_state_is_written_in_place_and_versions_tell(on_ranks):
    def run():
        twins = Twins()
        twins.step()
        held = [value for entry in twins.optimizer.state.values() for value in entry.values()]
        versions = [tensor._version for tensor in (*held, *twins.params)]
        twins.step()
        now = [value for entry in twins.optimizer.state.values() for value in entry.values()]
        assert list(map(id, now)) == list(map(id, held))
        assert all(t._version > v for t, v in zip((*held, *twins.params), versions, strict=True))
        assert all(value.untyped_storage().nbytes() == value.nbytes for value in held)

    on_ranks(2, run)


def test_no_gradient_is_kept_nor_a_large_parameters_old_memory(on_ranks):
    def run():
        twins = Twins()
        for _ in range(3):
            twins.step()
        # An array lives as long as any tensor uses its memory.
        arrays = [param.grad.numpy().copy() for param in twins.params]
        for param, array in zip(twins.params, arrays, strict=True):
            param.grad = torch.from_numpy(array)
        arrays.append(twins.params[7].detach().numpy().copy())
        twins.params[7].data = torch.from_numpy(arrays[-1])
        alive = list(map(weakref.ref, arrays))
        del arrays, array
        twins.sharded_step()
        twins.optimizer.zero_grad()
        twins.params[7].data = twins.params[7].data.float()
        assert [each() for each in alive] == [None] * len(alive)

    on_ranks(2, run)


def test_copies_leave_the_layout_out(on_ranks):
    def run():
        twins = Twins()
        before = pickle.dumps(twins.sharding)
        for _ in range(2):
            twins.step()
        assert pickle.dumps(twins.sharding) == before
        torch.save(twins.optimizer, file := io.BytesIO())
        file.seek(0)
        for optimizer in copy.deepcopy(twins.optimizer), torch.load(file, weights_only=False):
            twins.optimizer, twins.params = optimizer, parameters_of(optimizer)
            twins.sharding = shard("test", twins.optimizer, hvd.global_process_set)
            plain = copy.deepcopy(twins.plain)
            twins.step()
            twins.plain, twins.plain_params = plain, parameters_of(plain)

    on_ranks(2, run)


def test_a_step_that_fails_leaves_the_optimizer_usable(on_ranks):
    def run():
        twins = Twins()
        twins.step()
        with pytest.raises(ZeroDivisionError):
            twins.sharding.step(twins.optimizer, lambda: 1 / 0)
        twins.step()
        twins.assert_same_state()

    on_ranks(2, run)
