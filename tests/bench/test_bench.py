import json

import pytest

import hvd
from hvd.bench import cli
from tests.harness import mpi


@pytest.mark.own_job
def test_a_sweep_of_everything(tmp_path):
    flags = (
        "all -b 12 -e 48K -f 4096 -n 1 -w 0 -d int8,half,float -o all --algorithm ring,auto --mpi"
    )
    command = [
        *mpi.python_on(3),
        "-m",
        "hvd.bench",
        *flags.split(),
        "-J",
        "r.json",
        "--plot",
        "r.svg",
    ]
    result = mpi.run(command, cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "# Wrong elements: 0 OK" in result.stdout

    rows = json.loads((tmp_path / "r.json").read_text())["results"]
    table = [line.split() for line in result.stdout.splitlines() if not line.startswith("#")]
    assert len(rows) == len(table) == (2 * 5 + 3) * 2 * 3 * 2
    factors = {"allreduce": 4 / 3, "broadcast": 1}
    for row, cells in zip(rows, table, strict=True):
        timing = row["out_of_place"]
        assert (int(cells[0]), cells[2], timing["wrong"]) == (row["size"], row["dtype"], 0)
        assert timing["algbw"] == pytest.approx(row["size"] / timing["time_us"] / 1000)
        factor = factors.get(row["collective"], 2 / 3)
        assert timing["busbw"] == pytest.approx(timing["algbw"] * factor)
        assert (row["mpi"] is None) == (row["op"] == "avg" or row["dtype"] == "float16")
    assert "hvd ring, float32 sum" in (tmp_path / "r.svg").read_text()


def test_wrong_elements_are_counted(on_ranks, tmp_path):
    def body():
        def spoiled(tensor, op):
            result = hvd.allreduce(tensor, op=op)
            result[:3] += 1
            return result

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hvd._collectives, "allreduce_", spoiled)
            return cli.main(["-b", "1K", "-e", "1K", "-d", "bfloat16", "-J", str(tmp_path / "r")])

    assert on_ranks(2, body) == [1, 1]
    (row,) = json.loads((tmp_path / "r").read_text())["results"]
    assert (row["out_of_place"]["wrong"], row["in_place"]["wrong"]) == (0, 6)


def test_mistakes_are_refused_before_measuring(on_ranks, tmp_path):
    for flags in (["-r", "2"], ["-J", str(tmp_path / "missing" / "r")], ["--plot", "r.txt"]):
        assert on_ranks(2, cli.main, flags) == [2, 2]
