import contextlib
import errno
import importlib.util
import io
import json
import statistics
import time
from types import SimpleNamespace

import numpy as np
import pytest

import hvd
from hvd.bench import _measure, _table, cli
from tests.harness import mpi


def sweep(flags, folder):
    """On each rank. Returns the status, the table's lines and the errors."""
    table, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(table), contextlib.redirect_stderr(errors):
        status = cli.main(["-J", str(folder / "r.json"), *flags.split()])
    return status, table.getvalue().splitlines(), errors.getvalue()


def saved(folder):
    return json.loads((folder / "r.json").read_text())


def cells_of(table):
    return [line.split() for line in table if not line.startswith("#")]


@pytest.mark.own_job
def test_a_sweep_of_everything(tmp_path):
    flags = (
        "all -b 12 -e 48K -f 4096 -n 1 -w 0 -d int8,half,float -o all --algorithm ring,auto --mpi"
    )
    command = [*mpi.python_on(3), "-m", "hvd.bench", *flags.split(), "-J", "r.json"]
    result = mpi.run(command, cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "# Wrong elements: 0 OK" in result.stdout

    rows = json.loads((tmp_path / "r.json").read_text())["results"]
    table = [line.split() for line in result.stdout.splitlines() if not line.startswith("#")]
    reductions, movements = 3 * (9 + 6 + 6), 6 * 3  # only int8 takes the bitwise ops
    assert len(rows) == len(table) == ((reductions + movements) * 2 + 1) * 2
    factors = {"allreduce": 4 / 3, "broadcast": 1, "reduce": 1, "sendrecv": 1}
    whole = {*factors, "barrier"}
    for row, cells in zip(rows, table, strict=True):
        timing = row["out_of_place"]
        assert (int(cells[0]), cells[2], timing["wrong"]) == (row["size"], row["dtype"], 0)
        assert timing["algbw"] == pytest.approx(row["size"] / timing["time_us"] / 1000)
        factor = factors.get(row["collective"], 2 / 3)
        assert timing["busbw"] == pytest.approx(timing["algbw"] * factor)
        assert (row["mpi"] is None) == (row["op"] in ("avg", "mulsum") or row["dtype"] == "float16")
        shares = 1 if row["collective"] in whole else 3
        assert row["count"] * shares * np.dtype(row["dtype"]).itemsize == row["size"]


def test_the_plot_names_its_sizes_and_forms(on_ranks, tmp_path):
    flags = f"allreduce,gather,barrier -b 0 -e 2M -f 128 -n 1 --plot {tmp_path / 'r.svg'}"
    assert on_ranks(2, lambda: sweep(flags, tmp_path)[0]) == [0, 0]
    picture = (tmp_path / "r.svg").read_text()
    for text in ("hvd auto, float32 sum", "2 MiB", "allreduce, in-place", "gather, out-of-place"):
        assert text in picture
    assert "incomplete" not in picture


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


@pytest.mark.parametrize("name", ["reduce", "gather", "scatter", "recv_async"])
def test_the_newer_collectives_are_checked(on_ranks, tmp_path, name):
    def body():
        real = getattr(hvd._collectives, name)

        def spoiled(tensor, *args, **more):
            return real(tensor + 1, *args, **more)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hvd._collectives, name, spoiled)
            return sweep(f"{name.removesuffix('_async')} -b 1K -e 1K -n 1", tmp_path)[0]

    assert on_ranks(2, body) == [1, 1]
    assert saved(tmp_path)["results"][0]["out_of_place"]["wrong"] > 200


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-r 2", "-r 2 is no rank"),
        ("-J missing/r", "cannot write to 'missing/r'"),
        ("--plot r.txt", "cannot draw 'r.txt'"),
        ("-J r.svg --plot ./r.svg", "both name"),
        ("-g 8", "-g/--ngpus must be 1, not 8"),
        ("-o band", "bitwise ops need integers"),
        ("--compare missing.json", "--compare cannot read 'missing.json': No such file"),
    ],
)
def test_mistakes_are_refused_once_and_before_measuring(on_ranks, tmp_path, flags, message):
    (status, table, errors), other = on_ranks(2, lambda: sweep(flags, tmp_path))
    assert (status, table, other) == (2, [], (2, [], ""))
    assert message in errors
    assert not list(tmp_path.iterdir())


