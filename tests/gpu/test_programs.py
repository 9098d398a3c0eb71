"""hvd-bench and the examples, on GPU arrays."""

import contextlib
import io
import json
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest

import hvd
from hvd.bench import cli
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
    assert sum(not line.startswith("#") for line in table.splitlines()) == 9 * 3 + 1
    assert "# Wrong elements: 0 OK" in table


@contextlib.contextmanager
def own_settings():
    """The benchmark restarts hvd with other settings, which the job's next test must not get."""
    with mock.patch.dict(os.environ):
        yield
    hvd.shutdown()


def test_the_benchmark_sets_back_ends_side_by_side(on_gpus, tmp_path):
    def body(gpu):
        back_ends = ["auto", "no-ipc", *["nccl"] * gpu.nccl]
        flags = f"--device cuda --gpu {','.join(back_ends)} -b 64 -e 64K -f 1024 -n 1 -w 0"
        files = ["-J", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.svg")]
        with own_settings():
            table = printed_by(cli.main, [*flags.split(), *files])
            assert hvd._runtime.current_world().settings.gpu == back_ends[-1]
        return back_ends, table

    pytest.importorskip("matplotlib")
    (back_ends, table), _ = on_gpus(2, body)
    rows = json.loads((tmp_path / "r.json").read_text())["results"]
    times = {(row["gpu"], row["size"]): row["in_place"]["time_us"] for row in rows}
    assert list(times) == [(name, size) for name in back_ends for size in (64, 65536)]
    for name in back_ends:
        assert f"# allreduce, algorithm auto, gpu {name} " in table
        assert f"hvd auto, gpu {name}, float32 sum" in (tmp_path / "r.svg").read_text()
    *_, small, large, _, verdict, _ = table.splitlines()
    assert verdict == "# Wrong elements: 0 OK"
    for size, line in [(64, small), (65536, large)]:
        first, *others = (times[name, size] for name in back_ends)
        cells = " ".join(f"{time:.1f} {time / first:.2f}x" for time in others)
        assert line.split() == f"# allreduce auto {size} float32 sum {first:.1f} {cells}".split()


def test_the_benchmark_says_why_a_back_end_cannot_serve(on_simulator, tmp_path):
    def body(gpu):
        def refusing(tensor, op):
            if hvd._runtime.current_world().settings.gpu == "no-ipc":
                raise hvd.HorovodInternalError("the ranks share a GPU")
            return hvd.allreduce(tensor, op=op)

        flags = f"--device cuda --gpu auto,no-ipc -b 64 -e 64 -n 1 -J {tmp_path / 'r'}"
        with (
            own_settings(),
            mock.patch.object(hvd._collectives, "allreduce_", refusing),
            contextlib.redirect_stderr(io.StringIO()) as errors,
        ):
            return cli.main(flags.split()), errors.getvalue()

    assert on_simulator(2, body) == [(2, "hvd-bench: error: the ranks share a GPU\n"), (2, "")]
    assert [row["gpu"] for row in json.loads((tmp_path / "r").read_text())["results"]] == ["auto"]


@pytest.mark.own_job
def test_the_benchmark_refuses_a_device_that_is_not_there(capsys):
    command = [*mpi.python_on(None), "-m", "hvd.bench", "--device", "cuda"]
    result = mpi.run(command, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, "there is no usable GPU" in result.stderr) == (2, True)
    assert cli.main(["--device", "cuda", "--mpi"]) == 2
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
