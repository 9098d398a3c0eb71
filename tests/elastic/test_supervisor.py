"""How horovodrun and horovod.run discover hosts, restart, and give up."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

import horovod
from hvd.elastic._commits import Folder, encoding
from hvd.launch import _runner
from tests.launch.watching import read_until

FAIL = """
    import os, sys
    import numpy as np
    import hvd
    hvd.init()

    @hvd.elastic.run
    def train(state):
        print("at", state.step, os.environ["HOROVOD_ELASTIC"])
        if state.step == 0:
            state.step = 7
            state.commit()
        {}

    train(hvd.elastic.ObjectState(step=0))
"""


either = pytest.mark.parametrize("choice", ["--mpi", "--gloo"])


@either
def test_a_job_that_gives_up_hands_over_its_commit(horovodrun, tmp_path, choice):
    flags = (choice, "-np", 2, "--min-np", 1, "--elastic-timeout", 600)
    result = horovodrun(*flags, script=FAIL.format("sys.exit(3)"))
    assert result.returncode == 3
    folder = re.search("failed on every host.* HVD_COMMIT_DIR=(.*)", result.stderr)[1]
    assert Path(folder).parent == tmp_path
    result = horovodrun(*flags, script=FAIL.format(""), env={"HVD_COMMIT_DIR": folder})
    assert (result.returncode, result.stdout.count("at 7 1")) == (0, 2)


def resumed_step(horovodrun, errors):
    folder = re.search("told to stop.* HVD_COMMIT_DIR=(.*)", errors)[1]
    result = horovodrun("--min-np", 1, script=FAIL.format(""), env={"HVD_COMMIT_DIR": folder})
    return int(re.search(r"at (\d+)", result.stdout)[1])


@either
def test_ctrl_c_hands_over_the_last_commit(horovodrun, choice):
    script = FAIL.format("import time; print('committed'); time.sleep(600)")
    process = horovodrun.start(choice, "--min-np", 1, script=script)
    read_until(process, "committed")
    process.send_signal(signal.SIGINT)
    result = horovodrun.finish(process)
    assert result.returncode == -signal.SIGINT
    assert resumed_step(horovodrun, result.stderr) == 7


@pytest.mark.own_job
def test_ctrl_c_hands_over_the_last_commit_while_run_waits_for_hosts(monkeypatch, capsys):
    def interrupt(message):
        if "Waiting up to" in message:
            signal.raise_signal(signal.SIGINT)

    def work():
        import hvd

        hvd.init()
        hvd.elastic.run(lambda state: state.commit())(hvd.elastic.ObjectState())
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr("hvd.launch._elastic.policy.say", interrupt)
    options = {"host_discovery_script": "echo localhost", "cooldown_range": (600, 600)}
    with pytest.raises(KeyboardInterrupt):
        horovod.run(work, use_mpi=True, **options)
    folder = re.search("told to stop.* HVD_COMMIT_DIR=(.*)", capsys.readouterr().err)[1]
    assert encoding.label_of(Folder(Path(folder)).read(0)).version.number == 1


def test_commits_outlast_the_kill_that_follows_a_signal_which_the_ranks_catch(horovodrun):
    script = """
        import os, signal, time
        import hvd
        signal.signal(signal.SIGTERM, lambda *_: None)
        hvd.init()

        @hvd.elastic.run
        def train(state):
            while True:
                state.commit()
                print("committed")
                while not os.path.exists("go"):
                    time.sleep(0.02)
                os.remove("go")

        train(hvd.elastic.ObjectState(step=0))
    """
    process = horovodrun.start("--min-np", 1, script=script)
    read_until(process, "committed")
    process.terminate()
    advice = next(line for line in process.stderr if "told to stop" in line)
    folder = Folder(Path(advice.partition("HVD_COMMIT_DIR=")[2].strip()))
    assert encoding.label_of(folder.read(0)).version.number == 1
    Path("go").touch()
    read_until(process, "committed")
    process.kill()
    assert horovodrun.finish(process).returncode == -signal.SIGKILL
    assert encoding.label_of(folder.read(0)).version.number == 2


@pytest.mark.parametrize(
    ("flags", "starts", "message"),
    [
        (("--gloo",), 5, "failed 5 times without a commit"),
        (("--gloo", "--reset-limit", 1), 2, "reset limit of 1"),
        (("--mpi", "--reset-limit", 1), 2, "reset limit of 1"),
    ],
)
def test_a_mismatch_excludes_no_host_and_is_not_tried_for_ever(horovodrun, flags, starts, message):
    script = FAIL.format("hvd.allreduce(np.ones(hvd.rank() + 1))")
    flags = ("--min-np", 2, "--output-filename", "logs", *flags)
    result = horovodrun(*flags, script=script, env={"HVD_COMMIT_DIR": "commits"})
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Excluding" not in result.stderr
    assert Path("logs/rank.1/stdout").read_text() == "at 0 1\n" + "at 7 1\n" * (starts - 1)


def test_hosts_are_not_awaited_for_ever(horovodrun):
    flags = ("-np", 2, "--host-discovery-script", "echo localhost", "--elastic-timeout", 0.5)
    result = horovodrun(*flags, "true")
    assert result.returncode == 1
    assert "needs 2 slots, and has 1. No more came within 0.5 s" in result.stderr


@pytest.mark.parametrize("use_mpi", [True, False])
def test_run_leaves_out_a_dead_host_and_one_that_fails_outside_training(cluster, capsys, use_mpi):
    if use_mpi and not _runner.is_mpich():
        pytest.skip("only MPICH's launcher works with a loopback address as a host")
    dead, broken, good = cluster.hosts
    cluster.lose(dead)

    def work():
        import hvd

        hvd.init()
        if os.environ["HOROVOD_HOSTNAME"] == broken:
            raise OSError("this GPU has fallen off the bus")
        hvd.elastic.run(lambda state: state.commit())(hvd.elastic.ObjectState())
        return os.environ["HOROVOD_HOSTNAME"], hvd.size()

    hosts = f"{dead}:1,{broken}:1,{good}:2"
    results = horovod.run(work, num_proc=3, min_num_proc=1, hosts=hosts, use_mpi=use_mpi)
    assert results == [(good, 2)]
    assert re.findall(r"Excluding (\S+)\.", capsys.readouterr().err) == [dead, broken]


@pytest.mark.own_job
@pytest.mark.parametrize("use_mpi", [True, False])
def test_run_follows_its_discovery_script(monkeypatch, use_mpi):
    monkeypatch.setattr("hvd.launch._elastic.discovery._PAUSE_SECONDS", 0.1)
    Path("hosts").write_text("localhost")

    def work():
        import hvd

        hvd.init()

        @hvd.elastic.run
        def train(state):
            Path(f"hosts.{hvd.rank()}").write_text("localhost:3")
            Path(f"hosts.{hvd.rank()}").replace("hosts")
            state.sizes = [*state.sizes, hvd.size()]  # never committed, and never lost
            while hvd.size() == 1:
                state.check_host_updates()
                time.sleep(0.01)
            return state.sizes

        return train(hvd.elastic.ObjectState(sizes=[]))

    results = horovod.run(work, max_num_proc=2, host_discovery_script="cat hosts", use_mpi=use_mpi)
    assert results == [[1, 2]]