def test_nccl_tests_flags_shape_the_sweep(on_ranks, tmp_path):
    flags = "broadcast_perf -b 0 -e 2M -f 1 -r all -N 2 -n 1 -g 1 -R 1 -u 1 -S 1 -C 1 -T 600"
    status, table, _ = on_ranks(2, lambda: sweep(flags, tmp_path))[0]
    rows = saved(tmp_path)["results"]
    assert status == 0
    assert [(row["cycle"], row["root"], row["size"]) for row in rows] == [
        (cycle, root, size << 20) for cycle in (0, 1) for root in (0, 1) for size in (0, 1, 2)
    ]
    assert "# -R/--local_register 1 is ignored: hvd registers no buffers with NCCL" in table
    for row, cells in zip(rows, cells_of(table), strict=True):
        assert cells[9] == f"{row['in_place']['cpu_time_us']:.1f}"
        assert time.strptime(" ".join(cells[13:]), "%Y-%m-%d %H:%M:%S")


@pytest.mark.parametrize(
    ("flags", "calls"),
    [
        ("", "| g g"),
        ("-c 2 -w 1", "g g g | g g"),
        ("-m 2", "| a a s s a a s s"),
        ("-m 2 -z 1", "| g | g | g | g |"),
        ("-m 2 -z 2", "| g g g g"),
        ("-m 2 -z 3", "| a a s s | a a s s |"),
    ],
)
def test_the_calls_that_are_timed(on_ranks, tmp_path, flags, calls):
    def body():
        seen = []

        def noting(real, mark):
            return lambda *args, **more: (seen.append(mark), real(*args, **more))[1]

        marks = {"gather": "g", "gather_async": "a", "synchronize": "s", "barrier": "|"}
        with pytest.MonkeyPatch.context() as patch:
            for name, mark in marks.items():
                patch.setattr(hvd._collectives, name, noting(getattr(hvd._collectives, name), mark))
            sweep(f"gather -b 8 -e 8 -n 2 -w 0 -c 0 {flags}", tmp_path)
        return " ".join(seen[:-1])  # the last is the barrier before the exit

    assert on_ranks(2, body) == [calls] * 2


def test_calls_in_flight_together_are_checked(on_ranks, tmp_path):
    status, table, _ = on_ranks(3, lambda: sweep("all -b 96 -e 96 -m 3 -n 1 -r 2", tmp_path))[0]
    assert (status, len(cells_of(table)), table[-2]) == (0, 10, "# Wrong elements: 0 OK")


@pytest.mark.own_job
def test_hosts_are_named_and_the_average_comes_last(tmp_path):
    code = (
        "import os; from hvd._common import launchers as l; from hvd.bench import cli\n"
        "os.environ['HVD_HOST'] = ['ant', 'bee'][l.rank_and_size(*l.ALL)[0] % 2]\n"
        "raise SystemExit(cli.main('allreduce,allgather,barrier -b 1K -e 4K -J r.json'.split()))"
    )
    result = mpi.run([*mpi.python_on(3), "-c", code], cwd=tmp_path)
    table, content = result.stdout.splitlines(), saved(tmp_path)
    assert table[1:3] == ["# Host ant: ranks 0, 2", "# Host bee: rank 1"]
    assert (content["hosts"], content["host_names"]) == (2, ["ant", "bee"])
    assert content["ranks_by_host"] == {"ant": [0, 2], "bee": [1]}
    timings = [row[form] for row in content["results"][:4] for form in ("out_of_place", "in_place")]
    average = statistics.fmean(timing["busbw"] for timing in timings if timing)
    assert list(content.items())[-1] == ("avg_busbw", pytest.approx(average))
    assert table[-1] == f"# Avg bus bandwidth    : {average:g}"
    assert content["complete"]


def test_percentiles_and_the_slowest_rank(on_ranks, tmp_path):
    def body():
        # By this clock, call i takes i µs, and on rank 1 twice that.
        now, calls, gather = 0.0, 0, hvd.gather

        def ticking(*args, **more):
            nonlocal now, calls
            calls += 1
            now += calls * 1e-6 * (2 if hvd.rank() == 1 else 1)
            return gather(*args, **more)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hvd._collectives, "gather", ticking)
            patch.setattr(_measure, "time", SimpleNamespace(perf_counter=lambda: now))
            return sweep("gather -b 12 -e 12 -c 0 -w 0 -n 210 -I 1 -K 10 -a max", tmp_path)[1]

    table, content = on_ranks(3, body)[0], saved(tmp_path)
    timing, host = content["results"][0]["out_of_place"], content["host_names"][0]
    assert timing["time_us"] == pytest.approx(211)
    assert timing["spread"] == pytest.approx(
        {
            "median_us": 221,
            "p99_us": 416,
            "slowest_rank": 1,
            "slowest_host": host,
            "slowest_us": 221,
        }
    )
    assert cells_of(table)[0][13:] == ["221.0", "416.0", "1", host]


