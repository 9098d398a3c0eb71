"""Two hosts that are network namespaces, joined by two links, with no route out."""

import contextlib
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.xdist_group("waiting")

# Prints the address that the rank listens on.
SOURCE = """
    import sys, psutil, hvd
    hvd.init()
    print(*(each.laddr.ip for each in psutil.Process().net_connections() if not each.raddr))
    sys.stdin.readline()
    print(hvd.allreduce(1, op=hvd.Sum))
    """


@pytest.fixture
def hosts():
    """For each, the words that run a command there. Both have a docker0 that leads nowhere."""
    if not shutil.which("ip") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("it needs iproute2, and leave to make namespaces")
    with contextlib.ExitStack() as cleanup:

        def host(*maker):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = subprocess.Popen([*maker, "sh", "-c", "echo; exec cat"], **pipes)
            cleanup.enter_context(holder).stdout.readline()
            return ["nsenter", f"--target={holder.pid}", "-U", "-n", "--preserve-credentials"]

        first = host("unshare", "-rn")
        second = host(*first, "unshare", "-n")
        pid = second[1].partition("=")[2]
        ip(
            first,
            *(f"link add {name} type veth peer {name} netns {pid}" for name in ("four", "six")),
        )
        for number, each in enumerate([first, second], 1):
            ip(
                each,
                "link add docker0 type veth peer unused",
                "address add 172.17.0.1/16 dev docker0",
                f"address add 10.0.0.{number}/24 dev four",
                f"address add fd00::{number}/64 dev six nodad",
                *(f"link set {name} up" for name in ("lo", "docker0", "unused", "four", "six")),
            )
        yield first, second


def ip(host, *commands):
    subprocess.run([*host, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def start(ranks, hosts, env, first_env=None):
    envs = [env | (first_env or {}), env]
    return [ranks.start(r, 2, SOURCE, envs[r] | {"HVD_HOST": r}, hosts[r]) for r in range(2)]


@pytest.mark.parametrize(
    ("env", "prefix"),
    [
        ({"MASTER_ADDR": "10.0.0.1"}, "10.0.0."),
        ({"MASTER_ADDR": "fd00::1"}, "fd00::"),
        ({"MASTER_ADDR": "10.0.0.1", "GLOO_SOCKET_IFNAME": "absent,six"}, "fd00::"),
        ({"MASTER_ADDR": "fd00::1", "HOROVOD_GLOO_IFACE": "four"}, "10.0.0."),
    ],
)
def test_ranks_listen_where_their_peers_can_reach_them(ranks, hosts, env, prefix):
    assert ranks.finish(start(ranks, hosts, env)) == [(0, f"{prefix}{n}\n2\n") for n in (1, 2)]


@pytest.mark.parametrize("own_name", ["127.0.1.1", "localhost", "172.17.0.1"])
def test_rank_0_may_know_its_host_by_an_address_that_others_cannot_use(ranks, hosts, own_name):
    job = start(
        ranks,
        hosts,
        {"MASTER_ADDR": "10.0.0.1"},
        {"MASTER_ADDR": own_name, "KUBERNETES_SERVICE_HOST": "-"},
    )
    assert ranks.finish(job) == [(0, f"10.0.0.{n}\n2\n") for n in (1, 2)]


def test_an_interface_that_is_not_there_is_named(ranks, hosts):
    job = start(ranks, hosts, {"MASTER_ADDR": "10.0.0.1"}, {"HOROVOD_GLOO_IFACE": "ib0"})
    ((_, output),) = ranks.finish(job[:1])
    assert "has no address on ib0. Name one of [" in output


def test_a_host_that_falls_silent_is_lost(ranks, hosts):
    job = start(ranks, hosts, {"MASTER_ADDR": "10.0.0.1", "HOROVOD_GLOO_TIMEOUT_SECONDS": 1})
    assert all(rank.stdout.readline() for rank in job)
    ip(hosts[1], "link set four down")
    for peer, (_, output) in zip((1, 0), ranks.finish(job), strict=True):
        assert f"rank {peer} at 10.0.0.{peer + 1} was lost: its host does not answer" in output
