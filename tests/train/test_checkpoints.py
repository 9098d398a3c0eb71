"""What a checkpoint keeps, at the same rank count and at others."""

import collections
import math
import random

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

import hvd
from hvd.train import load_checkpoint, one_epoch, save_checkpoint
from hvd.train._checkpoint.blocks import Block
from tests.train import oracle
from tests.train.oracle import assert_identical, assert_same, squared_error


def train_step(model, optimizer, step):
    """On the same 12 examples, whatever the number of ranks."""
    batch = [part.tensor_split(hvd.size())[hvd.rank()] for part in oracle.examples(12, step)]
    one_epoch(model, optimizer, [batch], squared_error)


def test_training_goes_on_at_other_rank_counts_and_with_other_sharding(on_ranks, tmp_path):
    stages = [(3, "shard_state"), (2, "sharded server"), (1, "plain"), (2, "distributed")]
    stages += [(3, "sharded server"), (3, "plain")]

    def run(step, kind):
        model = oracle.network(seed=step)
        optimizer = oracle.optimizer_for(kind, model)
        if step:
            assert load_checkpoint(tmp_path, model, optimizer) == step - 1
            assert oracle.state_elements(optimizer) <= (60 if "shard" in kind else 100)
        train_step(model, optimizer, step)
        save_checkpoint(tmp_path, model, optimizer, state=step)
        return model.state_dict()

    alone = oracle.network()
    reference = oracle.adam(alone)
    for step, (size, kind) in enumerate(stages):
        oracle.train_alone(alone, reference, [oracle.examples(12, step)])
        assert_same(on_ranks(size, run, step, kind), [alone.state_dict()] * size)
        assert len(list(tmp_path.glob("*/*"))) == size


def test_each_rank_writes_its_own_slices_and_nothing_is_written_twice(on_ranks, tmp_path):
    def run():
        model = oracle.network()
        model.tied = model[0].weight
        optimizer = oracle.optimizer_for("shard_state", model)
        train_step(model, optimizer, 0)
        save_checkpoint(tmp_path, model, optimizer)
        return optimizer.state[model.tied]["exp_avg"]

    slices = on_ranks(3, run)
    files = [load_file(file) for file in sorted(tmp_path.glob("*/*.safetensors"))]
    assert_identical([file["optimizer/tied/exp_avg"] for file in files], slices)
    weights = [sum(file[key].numel() for key in file if key.startswith("model/")) for file in files]
    (tmp_path / "ordinary").touch()
    assert len({file.stat().st_mode for file in tmp_path.rglob("*") if file.is_file()}) == 1
    assert weights == [35 + 7 + 7 + 1, 0, 0]


def test_each_ranks_random_state_returns_with_the_optimizer(on_ranks, tmp_path):
    def draws():
        return random.random(), np.random.normal(), torch.rand(()).item()

    def run():
        model = oracle.network()
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(hvd.rank())
        draws()  # leaves NumPy with a spare normal number
        save_checkpoint(tmp_path, model, oracle.adam(model))
        expected = draws()
        load_checkpoint(tmp_path, model)
        assert set(draws()).isdisjoint(expected)
        load_checkpoint(tmp_path, model, oracle.adam(model))
        assert draws() == expected
        return expected

    assert len(set(on_ranks(2, run))) == 2


def test_the_state_keeps_its_types(on_ranks, tmp_path):
    base = torch.arange(6.0)
    state = {
        "numbers": [None, True, 2**80, 0.1, -0.0, math.inf, math.nan, np.float32(0.1)],
        ("a", 1): {1: "int", "1": "str", "tensor": b"\0\xff", "text": '"\n\ud800é'},
        "counts": collections.Counter({3: 2}),
        "arrays": (np.arange(6, dtype=">u2").reshape(2, 3).T, np.empty((0, 2)), np.array(True)),
        "tensors": [base, base[1:], base.view(2, 3).t(), base.bfloat16(), base[:0], base[0] * 1j],
        "sparse": torch.eye(2).to_sparse(),
    }

    def run():
        save_checkpoint(tmp_path, nn.Identity(), state=state)
        return repr(load_checkpoint(tmp_path, nn.Identity()))

    assert on_ranks(2, run) == [repr(state)] * 2


def test_extra_state_and_parameters_from_outside_the_model(on_ranks, tmp_path):
    class Annotated(nn.Linear):
        def get_extra_state(self):
            return {"note": self.note}

        def set_extra_state(self, state):
            self.note = state["note"]

    def build(value):
        model, temperature = Annotated(2, 2), nn.Parameter(torch.full([3], value))
        model.note = torch.tensor(value)
        return model, temperature, torch.optim.SGD([*model.parameters(), temperature], lr=value)

    def run():
        model, _, optimizer = build(1.0)
        save_checkpoint(tmp_path, model, optimizer)
        model, temperature, optimizer = build(2.0)
        load_checkpoint(tmp_path, model, optimizer)
        return model.note.item(), temperature.tolist(), optimizer.param_groups[0]["lr"]

    assert on_ranks(2, run) == [(1, [1, 1, 1], 1)] * 2


def test_overlaps_of_random_blocks_against_lists_of_indices():
    draw, full = random.Random(0), torch.arange(900).view(30, 30)

    def runs():
        edges = sorted(draw.choices(range(31), k=2 * draw.randint(1, 3)))
        found = [range(*edges[i : i + 2], draw.randint(1, 6)) for i in range(0, len(edges), 2)]
        return tuple(draw.sample(found, len(found)))

    def elements(block):
        rows, columns = ([index for run in each for index in run] for each in block.runs)
        return full[rows][:, columns]

    for _ in range(300):
        first, second = Block((runs(), runs())), Block((runs(), runs()))
        ours, theirs, found = elements(first), elements(second), []
        for here, there in first.overlaps(second):
            assert torch.equal(ours[here], theirs[there])
            found += ours[here].flatten().tolist()
        assert sorted(found) == np.intersect1d(ours, theirs).tolist()
