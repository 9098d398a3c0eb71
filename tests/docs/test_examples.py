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
ON_A_GPU = "gpu"  # run by tests/gpu/test_programs.py
ON_AN_ENGINE = "ray-and-spark"  # run by tests/executors


@pytest.mark.parametrize("page", PROGRAMS)
def test_whole_programs(launch, page):
    assert launch(PROGRAMS[page], "\n".join(examples(page))).returncode == 0


def test_an_example_that_imports_hvd_starts_it():
    """The ranks that run the fragments have called `init` already, and would not miss it."""
    for page in FRAGMENTS:
        first = examples(page)[0]
        assert "hvd.init()" in first or not re.search(r"^import .*hvd$", first, re.MULTILINE), page


def test_no_page_is_left_out():
    with_examples = {page.stem for page in PAGES if "```python" in page.read_text()}
    assert with_examples == {*PROGRAMS, *FRAGMENTS, ON_A_GPU, ON_AN_ENGINE}
