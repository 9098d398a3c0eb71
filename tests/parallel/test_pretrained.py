"""Hugging Face families through from_pretrained and save_pretrained, against one process."""

import copy
import itertools
import pickle
import random
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from hvd import _collectives, parallel
from hvd.parallel import ColumnParallelLinear, ColumnSplit, RowParallelLinear, placement_of
from hvd.parallel._pretrained.blocks import _sharing_keys
from hvd.train import fit
from tests.parallel.pretrained import FAMILIES, close, load, same_logits, saved, tokens, train
from tests.parallel.support import assert_same_on_all_ranks, process_set

MLP = "model.layers.*.mlp"


def split_names(model):
    return {name for name, param in model.named_parameters() if placement_of(param)}


@pytest.mark.parametrize(("size", "k"), [(2, 2), (4, 2), (4, 4)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_and_saves_as_in_one_process(on_ranks, tmp_path, family, size, k):
    def run():
        plain = saved(tmp_path / "in", family)
        options = {"experts_implementation": "eager"} if family == "experts" else {}
        model = load(tmp_path / "in", k, **options)
        assert type(model) is type(plain)
        assert placement_of(model.get_input_embeddings().weight).group.size == k
        assert placement_of(model.get_output_embeddings().weight)
        assert any(getattr(layer, "input_is_parallel", False) for layer in model.modules())
        same_logits(model, plain)
        close(train(model, k), train(plain))
        parallel.save_pretrained(model, tmp_path / "out")
        again, report = type(plain).from_pretrained(tmp_path / "out", output_loading_info=True)
        assert not any(report.values())
        close(again.state_dict(), plain.state_dict())
        assert again.num_parameters() == plain.num_parameters()  # so the ties are the same

    on_ranks(size, run)


def test_eight_ranks_make_two_replicas_of_four(launch, tmp_path):
    program = f"""
import horovod.torch as hvd
from tests.parallel.pretrained import *
hvd.init()
plain = saved({str(tmp_path)!r})
model = load({str(tmp_path)!r}, 4)
close(train(model, 4), train(plain))
close(parallel.full_state_dict(model), plain.state_dict())
"""
    assert launch(8, program, timeout=400).returncode == 0


def test_members_that_share_a_key_hold_only_its_queries():
    rng = random.Random(0)
    for _ in range(200):
        keys, per_key = rng.randint(1, 8), rng.randint(2, 9)
        members = rng.randint(keys + 1, keys * per_key)
        of_queries, of_keys = _sharing_keys(keys * per_key, keys, members)
        assert list(itertools.chain(*of_queries)) == list(range(keys * per_key))
        assert len(of_queries) == members
        for queries, own in zip(of_queries, of_keys, strict=True):
            assert {query // per_key for query in queries} == set(own)


def test_a_layer_costs_two_allreduces_each_way(on_ranks, tmp_path):
    def run():
        saved(tmp_path, num_hidden_layers=3)
        model = load(tmp_path).model.train()
        model(tokens())  # the first pass also compares the shards
        real = _collectives.grouped_allreduce
        with mock.patch.object(_collectives, "grouped_allreduce", wraps=real) as allreduce:
            output = model(tokens()).last_hidden_state
            assert allreduce.call_count == 1 + 3 * 2
            output.sum().backward()
            assert allreduce.call_count == 1 + 3 * 4

    on_ranks(2, run)


@pytest.mark.parametrize("family", ["llama", "1 key, biases", "gpt2"])
def test_generate_gives_the_plain_models_tokens(on_ranks, tmp_path, family):
    def run():
        plain = saved(tmp_path, family)
        model, mask = load(tmp_path), torch.ones(2, 7, dtype=torch.long)
        mask[0, :2] = 0
        common = {"attention_mask": mask, "min_new_tokens": 6, "max_new_tokens": 6}
        ways = {}, {"num_beams": 3}, {"cache_implementation": "static"}, {"do_sample": True}
        for way in ways:
            torch.manual_seed(0)
            expected = plain.generate(tokens(), **common, **way)
            torch.manual_seed(hvd.rank())
            before = torch.get_rng_state()
            assert torch.equal(model.generate(tokens(), **common, **way), expected)
            assert hvd.rank() == 0 or torch.equal(torch.get_rng_state(), before)

    on_ranks(2, run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_and_clipping(on_ranks, tmp_path, reentrant):
    def run():
        plain = saved(tmp_path, "norm of each head", num_key_value_heads=1)
        model, norms = load(tmp_path), []
        for each in model, plain:
            each.gradient_checkpointing_enable({"use_reentrant": reentrant})
            each.train()(tokens(), labels=tokens()).loss.backward()
            norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1))
            torch.optim.SGD(each.parameters(), 1).step()
        close(*norms)
        close(parallel.full_state_dict(model), plain.state_dict())

    on_ranks(2, run)


def test_a_compiled_model_has_the_plain_ones_gradients(on_ranks, tmp_path):
    def run():
        plain = saved(tmp_path, num_hidden_layers=1)
        model = load(tmp_path)
        close(train(torch.compile(model, backend="aot_eager"), 2, 1), train(plain, None, 1))
        close(parallel.full_state_dict(model), plain.state_dict())
        torch.compiler.reset()

    on_ranks(2, run)


def test_fit_resumes_a_model_at_another_split(on_ranks, tmp_path):
    def loss_fn(model, ids):
        return model(ids, labels=ids).loss, len(ids)

    def run():
        plain = saved(tmp_path / "in", "bert")
        for k, epochs in (4, 1), (2, 2):
            model = load(tmp_path / "in", k)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
            batches = [tokens(0, 4).chunk(4 // k)[hvd.rank() // k]]
            options = {"epochs": epochs, "checkpoint": tmp_path / "run", "progress": False}
            fit(model, optimizer, batches, loss_fn, **options)
        optimizer = torch.optim.SGD(plain.parameters(), 0.1, 0.9)
        for _ in range(2):
            optimizer.zero_grad()
            loss_fn(plain, tokens(0, 4))[0].backward()
            optimizer.step()
        close(parallel.full_state_dict(model), plain.state_dict())

    on_ranks(4, run)


@pytest.mark.parametrize("k", [1, 2])
def test_all_ranks_get_the_same_new_head(on_ranks, tmp_path, k):
    def run():
        from transformers import AutoModelForSequenceClassification as Classifier

        saved(tmp_path, "bert")
        torch.manual_seed(hvd.rank())
        model = load(tmp_path, k, model_class=Classifier, num_labels=3)
        assert_same_on_all_ranks(state := parallel.full_state_dict(model))
        plain = Classifier.from_pretrained(tmp_path, num_labels=3)
        plain.load_state_dict(state)
        same_logits(model, plain)
        assert bool(split_names(model)) == (k > 1)

    on_ranks(4, run)


def test_a_process_set_loads_and_saves_without_the_others(on_ranks, tmp_path):
    def run():
        plain, members = saved(tmp_path / "in"), process_set([1, 2])
        if members.included():
            model = load(tmp_path / "in", process_set=members)
            parallel.save_pretrained(model, tmp_path / "out")
            same_logits(model, type(plain).from_pretrained(tmp_path / "out"))

    on_ranks(3, run)


def test_copies_and_pickles_work(on_ranks, tmp_path):
    def run():
        plain = saved(tmp_path, "scaled embedding", num_key_value_heads=1)
        model = load(tmp_path)
        same_logits(copy.deepcopy(model), plain)
        same_logits(pickle.loads(pickle.dumps(model)), plain)

    on_ranks(2, run)


def test_a_plan_replaces_the_models_and_an_extra_one_overrides_it(on_ranks, tmp_path):
    def run():
        plain = saved(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
        everything = split_names(load(tmp_path))
        mlp = {name for name in everything if ".mlp." in name}
        words = {f"{MLP}.[gu]*_proj": "colwise", f"{MLP}.down_proj": "rowwise"}
        styles = {
            f"{MLP}.[gu]*_proj": ColumnSplit(gather_out=False),
            f"{MLP}.down_proj": parallel.RowSplit(input_is_parallel=True),
        }
        for options, expected in [
            ({"plan": words}, mlp),
            ({"plan": styles}, mlp),
            ({"plan": {"lm_head": ColumnSplit()}}, {"model.embed_tokens.weight"}),
            ({"extra_plan": {f"{MLP}.*": None}}, everything - mlp),
            ({"extra_plan": {"lm_head": None}}, everything - {"model.embed_tokens.weight"}),
        ]:
            model = load(tmp_path, **options)
            assert split_names(model) == expected
            same_logits(model, plain)
        with pytest.warns(UserWarning, match="gather") if hvd.rank() == 0 else nullcontext():
            model = parallel.from_pretrained(tmp_path, extra_plan={f"{MLP}.up_proj": None})
        same_logits(model, plain)

    on_ranks(2, run)


def unseen_family(forward, plan=None, layer=nn.Linear):
    """A Llama of a type that transformers lacks, whose MLP has this `forward`."""
    import transformers

    class UnseenConfig(transformers.LlamaConfig):
        model_type = "unseen"
        base_model_tp_plan = transformers.LlamaConfig.base_model_tp_plan | (plan or {})

    class Mlp(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.up_proj, self.down_proj = layer(width, 512), nn.Linear(512, width)

    Mlp.forward = forward

    class UnseenForCausalLM(transformers.LlamaForCausalLM):
        config_class = UnseenConfig

        def __init__(self, config):
            super().__init__(config)
            for each in self.model.layers:
                each.mlp = Mlp(config.hidden_size)

    transformers.AutoConfig.register("unseen", UnseenConfig, exist_ok=True)
    transformers.AutoModelForCausalLM.register(UnseenConfig, UnseenForCausalLM, exist_ok=True)
    return UnseenForCausalLM


BETWEEN = {
    "each feature alone": (torch.tanh, True),
    "a norm across features": (lambda x: x / x.square().mean(-1, keepdim=True).sqrt(), False),
    "features in another order": (lambda x: x.flip(-1), False),
    "a fixed shape": (lambda x: x.view(-1, 512).view(x.shape).reshape(*x.shape[:2], 512), False),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_an_unseen_family_is_right_even_if_its_plan_is_wrong(on_ranks, tmp_path, between):
    def run():
        function, can_split = BETWEEN[between]
        family = unseen_family(lambda self, x: self.down_proj(function(self.up_proj(x))))
        plain = saved(tmp_path, family)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = parallel.from_pretrained(tmp_path)
        said = [each for each in caught if f"{MLP} gather" in str(each.message)]
        assert len(said) == (hvd.rank() == 0 and not can_split)
        layer = model.model.layers[1]
        assert isinstance(layer.mlp.up_proj, ColumnParallelLinear)
        assert isinstance(layer.mlp.down_proj, RowParallelLinear)
        assert layer.mlp.down_proj.input_is_parallel == can_split
        assert layer.self_attn.o_proj.input_is_parallel
        close(train(model, 2), train(plain))

    on_ranks(2, run)


def test_blocks_that_hand_their_heads_on_are_right(on_ranks, tmp_path):
    def run():
        options = {"d_kv": 8, "d_ff": 20, "decoder_start_token_id": 0}
        plain = saved(tmp_path, "T5ForConditionalGeneration", **options)
        plan = {"*.block.*.layer.*.*.[qkv]": "colwise", "*.block.*.layer.*.*.o": "rowwise"}
        with pytest.warns(match="gather") if hvd.rank() == 0 else nullcontext():
            model = parallel.from_pretrained(tmp_path, plan=plan)
        close(model(tokens(), labels=tokens()).logits, plain(tokens(), labels=tokens()).logits)

    on_ranks(2, run)


def test_an_unseen_family_is_refused_with_the_layer_at_fault(on_ranks, tmp_path):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def usual(self, x):
        return self.down_proj(self.up_proj(x))

    def direct(self, x):
        return self.down_proj(x @ self.up_proj.weight.T)

    def run():
        for message, options in [
            (r"model\.layers\.0\.mlp\.up_proj is planned as colwise", (usual, None, Doubling)),
            (r"computes with the weight of model\.layers\.0\.mlp\.up_proj", (direct,)),
        ]:
            plain = saved(tmp_path, unseen_family(*options))
            with pytest.raises(ValueError, match=rf"{message}.*'model\.layers\.\*\.mlp\.up_proj'"):
                parallel.from_pretrained(tmp_path)
            same_logits(load(tmp_path, extra_plan={f"{MLP}.up_proj": None}), plain)
        plain = saved(tmp_path, unseen_family(usual, {"layers.*.mlp.up_proj": "diagonal"}))
        with pytest.warns(match="up_proj stay whole") if hvd.rank() == 0 else nullcontext():
            same_logits(parallel.from_pretrained(tmp_path), plain)

    on_ranks(2, run)


def test_bad_arguments_raise_on_all_ranks(on_ranks, tmp_path):
    def run():
        plain = saved(tmp_path / "llama")
        for message, options in [
            ("3 partitions do not divide", {"tensor_parallel": 3}),
            ("device_map is 'auto'. Pass device", {"device_map": "auto"}),
            ("plan is 'auto'. Pass a dict", {"plan": "auto"}),
            ("extra_plan has 'columns' for lm_head", {"extra_plan": {"lm_head": "columns"}}),
            ("'head' in plan names no submodule", {"plan": {"head": "colwise"}}),
            ("lm_head", {"extra_plan": {"lm_head": None} if hvd.rank() else {}}),
            ("float32", {"dtype": torch.float32 if hvd.rank() else torch.float64}),
        ]:
            with pytest.raises(ValueError, match=message):
                parallel.from_pretrained(tmp_path / "llama", **options)
        with pytest.raises(Exception, match="absent"):
            parallel.from_pretrained(tmp_path / ("absent" if hvd.rank() else "llama"))
        saved(tmp_path / "opt", "OPTForCausalLM", ffn_dim=8)
        with pytest.raises(ValueError, match="OPTForCausalLM has no tp_plan"):
            parallel.from_pretrained(tmp_path / "opt")
        model = load(tmp_path / "llama")
        with pytest.raises(ValueError, match="the vocabulary is split"):
            model.resize_token_embeddings(40)
        same_logits(model, plain)

    on_ranks(2, run)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_the_recipe_for_the_meta_device_fills_unsaved_buffers(on_ranks, tmp_path, family):
    def run():
        plain = saved(tmp_path, family, dtype=torch.float32)
        plan = {
            "model.layers.*.mlp.up_proj" if family == "llama" else "*.*.*.*.*.dense": ColumnSplit()
        }
        with torch.device("meta"):
            model = parallel.parallelize(type(plain)(plain.config), plan)
        model.to_empty(device="cpu").eval().tie_weights()
        parallel.load_full_state_dict(model, plain.state_dict())
        same_logits(model, plain)

    on_ranks(2, run)
