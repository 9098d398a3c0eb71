"""The examples learn, and leave all ranks with the same model."""

import re

import pytest

from tests.harness.docs import run_example


@pytest.mark.parametrize(
    ("setup", "example"),
    [
        ("tensorflow", "tensorflow_tape.py"),
        ("tensorflow", "tensorflow_v1_graph.py"),
        ("tensorflow", "keras_fit.py"),
        ("keras3-torch", "keras_fit.py"),
    ],
)
def test_example(on, setup, example):
    def run():
        return float(re.search(r"held-out accuracy ([\d.]+)%", run_example(example))[1])

    first, second = on(setup, 2, run)
    assert first == second > 88
