"""The examples, and their plan on a small GPT-2 of random weights."""

import copy
import re
import runpy
from pathlib import Path

import pytest
import torch

from hvd import parallel
from tests.harness.docs import run_example
from tests.parallel.support import close

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_recommender_learns(on_ranks, tmp_path):
    command = "sharded_recommender.py", "--steps", 150, "--save", tmp_path
    output = "".join(on_ranks(2, run_example, *command, timeout=400))
    first, *_, last = map(float, re.findall(r"accuracy (\S+)", output))
    assert first < 0.6 < 0.9 < last
    assert len(list(tmp_path.glob("*/*.safetensors"))) == 2


def test_distilgpt2_keeps_its_logits_and_fine_tunes(on_ranks):
    from huggingface_hub import snapshot_download

    try:
        wanted = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
        folder = snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    command = "parallel_gpt2.py", "--model", folder, "--steps", 3
    output = "".join(on_ranks(2, run_example, *command, timeout=400))
    assert "a rank holds 41.4 million parameters; logits differ by" in output
    first, _, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < 0.8 * first


def test_gpt2_with_uneven_heads_has_the_plain_models_gradients(on_ranks):
    def run():
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        config = GPT2Config(vocab_size=13, n_positions=8, n_embd=12, n_layer=2, n_head=3)
        plain = GPT2LMHeadModel(config).double().eval()
        plan = runpy.run_path(str(EXAMPLES / "parallel_gpt2.py"))["plan"]
        model = parallel.parallelize(copy.deepcopy(plain), plan(3))
        ids = torch.randint(13, (2, 8))
        close(model(ids).logits, plain(ids).logits)
        for each in model, plain:
            each(ids).logits.sin().sum().backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
        close(parallel.full_state_dict(model), plain.state_dict())

    on_ranks(2, run)
