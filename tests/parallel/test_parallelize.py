"""Converted models against their originals."""

import copy

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from hvd import parallel
from hvd.parallel import ColumnSplit, HeadSplit, RowSplit, VocabSplit, parallelize
from tests.parallel.support import GRIDS, assert_same_weights, close, generator, randn


class Attention(nn.Module):
    """Five heads of keys and values, each shared by two of queries, from one fused projection."""

    def __init__(self):
        super().__init__()
        self.heads = 5
        self.qkv, self.out = nn.Linear(6, 60), nn.Linear(30, 6)

    def forward(self, x):
        fused = self.qkv(x).split([6 * self.heads, 3 * self.heads, 3 * self.heads], -1)
        q, k, v = (part.unflatten(-1, (-1, 3)).transpose(0, 1) for part in fused)
        k, v = k.repeat_interleave(2, 0), v.repeat_interleave(2, 0)
        return self.out(((q @ k.mT).softmax(-1) @ v).transpose(0, 1).flatten(1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6, padding_idx=9)
        self.blocks = nn.Sequential(Attention(), Attention())
        self.gate, self.down = nn.Linear(6, 14), nn.Linear(7, 6)
        self.again = self.down
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.gate.bias.requires_grad_(False)

    def forward(self, ids):
        hidden = nn.functional.glu(self.gate(self.blocks(self.embedding(ids))))
        return self.head(self.down(hidden) + self.again(hidden.sin()))


PLAN = {
    "embedding": VocabSplit(),
    "blocks.*": HeadSplit(5, ["heads"]),
    "blocks.*.qkv": ColumnSplit(gather_out=False, fused=(30, 15, 15), heads=5),
    "blocks.*.out": RowSplit(input_is_parallel=True, heads=5),
    "gate": ColumnSplit(fused=2),
    "down": RowSplit(),
    "head": ColumnSplit(),
}


def train_alike(model, plain, k, loss):
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))
    reference, replicas = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.5), hvd.size() // k
    for step in range(2):
        batches = torch.randint(11, (replicas, 20), generator=generator(step))
        loss(model, batches[hvd.rank() // k]).backward()
        (sum(loss(plain, ids) for ids in batches) / replicas).backward()
        for stepped in optimizer, reference:
            stepped.step()
            stepped.zero_grad()
    assert_same_weights(model, plain)


@pytest.mark.parametrize(("size", "k"), GRIDS)
def test_fused_and_tied_weights_convert_and_train(on_ranks, size, k):
    def run():
        torch.manual_seed(0)
        plain = Model().double()
        torch.manual_seed(hvd.rank())  # as if only rank 0 had loaded a checkpoint
        model = parallelize(Model().double(), PLAN, k)
        hvd.broadcast_parameters(model.state_dict(), 0)
        assert model.head.weight is model.embedding.weight
        assert len(model.head.weight) == len(torch.arange(11).tensor_split(k)[hvd.rank() % k])
        close(model(torch.arange(11)), plain(torch.arange(11)))
        train_alike(model, plain, k, lambda m, ids: nn.functional.cross_entropy(m(ids), ids))

    on_ranks(size, run)


def test_sparse_gradients_stay_sparse_on_a_grid(on_ranks):
    def run():
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Embedding(11, 3, sparse=True)).double()
        model = parallelize(copy.deepcopy(plain), {"0": VocabSplit()}, 2)
        train_alike(model, plain, 2, lambda m, ids: m(ids).sin().sum())
        model(torch.tensor([1, 1, 10])).sum().backward()
        assert model[0].weight.grad.is_sparse
        assert parallel.clip_grad_norm_(model.parameters(), 1) == pytest.approx(15**0.5)

    on_ranks(4, run)


def test_a_whole_parameter_on_split_activations_trains_on_a_grid(on_ranks):
    def run():
        torch.manual_seed(0)
        layers = nn.Embedding(11, 3), nn.Linear(3, 5), nn.PReLU(), nn.Linear(5, 2)
        plain = nn.Sequential(*layers).double()
        model = parallelize(copy.deepcopy(plain), {"1": ColumnSplit(False), "3": RowSplit(True)}, 2)
        train_alike(model, plain, 2, lambda m, ids: m(ids).sin().sum())

    on_ranks(4, run)


def test_a_model_that_was_never_whole_in_memory(on_ranks, tmp_path):
    def run(expected):
        with torch.device("meta"):
            model = parallelize(Model(), PLAN)
        model.to_empty(device="cpu")
        assert model.head.weight is model.embedding.weight
        parallel.load_full_state_dict(model, torch.load(tmp_path / "plain.pt", mmap=True))
        close(model(torch.arange(11)), expected, atol=1e-5)

    plain = Model()
    torch.save(plain.state_dict(), tmp_path / "plain.pt")
    on_ranks(3, run, plain(torch.arange(11)).detach())


def test_torchs_encoder_keeps_off_its_fused_path(on_ranks):
    def run():
        torch.manual_seed(hvd.rank())
        plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 2)
        hvd.broadcast_parameters(plain.state_dict(), 0)
        plan = {"*.*.linear1": ColumnSplit(False), "*.*.linear2": RowSplit(True)}
        model = parallelize(copy.deepcopy(plain), plan)
        with pytest.raises(ValueError, match="MultiheadAttention reads the weight"):
            parallelize(plain, {"*.*.self_attn.out_proj": RowSplit()})
        x, padding = randn(2, 3, 4).float(), torch.tensor([[False] * 3, [False, False, True]])
        with torch.no_grad():
            found, expected = (m.eval()(x, src_key_padding_mask=padding) for m in (model, plain))
        close(found[~padding], expected[~padding], atol=1e-5)

    on_ranks(2, run)


def test_a_bad_plan_leaves_the_model_as_it_was(on_ranks):
    def run():
        model = Model()
        before = repr(model), model.blocks[0].heads
        for message, changes in [
            ("'block.*' names no submodule", {"block.*": RowSplit()}),
            ("the plan for gate is 'column'", {"gate": "column"}),
            ("head is tied to embedding", {"head": None}),
            ("embedding and head share a weight", {"head": RowSplit()}),
            ("planned as both", {"again": ColumnSplit()}),
            ("blocks is a Sequential", {"blocks": ColumnSplit()}),
            ("gate is a Linear. Name a plain nn.Embedding", {"gate": VocabSplit()}),
            ("fused=3 does not make up the 14 features", {"gate": ColumnSplit(fused=3)}),
            ("heads=4 does not divide", {"gate": ColumnSplit(heads=4)}),
            ("1 heads for 2 ranks", {"gate": ColumnSplit(heads=1)}),
            ("blocks.0.width is None", {"blocks.*": HeadSplit(5, ["width"])}),
            ("the plan for gate is .* on rank 0 and", {"gate": ColumnSplit()}),
        ]:
            plan = {name: style for name, style in (PLAN | changes).items() if style}
            with pytest.raises(ValueError, match=message):
                parallelize(model, plan if hvd.rank() else PLAN)
        for add in model.gate.register_forward_hook, model.gate.register_full_backward_pre_hook:
            with add(print), pytest.raises(ValueError, match="gate has hooks"):
                parallelize(model, PLAN)
        model.gate.forward = torch.sin
        with pytest.raises(ValueError, match="gate was given a forward"):
            parallelize(model, PLAN)
        del model.gate.forward
        assert (repr(model), model.blocks[0].heads) == before
        with pytest.raises(ValueError, match="embedding is a ParallelEmbedding"):
            parallelize(parallelize(model, PLAN), PLAN)

    on_ranks(2, run)
