"""The folders here have the names of frameworks, and must never be imported in their place."""

import os
import sys
from pathlib import Path

from tests.harness import mpi


def test_no_process_searches_the_tests_for_top_level_modules():
    searched = [*sys.path, *mpi.environment()["PYTHONPATH"].split(os.pathsep)]
    assert mpi.ROOT / "tests" not in map(Path, searched)
