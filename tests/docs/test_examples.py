"""Each page's Python examples run in order, with the names that the page leaves to its reader."""

import contextlib
import os
import re

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import hvd
from tests.harness.docs import PAGES, examples
from tests.parallel import pretrained

PROGRAMS = {
    "api": 3,
    "torch-distributed": 2,
    "training": 2,
    "launching": None,
}  # by the number of ranks that mpiexec starts
ON_A_GPU = "gpu"  # run by tests/gpu/test_programs.py
ON_AN_ENGINE = "ray-and-spark"  # run by tests/executors


def a_model():
    """Other weights on each rank, and the same data."""
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(16, 4), torch.randint(4, (16,)))
    torch.manual_seed(hvd.rank())
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    return {
        "torch": torch,
        "nn": nn,
        **vars(nn.functional),
        **vars(torch.utils.data),
        "dataset": dataset,
        "model": model,
        "optimizer": optimizer,
    }


def alike_on_all_ranks(model):
    first, *others = hvd.allgather_object(model.weight.tolist())
    return all(other == first for other in others)


def checkpoints(sources):
    names = a_model() | {"path": "saved", "epoch": 7}
    names["scheduler"] = torch.optim.lr_scheduler.StepLR(names["optimizer"], 1)
    exec(sources.pop(0), names)
    assert names["state"] == {"epoch": 7, "scheduler": names["scheduler"].state_dict()}


def elastic(sources):
    seen = []
    names = a_model() | {"batch_size": 2, "epochs": 3}
    names["train_step"] = lambda batch: seen.extend(batch[1])
    exec(sources.pop(0), names)
    assert len(seen) == 3 * len(names["dataset"]) // hvd.size()
    assert alike_on_all_ranks(names["model"])

    exec(sources.pop(0), names)
    names["state"].size *= 2  # as if half of the ranks had been lost
    names["state"].on_reset()
    assert names["optimizer"].param_groups[0]["lr"] == 0.025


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


def pytorch(sources):
    names = a_model()
    exec(sources.pop(0), names)
    assert alike_on_all_ranks(names["model"])


FRAGMENTS = {
    run.__name__.replace("_", "-"): run
    for run in (checkpoints, elastic, hugging_face, model_parallelism, pytorch)
}


@pytest.mark.parametrize("page", PROGRAMS)
def test_whole_programs(launch, page):
    assert launch(PROGRAMS[page], "\n".join(examples(page))).returncode == 0


@pytest.mark.parametrize("page", FRAGMENTS)
def test_fragments(on_ranks, tmp_path, page):
    def run(sources):
        with contextlib.ExitStack() as stack:
            stack.callback(os.chdir, os.getcwd())
            os.chdir(tmp_path)
            FRAGMENTS[page](sources)
        assert not sources, "an example has not been run"

    on_ranks(2, run, examples(page))


def test_an_example_that_imports_hvd_starts_it():
    """The ranks that run the fragments have called `init` already, and would not miss it."""
    for page in FRAGMENTS:
        first = examples(page)[0]
        assert "hvd.init()" in first or not re.search(r"^import .*hvd$", first, re.MULTILINE), page


def test_no_page_is_left_out():
    with_examples = {page.stem for page in PAGES if "```python" in page.read_text()}
    assert with_examples == {*PROGRAMS, *FRAGMENTS, ON_A_GPU, ON_AN_ENGINE}
