"""The examples learn, and leave all ranks with the same model."""

import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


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
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        return float(re.search(r"held-out accuracy ([\d.]+)%", output.getvalue())[1])

    first, second = on(setup, 2, run)
    assert first == second > 88
