"""What only jobs without MPI have: horovodrun's own ssh, and its store."""

import json
import re
import shutil
import socket
from pathlib import Path

import psutil
import pytest

from tests.launch.test_horovodrun import AWKWARD, GLOO
from tests.launch.watching import read_until

DESCRIBE = """
    import json, os, sys, time
    import numpy as np
    import hvd

    hvd.init()
    total = hvd.allreduce(np.array([hvd.rank() + 1.0]), op=hvd.Sum).item()
    with open(f"facts.{hvd.rank()}", "w") as file:
        json.dump({"sum": total, "has_mpi": "mpi4py.MPI" in sys.modules, **os.environ}, file)
    print("ready")
    while os.path.exists("stay"):
        time.sleep(0.02)
"""


def facts(size):
    return [json.loads(Path(f"facts.{rank}").read_text()) for rank in range(size)]


def test_one_host_needs_no_mpi_and_listens_only_on_loopback(horovodrun, no_mpi):
    Path("stay").touch()
    process = horovodrun.start("-np", 2, script=DESCRIBE, env={"HOROVOD_RANK": "5"})
    assert "[1]<stdout>:ready" in read_until(process, "ready", 2)
    sockets = [s for pid in horovodrun.processes() for s in psutil.Process(pid).net_connections()]
    assert {s.laddr.ip for s in sockets} == {"127.0.0.1"}
    Path("stay").unlink()
    result = horovodrun.finish(process)
    assert (result.returncode, result.stderr) == (0, "")
    for rank, found in enumerate(facts(2)):
        place = [str(rank), "2", str(rank), "2", "0", "1", "localhost"]
        assert [found[f"HOROVOD_{fact}"] for fact in GLOO] == place
        assert [found[f"OMPI_COMM_WORLD_{fact}"] for fact in GLOO[:4]] == place[:4]
        assert (found["sum"], found["has_mpi"]) == (3, False)


def test_ssh_takes_the_folder_and_the_environment_along_in_no_command_line(horovodrun, fake_ssh):
    log = fake_ssh('cd /; exec env -i TEST_MARK="$TEST_MARK" sh -c "echo Welcome; $*"')
    Path("my key").touch(), Path("stay").touch()
    flags = ("-np", 3, "--gloo", "-H", "127.0.0.3:1,127.0.0.2:4", "-p", 2222, "-i", "my key")
    flags += ("--verbose", "--network-interface", "lo", "--mpi-args=-l")
    env = {"NOTE": AWKWARD + "\udcff", "TOKEN": "hush-hush", "CUDA_VISIBLE_DEVICES": "3"}
    process = horovodrun.start(*flags, script=DESCRIBE, env=env)
    read_until(process, "ready", 3)
    command_lines = repr(horovodrun.processes())
    Path("stay").unlink()
    result = horovodrun.finish(process)
    assert result.returncode == 0
    assert [" ".join(found[f"HOROVOD_{fact}"] for fact in GLOO) for found in facts(3)] == [
        "0 3 0 1 0 2 127.0.0.3",
        "1 3 0 2 1 2 127.0.0.2",
        "2 3 1 2 0 1 127.0.0.2",
    ]
    for found in facts(3):
        assert (found["sum"], found["NOTE"], found["HOROVOD_GLOO_IFACE"]) == (6, env["NOTE"], "lo")
        assert "CUDA_VISIBLE_DEVICES" not in found
    assert len(re.findall("BatchMode=yes -p 2222 -i .*/my key 127", log.read_text())) == 3
    assert (result.stderr.count("Welcome"), result.stderr.count("are ignored")) == (3, 1)
    for secret in ("hush-hush", json.loads(facts(1)[0]["HVD_STORE"])[0]):
        assert secret not in command_lines + log.read_text() + result.stderr


def test_a_host_gets_few_logins_at_once_however_many_ranks_it_has(horovodrun, fake_ssh):
    """By default, sshd drops some past the tenth."""
    fake_ssh(
        'touch login.$$; [ "$(ls login.* | wc -l)" -le 10 ] || exit 255\n'
        'sleep 0.3; rm login.$$; exec sh -c "$*"'
    )
    result = horovodrun("-np", 12, "--gloo", "-H", "127.0.0.2:12", "echo", "here")
    assert (result.returncode, result.stdout.count("here")) == (0, 12)


def test_a_host_that_ssh_cannot_reach_is_named(horovodrun, fake_ssh):
    fake_ssh('echo "ssh: no route to $host" >&2; exit 255')
    result = horovodrun("-np", 2, "--gloo", "-H", "localhost:1,127.0.0.2:1", "sleep", 600)
    assert result.returncode == 255
    assert re.match("ssh: no route.*\nhorovodrun: rank 1 on 127.0.0.2 was lost", result.stderr)


def test_ranks_behind_ssh_end_when_their_line_closes(horovodrun, fake_ssh):
    """As on another host, no signal of horovodrun's reaches them."""
    fake_ssh(f'exec 3<&0; {shutil.which("setsid")} sh -c "$*" <&3 & wait')
    command = ("sh", "-c", "trap '' TERM HUP; echo ready; sleep 600")
    process = horovodrun.start("-np", 2, "--gloo", "-H", "127.0.0.2:2", *command)
    read_until(process, "ready", 2)
    process.kill()
    assert horovodrun.leftovers() == []


@pytest.mark.xdist_group("waiting")
def test_a_silent_host_ends_the_job(horovodrun, fake_ssh):
    fake_ssh()
    flags = ("-np", 1, "--gloo", "-H", "127.0.0.2:1", "--gloo-timeout-seconds", 1)
    result = horovodrun(*flags, "sh", "-c", "sleep 0.2; kill -STOP $PPID; sleep 600")
    assert result.returncode == 1
    assert "nothing was heard from 127.0.0.2 for 1 s" in result.stderr


def test_ranks_outside_the_comm_need_not_call_init(horovodrun):
    script = """
        import os, time
        if os.environ["HOROVOD_RANK"] == "0":
            import hvd
            hvd.init([0])
            time.sleep(0.5)
    """
    assert horovodrun("-np", 2, "--gloo", script=script).returncode == 0


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="needs IPv6")
def test_this_host_is_known_by_its_ipv6_address(horovodrun, fake_ssh):
    log = fake_ssh()
    result = horovodrun("-np", 1, "--gloo", "-H", "[::1]:1", "printenv", "HOROVOD_HOSTNAME")
    assert (result.stdout, log.exists()) == ("[0]<stdout>:::1\n", False)
