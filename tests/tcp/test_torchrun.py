"""torchrun, and launchers that only set its variables."""

import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest

from hvd._common import launchers
from tests.harness import mpi

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def test_two_agents_form_one_job_again_after_a_restart(tmp_path, port):
    """Each agent counts only its own restarts, and the store keeps the first attempt's keys."""
    source = """
        import os, pathlib, hvd
        hvd.init()
        stated = [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        assert stated == [hvd.rank(), hvd.local_rank(), hvd.local_size()]
        is_second = hvd.broadcast_object(pathlib.Path("failed").exists())
        if not is_second and hvd.rank() == 2:
            pathlib.Path("failed").touch()
            raise KeyError("the first attempt")
        pathlib.Path(f"sum-{hvd.rank()}").write_text(str(hvd.allreduce(hvd.rank(), op=hvd.Sum)))
        """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    flags = f"--nnodes 2 --max-restarts 3 --master-addr 127.0.0.1 --master-port {port}".split()
    agents = [
        subprocess.Popen(
            [*TORCHRUN, *flags, f"--node-rank={node}", f"--nproc-per-node={2 - node}", "script.py"],
            env=mpi.environment(),
            cwd=tmp_path,
        )
        for node in range(2)
    ]
    try:
        assert [agent.wait(150) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            mpi.end(agent)
    assert [(tmp_path / f"sum-{rank}").read_text() for rank in range(3)] == ["3"] * 3


def test_the_benchmark_runs_under_torchrun(port):
    flags = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    result = mpi.run([*TORCHRUN, *flags, "-m", "hvd.bench", "-b", "1K", "-e", "1K"])
    assert result.returncode == 0, result.stderr
    assert "2 ranks on 1 host(s), TCP" in result.stdout


def test_the_port_serves_torchs_own_group_before_and_after(ranks):
    source = """
        import torch, torch.distributed as dist, horovod.torch as hvd
        hvd.init()
        dist.init_process_group("gloo")
        hvd.shutdown(), hvd.init()
        x = hvd.allreduce(torch.ones(1), op=hvd.Sum)
        dist.all_reduce(x)
        print(x.item())
        dist.destroy_process_group()
        """
    outcomes = ranks("aa", source, {"GLOO_SOCKET_IFNAME": "lo"})
    assert [(status, text.split()[-1]) for status, text in outcomes] == [(0, "4.0")] * 2


def test_rank_0_may_start_last_and_is_reported_meanwhile(ranks):
    source = "import hvd; hvd.init(); print(hvd.allreduce(1, op=hvd.Sum))"
    early = ranks.start(1, 2, source, {"HOROVOD_STALL_CHECK_TIME_SECONDS": 1})
    assert early.stdout.readline().startswith("[hvd] rank 1: Stalled for 1 s in init, which rank 0")
    outcomes = ranks.finish([ranks.start(0, 2, source), early])
    assert [(status, text.split()[-1]) for status, text in outcomes] == [(0, "2")] * 2


def test_a_rank_may_be_restarted_while_the_job_forms(ranks):
    source = "import hvd; hvd.init(); print(hvd.allreduce(1, op=hvd.Sum))"
    first, doomed = (
        ranks.start(r, 3, source, {"HOROVOD_STALL_CHECK_TIME_SECONDS": 1}) for r in (0, 1)
    )
    while "which rank 2" not in first.stdout.readline():
        assert first.poll() is None
    doomed.kill()
    outcomes = ranks.finish([first, ranks.start(1, 3, source), ranks.start(2, 3, source)])
    assert [(status, text.split()[-1]) for status, text in outcomes] == [(0, "3")] * 3


def test_a_forked_worker_that_finishes_early_is_not_lost(ranks):
    source = """
        import multiprocessing, os, time, hvd

        def work(rank):
            os.environ["RANK"] = str(rank)
            hvd.init()
            pair = hvd.add_process_set([1, 2])
            if rank:
                time.sleep(rank / 2)
                hvd.barrier(pair)

        fork = multiprocessing.get_context("fork")
        workers = [fork.Process(target=work, args=(rank,)) for rank in range(3)]
        [worker.start() for worker in workers]
        print([worker.join() or worker.exitcode for worker in workers])
        """
    assert ranks.finish([ranks.start(0, 3, source)]) == [(0, "[0, 0, 0]\n")]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, True),
        ({"PMI_FD": "3", "PMI_SIZE": "4"}, False),
        ({"PMIX_NAMESPACE": "job"}, False),
        ({"PMIX_NAMESPACE": "job", "SLURM_STEP_NUM_TASKS": "4"}, False),
        ({"PMIX_NAMESPACE": "job", "SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}, True),
    ],
)
def test_the_innermost_launcher_decides(env, expected):
    place = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}
    with mock.patch.dict(os.environ, place | env, clear=True):
        assert launchers.is_under_torchrun() == expected


@pytest.mark.parametrize(
    ("env", "comm", "message"),
    [
        ({"RANK": 2}, None, "RANK='2' is not valid. Set it to a number from 0 to 1"),
        ({"MASTER_PORT": "http"}, None, "MASTER_PORT='http' is not valid"),
        ({}, [0], "comm=[0] needs a launcher with a store of its own"),
    ],
)
def test_a_start_that_cannot_work_is_refused(ranks, env, comm, message):
    ((_, output),) = ranks.finish([ranks.start(0, 2, f"import hvd; hvd.init({comm})", env)])
    assert message in output


def test_a_port_in_use_is_named(ranks, port):
    source = f"import socket, hvd; held = socket.create_server(('127.0.0.1', {port})); hvd.init()"
    ((_, output),) = ranks.finish([ranks.start(0, 2, source)])
    assert f"cannot listen on MASTER_PORT={port} (Address already in use" in output


def test_an_mpi_launcher_wins_over_variables_that_it_inherited(launch):
    env = {"RANK": 0, "WORLD_SIZE": 5, "MASTER_ADDR": "localhost", "MASTER_PORT": 1}
    source = "import hvd; hvd.init(); assert hvd._runtime.mpi_enabled() and hvd.size() == 2"
    assert launch(2, source, env=env).returncode == 0
