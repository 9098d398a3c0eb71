"""The examples, and a plan by hand for a small GPT-2 of random weights."""

import copy
import re
from pathlib import Path

import pytest
import torch

from hvd import parallel
from hvd.parallel import ColumnSplit, HeadSplit, RowSplit, VocabSplit
from tests.harness.docs import run_example
from tests.parallel.support import close

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_recommender_learns(on_ranks, tmp_path):
    command = "sharded_recommender.py", "--steps", 150, "--save", tmp_path
    output = "".join(on_ranks(2, run_example, *command, timeout=400))
    first, *_, last = map(float, re.findall(r"accuracy (\S+)", output))
    assert first < 0.6 < 0.9 < last
    assert len(list(tmp_path.glob("*/*.safetensors"))) == 2


def downloaded(name):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "merges.txt"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_fine_tuning_smollm2_gives_the_losses_of_one_process(on_ranks, tmp_path):
    def alone():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        ids = AutoTokenizer.from_pretrained(folder)(text.read_text(), return_tensors="pt").input_ids
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
        for batch in ids[0, : 3 * 128].view(3, 4, 32):
            optimizer.zero_grad()
            (loss := model(batch, labels=batch).loss).backward()
            optimizer.step()
            losses.append(loss.item())
        tuned = AutoModelForCausalLM.from_pretrained(tmp_path)
        with torch.no_grad():
            close(tuned(batch, labels=batch).loss, model(batch, labels=batch).loss, atol=1e-3)
        return losses

    folder, text = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), EXAMPLES.parent / "README.md"
    command = "fine_tune_llm.py", "--model", folder, "--steps", 3, "--save", tmp_path
    output = "".join(on_ranks(2, run_example, *command, timeout=400))
    assert "rank 0 holds 71.7 million parameters" in output
    losses = list(map(float, re.findall(r"step \d: loss (\S+)", output)))
    assert losses == pytest.approx(on_ranks(1, alone, timeout=400)[0], abs=1e-3)


def test_distilgpt2_keeps_its_logits_and_takes_an_adapter(on_ranks, tmp_path):
    def run():
        from transformers import AutoModelForCausalLM

        ids = torch.arange(100, 116)[None]
        expected = AutoModelForCausalLM.from_pretrained(folder)(ids).logits
        close(parallel.from_pretrained(folder)(ids).logits, expected, atol=1e-3)
        command = "--model", folder, "--steps", 1, "--lora", "--save", tmp_path
        return run_example("fine_tune_llm.py", *command)

    folder = downloaded("distilbert/distilgpt2")
    assert "rank 0 holds 41.4 million parameters" in on_ranks(2, run, timeout=400)[0]
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_gpt2_with_uneven_heads_has_the_plain_models_gradients(on_ranks):
    def run():
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        config = GPT2Config(vocab_size=13, n_positions=8, n_embd=12, n_layer=2, n_head=3)
        plain = GPT2LMHeadModel(config).double().eval()
        plan = {
            "transformer.wte": VocabSplit(),
            "transformer.h.*.attn": HeadSplit(3, ["num_heads", "split_size"]),
            "transformer.h.*.attn.c_attn": ColumnSplit(gather_out=False, fused=3, heads=3),
            "transformer.h.*.attn.c_proj": RowSplit(input_is_parallel=True, heads=3),
            "transformer.h.*.mlp.c_fc": ColumnSplit(gather_out=False),
            "transformer.h.*.mlp.c_proj": RowSplit(input_is_parallel=True),
            "lm_head": ColumnSplit(),
        }
        model = parallel.parallelize(copy.deepcopy(plain), plan)
        ids = torch.randint(13, (2, 8))
        close(model(ids).logits, plain(ids).logits)
        for each in model, plain:
            each(ids).logits.sin().sum().backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
        close(parallel.full_state_dict(model), plain.state_dict())

    on_ranks(2, run)
