"""PEFT's LoRA on split layers, against PEFT on the plain model."""

import copy

import pytest
import torch

import horovod.torch as hvd
from hvd import parallel
from tests.parallel.pretrained import close, load, same_logits, saved, tokens, train
from tests.parallel.support import assert_same_on_all_ranks

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def adapted(model, seed=0, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    options = {"target_modules": "all-linear", "init_lora_weights": False, "r": 3} | options
    return get_peft_model(model, LoraConfig(**options))


@pytest.mark.parametrize(("size", "k"), [(4, 2), (4, 4)])
@pytest.mark.parametrize("family", ["llama", "norm of each head", "fused", "gpt2"])
def test_an_adapter_trains_saves_loads_and_merges_as_a_plain_one(
    on_ranks, tmp_path, family, size, k
):
    def run():
        from peft import PeftModel

        base = saved(tmp_path / "base", family)
        plain, model = adapted(copy.deepcopy(base)), adapted(load(tmp_path / "base", k))
        close(parallel.full_state_dict(model), plain.state_dict(), atol=0, rtol=0)
        close(train(model, k), train(plain))
        parallel.save_pretrained(model, tmp_path / "adapter")
        same_logits(PeftModel.from_pretrained(base, tmp_path / "adapter"), plain)
        again = PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
        same_logits(copy.deepcopy(again), plain)
        options = {"input_ids": tokens(), "max_new_tokens": 4}
        assert torch.equal(model.generate(**options), plain.generate(**options))
        parallel.save_pretrained(model.merge_and_unload(), tmp_path / "merged")
        merged = type(base).from_pretrained(tmp_path / "merged")
        close(merged.state_dict(), plain.merge_and_unload().state_dict())

    on_ranks(size, run)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"bias": "all"},
    ],
    ids=str,
)
def test_an_adapter_that_holds_shards_is_saved_whole(on_ranks, tmp_path, options):
    def run():
        from peft import PeftModel

        base = saved(tmp_path / "base", "1 key, biases")
        plain = adapted(copy.deepcopy(base), **options)
        model = adapted(load(tmp_path / "base"), **options)
        close(train(model, 2), train(plain))
        parallel.save_pretrained(model, tmp_path / "adapter")
        for each in base, load(tmp_path / "base"):
            same_logits(PeftModel.from_pretrained(each, tmp_path / "adapter"), plain)
        same_logits(model.merge_and_unload(), plain)

    on_ranks(2, run)


def test_a_tied_vocabulary_that_is_trained_stays_tied_and_split(on_ranks, tmp_path):
    def run():
        from peft import PeftModel

        base = saved(tmp_path / "base", "9 heads, 3 keys, tied")
        options = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
        plain = adapted(copy.deepcopy(base), **options)
        model = adapted(load(tmp_path / "base"), **options)
        parallel.load_full_state_dict(model, plain.state_dict())
        close(train(model, 2), train(plain))
        parallel.save_pretrained(model, tmp_path / "adapter")
        for each in base, load(tmp_path / "base"):
            same_logits(PeftModel.from_pretrained(each, tmp_path / "adapter"), plain)
        with pytest.raises(ValueError, match=r"holds an adapter.*PeftModel"):
            load(tmp_path / "adapter")

    on_ranks(2, run)


def test_adapters_combine_as_plain_ones(on_ranks, tmp_path):
    def run():
        plain, model = adapted(saved(tmp_path)), adapted(load(tmp_path))
        for each in plain, model:
            each.add_adapter("two", copy.deepcopy(each.peft_config["default"]))
        parallel.load_full_state_dict(model, plain.state_dict())
        some = {"input_ids": tokens(), "adapter_names": ["two", "__base__"]}
        close(model.eval()(**some).logits, plain.eval()(**some).logits)
        for each in plain, model:
            each.add_weighted_adapter(["default", "two"], [0.3, 0.7], "both", "svd")
            each.set_adapter("both")
        same_logits(model, plain)
        model.merge_adapter()
        model.unmerge_adapter()
        same_logits(model, plain)
        with pytest.raises(ValueError, match=r"uses the adapters \['default', 'two'\]"):
            model(input_ids=tokens(), adapter_names=["two", "default"])

    on_ranks(2, run)


def test_members_with_other_seeds_keep_one_adapter_under_dropout(on_ranks, tmp_path):
    def run():
        saved(tmp_path)
        model = adapted(load(tmp_path), hvd.rank(), lora_dropout=0.3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            model.train()(tokens(step), labels=tokens(step)).loss.backward()
            optimizer.step()
        assert_same_on_all_ranks(parallel.full_state_dict(model))
        with torch.no_grad():
            model.base_model.model.model.layers[0].mlp.up_proj.lora_A.default.weight += hvd.rank()
        with pytest.raises(ValueError, match=r"up_proj's adapter.*broadcast_parameters"):
            model(tokens())

    on_ranks(2, run)


def test_what_needs_the_whole_weight_is_refused(on_ranks, tmp_path):
    def run():
        from peft import IA3Config, get_peft_model

        plain = saved(tmp_path, "1 key, biases")
        model = load(tmp_path)
        for message, options in [
            ("Dora", {"use_dora": True}),
            ("pissa", {"init_lora_weights": "pissa"}),
            ("lora_bias", {"lora_bias": True}),
        ]:
            with pytest.raises(TypeError, match=rf"q_proj.*PEFT would adapt .*{message}"):
                adapted(model, **options)
        with pytest.raises(TypeError, match="ia3"):
            get_peft_model(model, IA3Config())
        same_logits(model, plain)

    on_ranks(2, run)
