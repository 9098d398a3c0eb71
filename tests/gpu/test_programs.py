"""hvd-bench and the examples, on GPU arrays."""

import contextlib
import io
import runpy
from pathlib import Path

import pytest

from hvd.bench import _options, cli
from tests.harness import docs, mpi

EXAMPLE = Path(__file__).parents[2] / "examples" / "cupy_regression.py"


def printed_by(function, *args):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*args)
    return output.getvalue()


def test_the_benchmark_checks_gpu_results(on_gpus):
    def body(gpu):
        return printed_by(
            cli.main,
            ["all", "--device", "cuda", "-b", "8", "-e", "512K", "-f", "256", "-n", "1", "-w", "0"],
        )

    table, _ = on_gpus(2, body)
    assert table.splitlines()[0].endswith(", cuda")
    assert sum(not line.startswith("#") for line in table.splitlines()) == 5 * 3
    assert "# Wrong elements: 0 OK" in table


@pytest.mark.own_job
def test_the_benchmark_refuses_a_device_that_is_not_there(capsys):
    command = [*mpi.python_on(None), "-m", "hvd.bench", "--device", "cuda"]
    result = mpi.run(command, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, "there is no usable GPU" in result.stderr) == (2, True)
    with pytest.raises(SystemExit):
        _options.parse(["--device", "cuda", "--mpi"])
    assert "--mpi needs --device cpu" in capsys.readouterr().err


def test_the_example_learns(on_gpus):
    def body(gpu):
        return printed_by(runpy.run_path(str(EXAMPLE))["main"])

    log, _ = on_gpus(2, body)
    assert float(log.split()[-1]) > 0.95


def test_the_manuals_example(on_simulator):
    def body(gpu):
        names = {}
        exec("".join(docs.examples("gpu")), names)
        return names["mean"].get()[-3:].tolist()

    assert on_simulator(2, body) == [[999_997, 999_998, 999_999]] * 2
