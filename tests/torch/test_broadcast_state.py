"""Starting and resuming: the root's parameters and optimizer state reach every rank."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import horovod.torch as hvd
import hvd as thin
from tests.torch import horovod_checkpoint
from tests.torch.oracle import assert_replicas_identical, error, flat, network, sgd

OPTIMIZERS = {
    "SGD": lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9),
    "AdamW": lambda params, lr: torch.optim.AdamW(params, lr, betas=(0.8, 0.9), amsgrad=True),
    "fused Adam": lambda params, lr: torch.optim.Adam(params, torch.tensor(lr), fused=True),
    "foreach NAdam": lambda params, lr: torch.optim.NAdam(params, lr, foreach=True),
    "Adagrad": torch.optim.Adagrad,
    "LBFGS": lambda params, lr: torch.optim.LBFGS(params, lr, max_iter=3),
}


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a.dtype == b.dtype and torch.equal(a, b) if torch.is_tensor(a) else a == b


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_resuming_on_the_root_only_matches_an_uninterrupted_run(on_ranks, kind):
    def run():
        def build(seed, lr):
            torch.manual_seed(seed)
            model = network()
            return model, hvd.DistributedOptimizer(OPTIMIZERS[kind](model.parameters(), lr))

        def train(model, optimizer, steps):
            def closure():
                optimizer.zero_grad()
                loss = error(model, step, hvd.rank())
                loss.backward()
                return loss

            for step in steps:  # noqa: B007
                optimizer.step(closure)

        model, optimizer = build(0, 0.1)
        train(model, optimizer, range(2))
        saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        train(model, optimizer, range(2, 4))

        resumed, optimizer = build(1 + hvd.rank(), 0.7)
        if hvd.rank() == 1:
            resumed.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        hvd.broadcast_parameters(resumed.state_dict(), root_rank=1)
        hvd.broadcast_optimizer_state(optimizer, root_rank=1)
        assert same(optimizer.state_dict(), saved[1])
        train(resumed, optimizer, range(2, 4))
        assert torch.equal(flat(resumed), flat(model))

    on_ranks(2, run)


def test_any_state_and_options_arrive_with_their_types(on_ranks):
    def run():
        weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
        frozen = nn.Parameter(torch.tensor([1]), requires_grad=False)
        optimizer = torch.optim.SGD([weight, frozen], lr=1)
        state = {
            "master": torch.tensor([1.001, 2.0]),
            "nest": [None, "text", (3, {"count": torch.tensor(7), "mask": torch.tensor([True])})],
        }
        if hvd.rank() == 0:
            optimizer.state[weight] = state
            optimizer.param_groups[0] |= {"lr": 0.5, "note": None, "pair": (1, 2.0)}
        else:
            optimizer.state[frozen] = {"stale": 1}
        hvd.broadcast_optimizer_state(optimizer, 0)
        assert same(optimizer.state_dict()["state"], {0: state})
        group = optimizer.param_groups[0]
        assert same([group["lr"], group["note"], group["pair"]], [0.5, None, (1, 2.0)])

    on_ranks(2, run)


def test_a_fresh_optimizer_takes_no_step_and_gets_zero_gradients(on_ranks):
    def run():
        model = nn.ModuleList([nn.Linear(2, 2), nn.Embedding(3, 2, sparse=True)])
        model[0].bias.requires_grad_(False)
        before = flat(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + hvd.rank())
        hvd.broadcast_optimizer_state(optimizer, 0, model)
        assert torch.equal(flat(model), before)
        assert not optimizer.state
        assert optimizer.param_groups[0]["lr"] == 0.1
        assert torch.equal(model[0].weight.grad, torch.zeros(2, 2))
        assert model[0].bias.grad is None
        assert model[1].weight.grad.is_sparse

    on_ranks(2, run)


@pytest.mark.parametrize("form", ["state_dict", "named_parameters", "parameters"])
def test_broadcast_parameters(on_ranks, form):
    def run():
        torch.manual_seed(hvd.rank())
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        model.register_buffer("mask", torch.tensor([True, False]))
        before = flat(model)
        hvd.broadcast_parameters(getattr(model, form)(), root_rank=2)
        assert torch.equal(flat(model), hvd.broadcast(before, 2))

    on_ranks(3, run)


def test_bad_broadcasts_raise_on_every_rank(on_ranks):
    def run():
        with pytest.raises(ValueError, match="state_dict"):
            hvd.broadcast_parameters(network()[0], 0)
        with pytest.raises(ValueError, match="epoch is a int"):
            hvd.broadcast_parameters({"epoch": 3}, 0)
        layer = nn.Linear(2, 2 + hvd.rank())
        for _ in range(2):  # no name is left pending
            with pytest.raises(hvd.HorovodInternalError, match="Mismatched"):
                hvd.broadcast_parameters(layer.state_dict(), 0)
        with pytest.raises(hvd.HorovodInternalError, match=r"\(3, 2\).* on rank 1"):
            hvd.broadcast_optimizer_state(sgd(layer), 0)

    on_ranks(2, run)


def test_broadcast_global_variables_covers_modules_and_optimizers(on_ranks):
    def run():
        torch.manual_seed(hvd.rank())
        model, norm = network(), nn.BatchNorm1d(2)
        norm(torch.randn(4, 2))
        base = sgd(model)
        if hvd.rank() == 0:
            error(model, 0, 0).backward()
            base.step()
        optimizer = thin.DistributedOptimizer(base)
        thin.broadcast_global_variables(0, {"norm": norm, "optimizer": optimizer})
        momentum = optimizer.state[model[0].bias]["momentum_buffer"]
        assert_replicas_identical(torch.cat([flat(model), norm.running_mean, momentum]))

    on_ranks(2, run)


def test_ranks_with_different_numbers_of_variables_all_raise(on_ranks):
    def run():
        count = 1 + hvd.rank()
        for variables in [
            [torch.ones(2) for _ in range(count)],
            [nn.Linear(2, 2) for _ in range(count)],
            nn.Sequential(*(nn.Linear(2, 2) for _ in range(count))),
        ]:
            with pytest.raises(hvd.HorovodInternalError, match="number"):
                thin.broadcast_global_variables(0, variables)

    on_ranks(2, run)


def test_broadcast_global_variables_knows_of_distributed_optimizers(on_ranks):
    def run():
        torch.manual_seed(hvd.rank())
        model = network()
        optimizer = thin.DistributedOptimizer(sgd(model))
        thin.broadcast_global_variables()
        assert_replicas_identical(flat(model))
        del optimizer

    on_ranks(2, run)


def test_a_checkpoint_written_under_horovod_resumes(on_ranks):
    path = Path(horovod_checkpoint.__file__).with_suffix(".pt")
    expected = torch.load(path)["model when finished"]
    for resumed in on_ranks(2, horovod_checkpoint.resume, path):
        torch.testing.assert_close(resumed, expected)
