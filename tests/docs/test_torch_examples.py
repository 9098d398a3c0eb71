"""The examples of the pages on PyTorch, model parallelism and Hugging Face models."""

import torch

import hvd
from tests.docs.fragments import alike_on_all_ranks, run_page
from tests.parallel import pretrained


def pytorch(sources):
    torch.manual_seed(hvd.rank())
    exec(sources.pop(0), names := {})
    assert alike_on_all_ranks(names["model"])
    torch.testing.assert_close(names["model"].weight, torch.ones(1, 4), rtol=0, atol=0.01)


def test_pytorch(on_ranks, tmp_path):
    run_page(on_ranks, tmp_path, "pytorch", pytorch)


def model_parallelism(sources):
    from transformers import GPT2LMHeadModel

    exec(sources.pop(0), names := {})
    assert names["model"](torch.ones(1, 768)).shape == (1, 768)

    torch.manual_seed(0)
    exec(sources.pop(0), names)
    gpt2, ids = names["gpt2"].eval(), torch.arange(6)[None]
    torch.manual_seed(0)
    torch.testing.assert_close(gpt2(ids).logits, GPT2LMHeadModel(gpt2.config).eval()(ids).logits)

    exec(sources.pop(0), names)
    exec(sources.pop(0), names)
    assert names["parameters"].shape == (50_000 // hvd.size(), 64)
    assert names["mom"].any()


def test_model_parallelism(on_ranks, tmp_path):
    run_page(on_ranks, tmp_path, "model-parallelism", model_parallelism)


def hugging_face(sources):
    from peft import PeftModel

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"  # here, a folder with a tiny model
    plain = pretrained.saved(name, dtype=torch.float32)
    names = {"batches": [pretrained.tokens()] * 2}
    exec(sources.pop(0), names)
    tuned = type(plain).from_pretrained("tuned")
    pretrained.same_logits(names["model"], tuned)
    assert not torch.equal(tuned.lm_head.weight, plain.lm_head.weight)

    exec(sources.pop(0), names)
    assert hvd.parallel.placement_of(names["model"].lm_head.weight) is None

    exec(sources.pop(0), names)
    pretrained.same_logits(names["model"], PeftModel.from_pretrained(tuned, "adapter"))


def test_hugging_face(on_ranks, tmp_path):
    run_page(on_ranks, tmp_path, "hugging-face", hugging_face)
