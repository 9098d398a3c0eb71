"""The examples in the manual, and those in examples/."""

import contextlib
import io
import re
import runpy
from unittest import mock

from tests.harness.mpi import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def examples(page):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def run_example(name, *args):
    """What a script of examples/ prints. On a shared job's ranks, it finds its imports loaded."""
    command = [str(ROOT / "examples" / name), *map(str, args)]
    with mock.patch("sys.argv", command), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(command[0], run_name="__main__")
    return output.getvalue()
