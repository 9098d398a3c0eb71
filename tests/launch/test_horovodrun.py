"""Whole jobs that go well, on this interpreter's MPI."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hvd.launch import _runner

DESCRIBE = """
    import json, os, sys
    import numpy as np
    import hvd

    hvd.init()
    from mpi4py import MPI

    facts = {
        "sum": hvd.allreduce(np.array([hvd.rank() + 1.0]), op=hvd.Sum).item(),
        "mpi": [MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size],
        "cores": sorted(os.sched_getaffinity(0)),
        "env": dict(os.environ),
    }
    with open(f"facts.{hvd.rank()}", "w") as file:
        json.dump(facts, file)
"""
GLOO = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "HOSTNAME"]
AWKWARD = "a b'c\"d $HOME `id` ; \\ é,=\n:"

through_ssh = pytest.mark.skipif(
    not _runner.is_mpich(), reason="only MPICH's launcher works with a loopback address as a host"
)


def facts(size):
    return [json.loads(Path(f"facts.{rank}").read_text()) for rank in range(size)]


def test_a_job_with_more_ranks_than_slots_for_them(horovodrun, monkeypatch):
    """Containers run it as root, too."""
    cores = os.sched_getaffinity(0)
    few = sorted(cores)[:2]
    stale = {"HOROVOD_RANK": "5", "HOROVOD_SIZE": "9", "OMPI_COMM_WORLD_RANK": "7"}
    env = stale | {"HVD_ALGORITHM": "ring", "NOTE": AWKWARD}
    os.sched_setaffinity(0, few)
    try:
        result = horovodrun("-np", 3, "--fusion-threshold-mb", 2, script=DESCRIBE, env=env)
    finally:
        os.sched_setaffinity(0, cores)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    for rank, found in enumerate(facts(3)):
        seen = found["env"]
        assert (found["sum"], found["mpi"]) == (6, [rank, 3])
        place = [int(seen[f"OMPI_COMM_WORLD_{fact}"]) for fact in GLOO[:4]]
        assert place == [rank, 3, rank, 3]
        assert not any(f"HOROVOD_{fact}" in seen for fact in GLOO)
        assert (seen["HVD_ALGORITHM"], seen["NOTE"]) == ("ring", AWKWARD)
        assert seen["HOROVOD_FUSION_THRESHOLD"] == str(2 << 20)
        assert set(found["cores"]) >= set(few)


def test_an_elastic_job_on_mpi_gets_gloos_variables(horovodrun):
    assert horovodrun("--min-np", 2, "--mpi", script=DESCRIBE).returncode == 0
    for rank, found in enumerate(facts(2)):
        place = [found["env"][f"HOROVOD_{fact}"] for fact in GLOO]
        assert place == [str(rank), "2", str(rank), "2", "0", "1", "localhost"]
        assert (found["sum"], found["mpi"]) == (3, [rank, 2])


def test_arguments_arrive_as_they_were_given(horovodrun, either):
    arguments = [AWKWARD, ":", "", "--mca", "a", "-n", "*", "\udcff", *["x" * 100] * 2000]
    source = "import json, sys; json.dump(sys.argv[1:], open('arguments', 'w'))"
    assert horovodrun("-np", 1, sys.executable, "-c", source, *arguments).returncode == 0
    assert json.loads(Path("arguments").read_text()) == arguments


def test_input_reaches_rank_0_and_output_is_tagged_stamped_and_filed(horovodrun, either):
    script = """
        import os, sys
        rank = os.environ["OMPI_COMM_WORLD_RANK"]
        print("out", rank, input() if rank == "0" else "-")
        print("err", rank, end="", file=sys.stderr)
    """
    flags = ("-np", 2, "--output-filename", "my logs", "-prefix-timestamp")
    process = horovodrun.start(*flags, script=script, stdin=subprocess.PIPE)
    result = horovodrun.finish(process, "typed\n")
    assert result.returncode == 0
    time = r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}"
    for rank, word in enumerate(["typed", "-"]):
        tag = rf"(?m)^{time}\[(1,)?{rank}\](<std...>:)? ?"
        assert re.search(f"{tag}out {rank} {word}$", result.stdout)
        assert re.search(f"{tag}err {rank}$", result.stderr)
        folder = Path(f"my logs/rank.{rank}")
        assert re.fullmatch(f"{time} out {rank} {word}\n", (folder / "stdout").read_text())
        assert re.fullmatch(f"{time} err {rank}", (folder / "stderr").read_text())


def test_mpi_args_reach_the_launcher_and_verbose_shows_them(horovodrun):
    words = "-x 'NOTE=a b'" if _runner.is_open_mpi() else "-genv NOTE 'a b'"
    # They also put an elastic job on MPI.
    result = horovodrun("--min-np", 1, "--verbose", f"--mpi-args={words}", "printenv", "NOTE")
    assert result.stdout.endswith("a b\n")
    assert f"{words} printenv NOTE" in result.stderr


@through_ssh
def test_unequal_hosts_through_ssh(horovodrun, fake_ssh):
    log = fake_ssh()
    Path("my key").write_text("")
    Path("hosts").write_text("127.0.0.3 slots=1\n127.0.0.2 slots=4\n")
    flags = (
        "--min-np",
        3,
        "--max-np",
        3,
        "--mpi",
        "--hostfile",
        "hosts",
        "-p",
        2222,
        "-i",
        "my key",
    )
    env = {"HVD_ALGORITHM": "ring", "HVD_COMMIT_DIR": "commits"}
    result = horovodrun(*flags, script=DESCRIBE, env=env)
    assert result.returncode == 0
    assert [" ".join(found["env"][f"HOROVOD_{f}"] for f in GLOO) for found in facts(3)] == [
        "0 3 0 1 0 2 127.0.0.3",
        "1 3 0 2 1 2 127.0.0.2",
        "2 3 1 2 0 1 127.0.0.2",
    ]
    assert {(found["sum"], found["env"]["HVD_ALGORITHM"]) for found in facts(3)} == {(6, "ring")}
    assert len(re.findall(r"-p 2222 -i \S+/identity ", log.read_text())) == 2


@through_ssh
def test_other_hosts_are_not_told_to_call_localhost(horovodrun, fake_ssh):
    log = fake_ssh()
    assert horovodrun("-np", 2, "-H", "localhost:1,127.0.0.2:1", "true").returncode == 0
    assert f"--control-port {os.uname().nodename}:" in log.read_text()


@through_ssh
def test_hosts_need_reach_no_port_but_mpis_own(horovodrun, fake_ssh):
    """A firewall may let nothing else through. Starts and failures are heard all the same."""
    fake_ssh()
    command = """
        echo ready
        until [ -e fail ] && [ $OMPI_COMM_WORLD_RANK = 1 ]; do sleep 0.02; done
        exit 3
    """
    process = horovodrun.start("-np", 2, "-H", "127.0.0.2:1,127.0.0.3:1", "sh", "-c", command)
    for _ in range(2):
        assert "ready" in process.stdout.readline()
    assert psutil.Process(process.pid).net_connections() == []
    Path("fail").touch()
    result = horovodrun.finish(process)
    assert result.returncode == 3
    assert re.match("horovodrun: rank 1 on .* status 3", result.stderr.splitlines()[-1])


@through_ssh
def test_an_ssh_that_fails_leaves_no_other_behind(horovodrun, either, fake_ssh):
    fake_ssh('[ "$host" = 127.0.0.2 ] && exit 255; exec sleep 600')
    assert horovodrun("-np", 2, "-H", "127.0.0.2:1,127.0.0.3:1", "true").returncode != 0
    assert horovodrun.leftovers() == []


@through_ssh
@pytest.mark.xdist_group("waiting")
def test_a_host_that_never_answers_is_named(horovodrun, either, fake_ssh):
    fake_ssh("exec sleep 600")
    flags = ("-np", 2, "-H", "localhost:1,127.0.0.2:1", "--start-timeout", 3)
    result = horovodrun(*flags, "sleep", 600)
    assert result.returncode == 1
    assert "127.0.0.2 did not start within 3 s" in result.stderr
