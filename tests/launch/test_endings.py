"""Jobs that fail or are interrupted. The `horovodrun` fixture checks that no process is left."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from hvd.launch import _runner
from hvd.launch._hosts.lists import Host
from hvd.launch._job import monitor
from hvd.launch._mpi import installation
from hvd.launch._spec import JobSpec

WAIT = """
    import subprocess, time
    subprocess.Popen(["sleep", "600"])
    print("ready")
    for _ in range(6000):  # Python runs no handler for a signal that comes just before a sleep
        time.sleep(0.1)
"""


def start_waiting(horovodrun, script):
    process = horovodrun.start("-np", 2, script=script)
    for _ in range(2):
        assert "ready" in process.stdout.readline()
    return process


def test_a_failure_before_init_ends_those_that_wait_in_it(horovodrun, either):
    script = """
        import os, subprocess, sys
        if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
            subprocess.Popen(["sleep", "600"])
            print("no such data set", file=sys.stderr)
            sys.exit(3)
        import hvd
        hvd.init()
    """
    result = horovodrun("-np", 2, script=script)
    assert result.returncode == 3
    assert "no such data set" in result.stderr
    assert "rank 1 on" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("failure", "peer", "status", "shown"),
    [
        ("sys.exit(3)", "time.sleep(600)", 3, ""),
        ("raise KeyError('first')", "hvd.allreduce(np.ones(3))", 1, "KeyError: 'first'"),
        ("os.kill(os.getpid(), 9)", "hvd.allreduce(np.ones(3))", 137, "signal 9"),
    ],
    ids=["exit", "exception", "kill"],
)
def test_a_failed_rank_ends_the_job(horovodrun, either, failure, peer, status, shown):
    script = f"""
        import os, sys, time
        import numpy as np
        import hvd
        hvd.init()
        if hvd.rank() == 0:
            {failure}
        {peer}
    """
    result = horovodrun("-np", 2, script=script)
    assert result.returncode == status
    assert shown in result.stderr
    assert "Segmentation fault" not in result.stderr  # of Open MPI 4's mpiexec, if it is hurried


@pytest.mark.xdist_group("waiting")
def test_a_rank_that_finishes_without_init_is_named(horovodrun):
    command = 'test "$OMPI_COMM_WORLD_RANK" = 1 || sleep 600'
    process = horovodrun.start("-np", 2, "--start-timeout", 3, "sh", "-c", command)
    assert "rank 1 finished 3 s ago, and others are still running" in process.stderr.readline()


def test_a_rank_that_never_calls_init_fails_those_that_wait_in_it(horovodrun, either):
    if _runner.is_open_mpi():
        pytest.skip("its ranks call init unseen")
    command = 'test "$OMPI_COMM_WORLD_RANK" = 1 || "$0" -c "import hvd; hvd.init()"'
    result = horovodrun("-np", 2, "sh", "-c", command, sys.executable)
    assert result.returncode != 0
    assert "rank 1 finished without calling init" in result.stderr


def test_ctrl_c_before_the_ranks_start_shows_no_traceback(horovodrun):
    Path("mpi4py.py").write_text("import time; open('probing', 'w'); time.sleep(600)")
    path = os.pathsep.join([str(Path.cwd()), os.environ.get("PYTHONPATH", "")])
    process = horovodrun.start("-np", 1, "true", env={"PYTHONPATH": path})
    while not Path("probing").exists():
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    result = horovodrun.finish(process)
    assert (result.returncode, result.stderr) == (-signal.SIGINT, "")


@pytest.mark.own_job
def test_a_launcher_that_claims_success_is_not_taken_at_its_word():
    found = installation.find(sys.executable)
    job = JobSpec(["true"], 2, [Host("localhost", 2)], 30)
    outcome = monitor.run(job, replace(found, launcher=Path("/bin/true")), owns_process=False)
    assert (outcome.status, outcome.cause) == (
        1,
        "mpiexec ended before the ranks on localhost had.",
    )


def test_a_second_mpi_program_in_one_command_does_not_hang(horovodrun):
    """MPICH lets a rank start MPI once, and Open MPI again and again."""
    Path("once.py").write_text("import hvd; hvd.init(); hvd.barrier(); print('ran')")
    result = horovodrun("-np", 2, "sh", "-c", '"$0" once.py; "$0" once.py', sys.executable)
    assert (result.returncode == 0, result.stdout.count("ran")) in [(False, 2), (True, 4)]


def test_a_command_that_does_not_exist(horovodrun, either):
    result = horovodrun("-np", 2, "pyhton", "train.py")
    assert result.returncode == 127
    assert "cannot start 'pyhton'" in result.stderr


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGKILL"])
def test_a_signal_ends_every_process(horovodrun, name):
    process = start_waiting(horovodrun, WAIT)
    process.send_signal(signal.Signals[name])
    assert horovodrun.finish(process).returncode == -signal.Signals[name]


def test_ranks_hear_signals_and_a_second_one_ends_them(horovodrun, either):
    handlers = """
    import signal
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: print("heard", number))
    """
    process = start_waiting(horovodrun, handlers + WAIT)
    process.send_signal(signal.SIGUSR1)
    for _ in range(2):
        assert f"heard {signal.SIGUSR1:d}" in process.stdout.readline()
    while process.poll() is None:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
    assert horovodrun.finish(process).returncode == -signal.SIGTERM


def test_the_job_ends_when_its_reader_leaves(horovodrun, either):
    process = horovodrun.start("-np", 1, "sh", "-c", "while echo more; do sleep 0.1; done")
    process.stdout.close()
    assert process.wait(60) == -signal.SIGPIPE
    assert process.stderr.read() == ""


def test_an_elastic_job_on_mpi_excludes_the_host_that_got_sigterm(horovodrun, fake_ssh):
    """As when a host shuts down, the process that watches the rank gets the signal too."""
    if not _runner.is_mpich():
        pytest.skip("only MPICH's launcher works with a loopback address as a host")
    fake_ssh('exec sh -c "$*"')
    script = """
        import os, signal, time
        import hvd
        hvd.init()
        hvd.barrier()
        if hvd.rank() == 1:
            os.kill(os.getppid(), signal.SIGTERM)
        if hvd.size() == 2:
            time.sleep(600)
    """
    flags = "--mpi", "-np", 2, "--min-np", 1, "-H", "127.0.0.2:1,127.0.0.3:1"
    result = horovodrun(*flags, script=script, env={"HVD_SHM_DIR": os.getcwd()})
    assert (result.returncode, re.findall(r"Excluding (.*)\.", result.stderr)) == (0, ["127.0.0.3"])