def first_releases_json(sizes):
    timing = {"time_us": 100.0, "algbw": 1.0, "busbw": 1.0, "wrong": 0}
    case = {"collective": "allreduce", "algorithm": "ring", "dtype": "float32", "op": "sum"}
    timings = {"out_of_place": timing | {"time_us": 7.0}, "in_place": timing, "mpi": None}
    rows = [case | {"size": size, "count": size // 4, "root": None} | timings for size in sizes]
    setup = {"version": "0.0.9", "ranks": 4, "hosts": 2, "mpi": "no MPI", "vector_path": "avx2"}
    return json.dumps(setup | {"device": "cpu", "results": rows}, indent=2)


def test_a_result_is_compared_with_the_one_that_it_replaces(on_ranks, tmp_path):
    old = tmp_path / "r.json"
    old.write_text(first_releases_json([4, 64]), encoding="utf-8-sig", newline="\r\n")
    flags = f"-b 4 -e 64 --compare {old} --plot {tmp_path / 'r.svg'}"
    status, table, _ = on_ranks(2, lambda: sweep(flags, tmp_path))[0]
    content = saved(tmp_path)
    first, _, last = (row["in_place"]["time_us"] / 100 for row in content["results"])
    assert status == 0
    assert [row["time_over_old"] for row in content["results"]] == [first, None, last]
    assert [cells[13:] for cells in cells_of(table)] == [
        ["100.0", f"{first:.2f}x"],
        ["N/A", "N/A"],
        ["100.0", f"{last:.2f}x"],
    ]
    assert content["time_over_old"] == pytest.approx((first * last) ** 0.5)
    mean = f"{content['time_over_old']:.2f}x"
    assert f"# Time, new/old: {mean}, the geometric mean of 2 of 3 rows" in table
    assert f"# Old: {old}, hvd 0.0.9, 4 ranks on 2 host(s), no MPI, avx2, algorithm ring" in table
    assert "old: hvd ring, float32 sum" in (tmp_path / "r.svg").read_text()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["r.json", "r.svg"]


def test_a_row_that_an_old_sweep_lacks_is_not_taken_from_another_algorithm(on_ranks, tmp_path):
    old = json.loads(first_releases_json([4, 16, 4]))
    old["results"][-1]["algorithm"] = "auto"
    (tmp_path / "old.json").write_text(json.dumps(old))
    on_ranks(2, lambda: sweep(f"-b 4 -e 16 --compare {tmp_path / 'old.json'}", tmp_path))
    assert [row["old_time_us"] for row in saved(tmp_path)["results"]] == [100, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is no result of"),
        ("[1]", "is no result of"),
        ('{"results": []}', "is no result of"),
        (first_releases_json([4]).replace("100.0", "0"), "is no result of"),
        (first_releases_json([12]), "has none of this sweep's rows"),
    ],
    ids=["empty", "list", "no-setup", "no-time", "other-size"],
)
def test_what_cannot_be_compared_is_refused_and_kept(on_ranks, tmp_path, text, message):
    old = tmp_path / "r.json"
    old.write_text(text)
    status, table, errors = on_ranks(2, lambda: sweep(f"--compare {old}", tmp_path))[0]
    assert (status, table, old.read_text()) == (2, [], text)
    assert message in errors


def test_a_private_result_stays_private(on_ranks, tmp_path):
    (tmp_path / "r.json").touch(0o600)
    on_ranks(2, lambda: sweep("-b 4 -e 4", tmp_path))
    assert saved(tmp_path)["complete"]
    assert (tmp_path / "r.json").stat().st_mode & 0o777 == 0o600


def test_a_package_that_only_one_rank_lacks(on_ranks, tmp_path):
    def body(flags):
        with pytest.MonkeyPatch.context() as patch:
            if hvd.rank() == 1:
                patch.setattr(importlib.util, "find_spec", lambda _: None)
            return sweep(f"-b 4 -e 4 {flags}", tmp_path)

    assert [each[0] for each in on_ranks(2, body, f"--plot {tmp_path / 'r.svg'}")] == [0, 0]
    (status, _, errors), other = on_ranks(2, body, "-d bfloat16")
    assert (status, other) == (2, (2, [], ""))
    assert "-d bfloat16 on rank 1 needs torch" in errors


def test_the_plot_is_finished_after_the_terminal_has_gone(on_ranks, tmp_path):
    def body():
        def hung_up(*_):
            raise OSError(errno.EIO, "Input/output error")

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_table, "ending", hung_up)
            return sweep(f"-b 4 -e 4 --plot {tmp_path / 'r.svg'}", tmp_path)[0]

    assert on_ranks(2, body) == [0, 0]
    assert "incomplete" not in (tmp_path / "r.svg").read_text()


def test_a_link_is_written_through(on_ranks, tmp_path):
    (tmp_path / "r.json").symlink_to("target")
    on_ranks(2, lambda: sweep("-b 4 -e 4", tmp_path))
    assert json.loads((tmp_path / "target").read_text())["complete"]
