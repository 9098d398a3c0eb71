"""torch's usual calls on a model with tables, against nn.Embedding in one process."""

import copy
import pickle

import pytest
import safetensors
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import horovod.torch as hvd
from hvd import parallel
from hvd.parallel import SGD, Adagrad, ShardedEmbeddingTables, Table
from tests.parallel.support import process_set, randn

IDS = torch.tensor([[0, 3], [1, 3]])  # by rank


class Model(nn.Module):
    """With `sharded`, on this rank's batch. Otherwise in one piece, on the joined batch."""

    def __init__(self, sharded, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.sharded, self.head, rows = sharded, nn.Linear(3, 1), randn(4, 3).float()
        if sharded:
            self.rows = ShardedEmbeddingTables([Table("t", 4, 3, SGD(0.1), initializer=rows)])
        else:
            self.rows = nn.Embedding.from_pretrained(rows, freeze=False)
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1, fused=fused)
        if sharded:
            self.optimizer = hvd.DistributedOptimizer(self.optimizer)

    def vectors(self):
        return self.rows({"t": IDS[hvd.rank()]})["t"] if self.sharded else self.rows(IDS)

    def forward(self, overflow=None):
        vectors = self.vectors()
        if overflow == "rows":  # in one row, on one rank
            ids = IDS[hvd.rank()] if self.sharded else IDS
            vectors.register_hook(lambda grad: grad / (ids != 0)[..., None])
        loss = self.head(vectors).tanh().square().mean()
        return loss + self.head.bias.sum() * (1e38 if overflow == "head" else 0)

    def step(self, scaler=None):
        scaler.step(self.optimizer) if scaler else self.optimizer.step()
        if self.sharded:
            self.rows.step()
        self.optimizer.zero_grad()

    def weights(self):
        rows = hvd.allgather(self.rows.shards[0].weight) if self.sharded else self.rows.weight
        return [tensor.detach().clone() for tensor in (rows, *self.head.parameters())]


def assert_like_embedding(loop, **options):
    """Compare the weights, and what `loop(model)` yields, at each yield."""
    models = Model(False, **options), Model(True, **options)
    expected, got = ([(value, model.weights()) for value in loop(model)] for model in models)
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("whole", [False, True])
def test_freezing_and_thawing(on_ranks, whole):
    def loop(model):
        for trains in True, False, False, True:
            (model if whole else model.rows).requires_grad_(trains)
            model.head.requires_grad_()
            assert model.vectors().requires_grad == trains
            model().backward()
            model.step()
            yield 0

    on_ranks(2, assert_like_embedding, loop)


def test_a_models_zero_grad_reaches_its_tables(on_ranks):
    def loop(model):
        (model() * 7).backward()
        model.zero_grad()
        model().backward()
        model.step()
        yield 0
        if model.sharded:
            model().backward()
            model.optimizer.step()
            model.zero_grad()
            with pytest.raises(RuntimeError, match="step before that call"):
                model.rows.step()

    on_ranks(2, assert_like_embedding, loop)


@pytest.mark.parametrize(
    ("passes", "clips", "fused"), [(1, False, False), (2, True, False), (1, False, True)]
)
def test_a_scaler_skips_rows_and_parameters_together(on_ranks, passes, clips, fused):
    def loop(model):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for overflow in None, "rows", None, "head", None, None, None:
            for index in range(passes):
                scaler.scale(model(None if index else overflow)).backward()
            if clips:
                scaler.unscale_(model.optimizer)
                stand_ins = model.rows.stand_ins() if model.sharded else []
                clip = parallel.clip_grad_norm_ if model.sharded else nn.utils.clip_grad_norm_
                assert not clip([*model.parameters(), *stand_ins], 0.05) <= 0.05
            model.step(scaler)
            scaler.update()
            yield scaler.get_scale()

    on_ranks(2, lambda: assert_like_embedding(loop, fused=fused))


@pytest.mark.parametrize("by_scaler", [False, True])
def test_a_scaler_with_nothing_but_tables(on_ranks, by_scaler):
    def loop(model):
        scaler = torch.amp.GradScaler("cpu")
        model.head.requires_grad_(False)
        for overflow in None, "rows", None:
            torch.autograd.backward(scaler.scale([model(overflow)]))
            if not model.sharded:
                model.step(scaler)
            else:
                scaler.step(model.rows) if by_scaler else model.rows.step()
            scaler.update()
            yield scaler.get_scale()

    on_ranks(2, assert_like_embedding, loop)


