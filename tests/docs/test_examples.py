"""The Python examples of a page that has whole programs run, in order, as one job."""

import re

import pytest

from tests.harness.docs import PAGES, examples

PROGRAMS = {
    "collectives": 3,
    "torch-distributed": 2,
    "training": 2,
    "launching": None,
}  # by the number of ranks that mpiexec starts
FRAGMENTS = {"checkpoints", "elastic", "hugging-face", "model-parallelism", "pytorch"}
# Run by tests/gpu/test_programs.py, tests/executors, and test_tensorflow_examples.py beside this.
ELSEWHERE = {"gpu", "ray-and-spark", "tensorflow"}


@pytest.mark.parametrize("page", PROGRAMS)
def test_whole_programs(launch, page):
    assert launch(PROGRAMS[page], "\n".join(examples(page))).returncode == 0


def test_the_readmes_line_under_torchruns_variables(launch):
    (line,) = examples("../README")
    source = f"""
import os, torch
os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="localhost", MASTER_PORT="0")
{line.strip()}
assert torch.distributed.get_backend() == "hvd"
torch.distributed.barrier()
"""
    assert launch(None, source).returncode == 0


def test_an_example_that_imports_hvd_starts_it():
    """The ranks that run the fragments have called `init` already, and would not miss it."""
    for page in FRAGMENTS:
        first = examples(page)[0]
        assert "hvd.init()" in first or not re.search(r"^import .*hvd$", first, re.MULTILINE), page


def test_no_page_is_left_out():
    with_examples = {page.stem for page in PAGES if "```py" in page.read_text()}
    assert with_examples == {*PROGRAMS, *FRAGMENTS, *ELSEWHERE, "README"}
