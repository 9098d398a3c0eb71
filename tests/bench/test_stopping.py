"""A sweep that is cut short leaves whole files that say so."""

import json
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.harness import mpi

pytestmark = pytest.mark.own_job

ENDLESS = "-b 1K -e 4K -N 0 -J r.json --plot r.svg"
HOROVODRUN = [sys.executable, "-m", "hvd.launch", "-np", "2"]
LAUNCHERS = {
    "none": mpi.python_on(None),
    "mpiexec": mpi.python_on(2),
    "horovodrun": [*HOROVODRUN, sys.executable],
    "horovodrun-tcp": [*HOROVODRUN, "--gloo", sys.executable],
}


def incomplete_result(folder):
    picture = (folder / "r.svg").read_text()
    assert ElementTree.fromstring(picture).tag.endswith("svg")
    assert "(incomplete)" in picture
    assert "allreduce, in-place" in picture
    content = json.loads((folder / "r.json").read_text())
    assert content["complete"] is False
    return content


def run_with(rank, mishap, flags, folder, transport="mpi"):
    """`mishap` befalls `rank` in the second row."""
    code = f"""
import os, signal, time
import hvd
from hvd.bench import cli

def allreduce_(tensor, op):
    if hvd.rank() == {rank} and tensor.nbytes == 4096:
        {mishap}
    return hvd.allreduce_(tensor, op=op)

hvd._collectives.allreduce_ = allreduce_
raise SystemExit(cli.main({flags.split()}))
"""
    return mpi.run([*mpi.python_on(2, transport), "-c", code], cwd=folder)


@pytest.mark.parametrize(
    ("launcher", "name"),
    [
        ("none", "SIGINT"),
        ("mpiexec", "SIGTERM"),
        ("horovodrun", "SIGINT"),
        ("horovodrun-tcp", "SIGTERM"),
    ],
)
def test_a_signal_to_the_launcher(tmp_path, launcher, name):
    with subprocess.Popen(
        [*LAUNCHERS[launcher], "-m", "hvd.bench", *ENDLESS.split()],
        env=mpi.environment(),
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        try:
            rows = (line for line in job.stdout if "float32" in line)
            for _ in range(3):
                next(rows)
            job.send_signal(signal.Signals[name])
            _, errors = job.communicate(timeout=120)
        finally:
            mpi.end(job)
    content = incomplete_result(tmp_path)
    assert job.returncode != 0
    assert "Traceback" not in errors
    assert content["stopped_by"] in (name, "SIGTERM")  # Open MPI passes on only that
    assert [row["size"] for row in content["results"][:3]] == [1024, 4096, 1024]


def test_the_sweep_ends_quietly_when_its_reader_leaves(tmp_path):
    command = [*mpi.python_on(None), "-m", "hvd.bench", "-e", "4", "-N", "0", "-J", "r.json"]
    env = {name: value for name, value in mpi.environment().items() if name != "PYTHONUNBUFFERED"}
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=env, cwd=tmp_path, **pipes) as job:
        try:
            job.stdout.readline()
            job.stdout.close()
            assert (job.wait(120), job.stderr.read()) == (128 + signal.SIGPIPE, b"")
        finally:
            job.kill()
    assert json.loads((tmp_path / "r.json").read_text())["complete"] is False


def test_a_signal_to_one_other_rank(tmp_path):
    result = run_with(1, "signal.raise_signal(signal.SIGTERM)", ENDLESS, tmp_path)
    content = incomplete_result(tmp_path)
    assert (result.returncode, content["stopped_by"], len(content["results"])) == (
        143,
        "SIGTERM",
        2,
    )
    assert "# INCOMPLETE: stopped by SIGTERM" in result.stdout


def test_a_kill_leaves_the_last_save(tmp_path):
    result = run_with(0, "signal.raise_signal(signal.SIGKILL)", ENDLESS, tmp_path)
    assert result.returncode != 0
    assert [row["size"] for row in incomplete_result(tmp_path)["results"]] == [1024]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_the_result_that_is_compared_with_outlasts_a_stop(tmp_path, name):
    flags = "-b 1K -e 4K -J r.json"
    run_with(0, "pass", flags, tmp_path)
    old = (tmp_path / "r.json").read_text()
    run_with(0, f"signal.raise_signal(signal.{name})", f"{flags} --compare ./r.json", tmp_path)
    assert (tmp_path / "r.json").read_text() == old
    new = json.loads((tmp_path / "r.json.incomplete").read_text())
    assert (new["complete"], [row["size"] for row in new["results"]]) == (False, [1024])


def test_a_row_that_hangs_meets_the_timeout(tmp_path):
    result = run_with(1, mpi.FOREVER, f"{ENDLESS} -T 3", tmp_path)
    content = incomplete_result(tmp_path)
    assert (result.returncode, content["stopped_by"], len(content["results"])) == (124, "-T 3", 1)