def test_torchs_clipping_counts_all_rows_in_a_job_with_no_parallel_layer(launch):
    source = """
        import torch, hvd
        from hvd.parallel import SGD, ShardedEmbeddingTables, Table

        hvd.init()
        tables = ShardedEmbeddingTables([Table("t", 2, 1, SGD(0.1))])
        (tables({"t": torch.arange(2)})["t"] * torch.tensor([[3], [4]])).sum().backward()
        assert torch.nn.utils.clip_grad_norm_(tables.stand_ins(), 1) == 5
    """
    assert launch(2, source).returncode == 0


def test_only_scaled_passes_are_unscaled(on_ranks):
    def loop(model):
        scaler, leaf = torch.amp.GradScaler("cpu"), torch.ones((), requires_grad=True)
        nested = checkpoint(lambda factor: model() * factor, leaf, use_reentrant=True)
        scaler.scale(nested).backward()
        model.step(scaler)
        scaler.update()
        yield 0
        leaf.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            scaler.scale(leaf).backward()
        model().backward()
        model.step()
        yield 0

    on_ranks(2, assert_like_embedding, loop)


def test_what_a_scaler_cannot_be_combined_with(on_ranks):
    def run():
        model, scaler = Model(True), torch.amp.GradScaler("cpu")
        scaler.scale(model()).backward()
        scaler.step(model.optimizer)
        with pytest.raises(ValueError, match="Drop gradient_scale"):
            model.rows.step(gradient_scale=1 / scaler.get_scale())
        scaler.update()
        alone = [process_set([rank]) for rank in range(2)][hvd.rank()]
        model.rows = ShardedEmbeddingTables([Table("t", 4, 3, SGD(0.1))], process_set=alone)
        for tables_first in False, True:
            scaler.scale(model.vectors().sum()).backward()
            if tables_first:
                model.rows.step()
            with pytest.raises(ValueError, match="could not keep one scale"):
                scaler.step(model.optimizer)

    on_ranks(2, run)


def test_a_gradient_penalty_and_forward_mode(on_ranks):
    def loop(model):
        vectors = model.vectors()
        (slope,) = torch.autograd.grad(model.head(vectors).tanh().sum(), vectors, create_graph=True)
        slope.square().mean().backward()
        model.step()
        yield 0
        if model.sharded:
            tables, inputs = model.rows, {"t": IDS[0]}
            with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
                dual = forward_ad.make_dual(torch.ones(2, 3), torch.ones(2, 3))
                torch.func.functional_call(tables, {"shards.0.weight": dual}, (inputs,))
            with pytest.raises(NotImplementedError, match="cannot follow a lookup"):
                torch.jit.trace(lambda ids: tables({"t": ids})["t"], IDS[0])

    on_ranks(2, assert_like_embedding, loop)


def test_ranks_that_part_ways_all_raise(on_ranks):
    def run():
        tables, others = (ShardedEmbeddingTables([Table(n, 4, 3, SGD(0.1))]) for n in "tu")
        with pytest.raises(RuntimeError, match="ranks 0 and 1 looked up different tables"):
            [tables, others][hvd.rank()]({"tu"[hvd.rank()]: IDS[0]})
        lookups = [tables({"t": ids})["t"] for ids in IDS]
        with pytest.raises(RuntimeError, match="ranks 0 and 1 ran backward through different"):
            lookups[hvd.rank()].sum().backward()
        assert not len(tables.shards[0].gradients()[0])
        tables.requires_grad_(bool(hvd.rank()))
        for copied in copy.deepcopy(tables), pickle.loads(pickle.dumps(tables)):
            with pytest.raises(RuntimeError, match="ranks 0 and 1 have frozen different tables"):
                copied({"t": IDS[0]})
        with torch.no_grad():
            assert tables({"t": IDS[0]})["t"].shape == (2, 3)

    on_ranks(2, run)


def test_a_load_opens_only_the_files_it_needs_and_lists_each_once(on_ranks, tmp_path):
    def run():
        opened, listed, safe_open = [], [], safetensors.safe_open

        class Counted:
            def __init__(self, path, framework):
                opened.append(int(path.stem[-1]))
                self.file = safe_open(path, framework)

            def __enter__(self):
                return self

            def __exit__(self, *error):
                self.file.__exit__(*error)

            def __getattr__(self, name):
                listed.extend([name] * (name == "keys"))
                return getattr(self.file, name)

        tables = ShardedEmbeddingTables([Table(f"t{i}", 9, 2, Adagrad(0.1)) for i in range(20)])
        tables.save(tmp_path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(safetensors, "safe_open", Counted)
            tables.load(tmp_path)
        return opened, len(listed)

    assert on_ranks(3, run) == [([0], 1), ([0, 1], 1), ([0, 2], 1)]
