"""Signals reach the ranks as they would one plain process."""

import os
import signal
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from hvd.launch import _runner
from tests.launch.watching import await_true, read_until

# It says what it hears. Its worker, like a data loader's, would die of any signal.
LISTEN = """
    import os, signal, subprocess, time
    worker = subprocess.Popen(["sleep", "600"])
    heard = []
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: heard.append(signal.Signals(number).name))
    open(f"pid.{os.getpid()}", "w"), open(f"pid.{worker.pid}", "w")
    print("ready")
    while not os.path.exists("leave"):
        while heard:
            print("heard", heard.pop())
        time.sleep(0.02)
    print("worker:", worker.poll())
    worker.kill()
"""
# Far longer than any mpiexec takes to kill a job that it has given up.
SAVE_SLOWLY = """
    import os, signal, time
    import hvd
    def save(*_):
        time.sleep(2.5)
        open("saved", "w")
        os._exit(0)
    hvd.init()
    if hvd.rank() == 0:
        signal.signal(signal.SIGTERM, save)
    print("ready")
    while True:
        time.sleep(0.02)
"""


@pytest.fixture(params=["here", "through-ssh", "tcp"])
def two_ranks(request, fake_ssh):
    if request.param == "here":
        return "-np", 2
    if request.param != "tcp" and not _runner.is_mpich():
        pytest.skip("only MPICH's launcher works with a loopback address as a host")
    fake_ssh()
    return (
        "--gloo" if request.param == "tcp" else "--mpi",
        "-np",
        2,
        "-H",
        "localhost:1,127.0.0.2:1",
    )


def are_stopped(process):
    pids = [process.pid, *(int(file.suffix[1:]) for file in Path().glob("pid.*"))]
    return {psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in pids}


def pause_and_resume(process):
    process.send_signal(signal.SIGTSTP)
    await_true(lambda: are_stopped(process) == {True})
    process.send_signal(signal.SIGCONT)
    await_true(lambda: are_stopped(process) == {False})


def test_a_job_pauses_resumes_and_hears_signals_that_spare_its_workers(horovodrun, two_ranks):
    process = horovodrun.start(*two_ranks, script=LISTEN, preexec_fn=os.setpgrp)
    read_until(process, "ready", 2)
    for name in ("SIGUSR1", "SIGUSR2", "SIGTERM"):
        pause_and_resume(process)
        process.send_signal(signal.Signals[name])
        read_until(process, f"heard {name}", 2)
    Path("leave").touch()
    result = horovodrun.finish(process)
    assert (result.returncode, result.stdout.count("worker: None")) == (-signal.SIGTERM, 2)


@pytest.mark.skipif(not _runner.is_mpich(), reason="needs a loopback address to pass for a host")
def test_a_signal_that_mpiexec_cannot_pass_on_ends_no_job(horovodrun, fake_ssh):
    fake_ssh()
    command = """
        [ $OMPI_COMM_WORLD_RANK = 1 ] || { echo $PPID >first; exit; }
        until [ -s first ] && ! kill -0 $(cat first) 2>/dev/null; do sleep 0.05; done
        sleep 0.3; echo alone; until [ -e leave ]; do sleep 0.05; done
    """
    process = horovodrun.start("-np", 2, "-H", "localhost:1,127.0.0.2:1", "sh", "-c", command)
    read_until(process, "alone")
    process.send_signal(signal.SIGUSR1)
    assert "the ranks on localhost have finished" in process.stderr.readline()
    Path("leave").touch()
    assert horovodrun.finish(process).returncode == 0


def test_ctrl_c_reaches_the_workers_too_and_nohup_holds(horovodrun, either):
    process = horovodrun.start(
        "-np", 1, script=LISTEN, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    read_until(process, "ready")
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGINT)
    assert "SIGTERM" not in read_until(process, "heard SIGINT")
    Path("leave").touch()
    result = horovodrun.finish(process)
    assert result.returncode == -signal.SIGINT
    assert f"worker: {-signal.SIGINT}" in result.stdout


def test_a_rank_in_a_shell_saves_though_the_others_die_of_the_signal(horovodrun, two_ranks):
    Path("save.py").write_text(textwrap.dedent(SAVE_SLOWLY))
    process = horovodrun.start(*two_ranks, "sh", "-c", '"$0" save.py; true', sys.executable)
    read_until(process, "ready", 2)
    process.terminate()
    assert horovodrun.finish(process).returncode == -signal.SIGTERM
    assert Path("saved").exists()


def test_ranks_may_save_though_the_signal_ended_the_reader_too(horovodrun):
    """As with `| tee log` and Ctrl-C."""
    command = "trap 'echo saving; sleep 1; echo more; sleep 1; touch saved; exit' INT; echo ready"
    process = horovodrun.start("-np", 1, "sh", "-c", f"{command}; while :; do sleep 0.1; done")
    read_until(process, "ready")
    process.send_signal(signal.SIGINT)
    process.stdout.close()
    assert process.wait(60) == -signal.SIGINT
    assert Path("saved").exists()


def test_a_reader_that_takes_nothing_holds_up_no_signal(horovodrun, either):
    """As with `| less`."""
    process = horovodrun.start("-np", 1, "yes", "x" * 1000, preexec_fn=os.setpgrp)
    read_until(process, "x")
    pause_and_resume(process)
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM


def test_a_killed_horovodrun_leaves_no_rank_and_no_folder(horovodrun, two_ranks):
    Path("tmp").mkdir()
    process = horovodrun.start(*two_ranks, script=LISTEN, env={"TMPDIR": os.path.abspath("tmp")})
    read_until(process, "ready", 2)
    # The report of the last start can arrive together with the output, which is shown first.
    await_true(lambda: not any(Path("tmp").glob("horovodrun*")))
    assert process.poll() is None
    process.kill()
    assert horovodrun.leftovers() == []
    assert list(Path("tmp").glob("horovodrun*")) == []


@pytest.mark.xdist_group("waiting")
def test_a_long_pause_loses_no_host_of_an_elastic_job(horovodrun):
    flags = ("--min-np", 1, "--gloo-timeout-seconds", 3)
    process = horovodrun.start(*flags, script=LISTEN, preexec_fn=os.setpgrp)
    read_until(process, "ready")
    process.send_signal(signal.SIGTSTP)
    await_true(lambda: are_stopped(process) == {True})
    time.sleep(3.5)
    process.send_signal(signal.SIGCONT)
    Path("leave").touch()
    result = horovodrun.finish(process)
    assert result.returncode == 0
    assert "horovodrun:" not in result.stderr


def test_the_caller_of_run_pauses_with_its_ranks_and_dies_after_them(horovodrun):
    Path("listen.py").write_text(textwrap.dedent(LISTEN))
    source = "import horovod, runpy; horovod.run(runpy.run_path, ['listen.py']); print('returned')"
    process = horovodrun.start(program=("-c", source), preexec_fn=os.setpgrp)
    read_until(process, "ready")
    pause_and_resume(process)
    process.terminate()
    read_until(process, "heard SIGTERM")
    Path("leave").touch()
    result = horovodrun.finish(process)
    assert (result.returncode, "returned" in result.stdout) == (-signal.SIGTERM, False)
