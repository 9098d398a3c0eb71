"""Records what real Horovod gives for each case, in outcomes/<suite>-<ranks>.json.

    python tests/compat/horovod/record.py HOROVOD_ENV [torch ...]

HOROVOD_ENV is an environment that has Horovod 0.28.1, bin/python and bin/mpiexec. Each front end
has a file cases_<name>.py; cases.py says how to write one.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SUITES = sorted(path.stem.removeprefix("cases_") for path in HERE.glob("cases_*.py"))
SIZES = 2, 3


def record_of(suite, size):
    return HERE / "outcomes" / f"{suite}-{size}.json"


def read(suite, size):
    """For each case, every rank's outcome."""
    stored = json.loads(record_of(suite, size).read_text())
    return {name: each * size if len(each) == 1 else each for name, each in stored.items()}


def write(suite, size, outcomes):
    """A line for each case, with one outcome if it is that of all ranks."""
    lines = []
    for name, each in outcomes.items():
        texts = [json.dumps(outcome, separators=(",", ":")) for outcome in each]
        lines.append(
            f"{json.dumps(name)}: [{', '.join(texts if len({*texts}) > 1 else texts[:1])}]"
        )
    record_of(suite, size).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def run(programs, suite, size):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "outcomes.json")
        command = [programs / "mpiexec", "-n", str(size), programs / "python", "-W", "ignore"]
        command += ["-m", "tests.compat.horovod.cases", suite, output]
        env = os.environ | {"PYTHONPATH": str(HERE.parents[2]), "MPIEXEC_TIMEOUT": "600"}
        subprocess.run(command, env=env, cwd=folder, check=True)
        # Further digits are noise, far below the comparison's tolerance.
        return json.loads(output.read_text(), parse_float=lambda text: float(f"{float(text):.7g}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("horovod_env", type=Path)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    args = parser.parse_args()
    programs = args.horovod_env.absolute() / "bin"
    if not (programs / "python").exists():
        parser.error(f"{programs / 'python'} does not exist")
    for suite in args.suites or SUITES:
        for size in SIZES:
            write(suite, size, run(programs, suite, size))


if __name__ == "__main__":
    main()
