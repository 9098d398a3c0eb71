"""Each way to start a group, beside `hvd.init()`, and again after a destroy."""

import socket
import sys
import textwrap

import pytest

from tests.harness import mpi

BOTH = pytest.mark.parametrize("transport", ["mpi", "tcp"], indirect=True)
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}

PRELUDE = """
    import datetime, os, sys, torch, torch.distributed as dist

    def total(group=None):
        x = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(x, group=group)
        return x.item()

    def failure(call, *args, **options):
        try:
            call(*args, **options)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    """


def script(source):
    return textwrap.dedent(PRELUDE) + textwrap.dedent(source)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@BOTH
def test_the_launchers_ranks_form_groups_beside_init(launch, transport):
    source = """
        import time, psutil, hvd
        from hvd._bootstrap import innermost
        from hvd._c10d import start

        def begin():
            dist.init_process_group("hvd", init_method="hvd://")

        assert "world_size is 5, but by the launcher it is 3" in failure(
            dist.init_process_group, "hvd", init_method="hvd://", world_size=5
        )
        begin()
        assert type(start._default.bootstrap).__name__.lower() == sys.argv[1] + "bootstrap"
        rank = dist.get_rank()
        assert (total(), hvd.is_initialized()) == (6, False)
        port = innermost(dist.distributed_c10d._get_default_store()).port
        listening = {c.laddr for c in psutil.Process().net_connections() if not c.raddr}
        assert [ip for ip, each in listening if each == port] == ["127.0.0.1"] * (rank == 0)
        assert total(dist.new_group(backend="gloo")) == 6  # through the store

        hvd.init()
        assert (hvd.rank(), hvd.allreduce(1, op=hvd.Sum), total()) == (rank, 3, 6)
        pair = dist.new_group([0, 2])
        if rank != 1:
            assert total(pair) == 4
            dist.destroy_process_group(pair)
        hvd.shutdown()
        assert total() == 6

        hvd.init()
        dist.destroy_process_group()
        assert hvd.allreduce(1, op=hvd.Sum) == 3
        begin()
        assert (total(), hvd.allreduce(1, op=hvd.Sum)) == (6, 3)
        dist.destroy_process_group()

        dist.init_process_group("gloo", init_method="hvd://")
        gloo = dist.group.WORLD  # torch 2.7's can hang if it is freed just after a call
        ours = dist.new_group([1, 2], backend="hvd")
        assert total() == 6 and (rank == 0 or (ours.name(), total(ours)) == ("hvd", 5))
        dist.destroy_process_group()
        time.sleep(0.5)  # Gloo's thread aborts the process if it asks for the GIL as Python ends
        print("done")
        """
    result = launch(3, script(source), transport, env=ON_LOOPBACK)
    assert (result.returncode, result.stdout.count("done")) == (0, 3)


def test_spawned_ranks_meet_in_any_store(launch, port):
    source = """
        def main(rank, port):
            os.environ |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            kept = dist.FileStore("kept", 2)
            for how in (
                dict(init_method=f"file://{os.getcwd()}/store"),
                dict(store=kept),
                dict(store=kept),  # which has the keys of the last group
                dict(),
            ):
                dist.init_process_group("hvd", rank=rank, world_size=2, **how)
                assert total() == total(dist.new_group([0, 1])) == 3
                dist.destroy_process_group()

            os.environ["HVD_SECRET"] = f"not that of rank {1 - rank}"
            soon = datetime.timedelta(seconds=0.2)
            how = dict(store=kept, rank=rank, world_size=2, timeout=soon)
            print(failure(dist.init_process_group, "hvd", **how))

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, (sys.argv[1],), 2)
        """
    result = launch(None, script(source), port)
    assert result.returncode == 0
    for rank in range(2):
        assert f"StallError: init on rank {rank}: " in result.stdout
        assert f"which rank {1 - rank} of a job" in result.stdout


def test_torchruns_ranks_meet_again_after_a_restart(tmp_path, port):
    source = """
        import hvd
        dist.init_process_group("hvd")
        hvd.init()
        assert total() == hvd.allreduce(hvd.rank() + 1, op=hvd.Sum) == 3
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            assert dist.get_rank() == 0, "the first attempt"
            total()
        print("done")
        """
    (tmp_path / "script.py").write_text(script(source))
    flags = f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), "script.py"]
    result = mpi.run(command, cwd=tmp_path)
    assert (result.returncode, result.stdout.count("done")) == (0, 2), result.stderr


@BOTH
def test_a_destroyed_group_leaves_nothing_behind(launch):
    source = """
        import gc
        from hvd._runtime import separate
        separate._PATIENCE_SECONDS = 60  # however slow the other rank is

        def held():
            gc.collect()
            maps = open("/proc/self/maps").readlines()
            shared = sum(line.split()[1].endswith("s") for line in maps)
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), shared

        def use(group):
            work = dist.all_reduce(torch.ones(1 << 18), group=group, async_op=True)
            work.get_future().wait()

        def assert_level(counts):
            for each in zip(*counts):
                assert min(each[-3:]) <= max(each[:3]), counts

        after_worlds = []
        for _ in range(8):
            dist.init_process_group("hvd", init_method="hvd://")
            use(None)
            use(dist.new_group([0, 1]))
            dist.destroy_process_group()
            after_worlds.append(held())
        assert_level(after_worlds)

        dist.init_process_group("hvd", init_method="hvd://")
        after_groups = []
        for _ in range(8):
            use(group := dist.new_group([0, 1]))
            dist.destroy_process_group(group)
            after_groups.append(held())
        assert_level(after_groups)
        """
    assert launch(2, script(source)).returncode == 0


@BOTH
def test_a_rank_may_end_first_and_need_not_destroy(launch):
    source = """
        dist.init_process_group("hvd", init_method="hvd://")
        group, x = dist.new_group([0, 1]), torch.full((1 << 20,), dist.get_rank() + 1.0)
        if dist.get_rank() == 1:  # torch's own store, on rank 0, could not be freed in a child
            if os.fork() == 0:
                dist.destroy_process_group()
                text = failure(dist.init_process_group, "hvd", init_method="hvd://")
                os._exit("was forked from a rank" not in text)
            assert os.wait()[1] == 0
        work = dist.broadcast(x, 0, group=group, async_op=True)
        work.get_future().wait()
        if dist.get_rank() == 1:
            print(x.mean().item(), failure(total))
            dist.irecv(x, 0, group=group).get_future()
        """
    result = launch(2, script(source))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("1.0 PeerLostError")


def test_the_exit_waits_for_a_futures_callback(launch):
    source = """
        import threading, time
        is_running = threading.Event()

        def slowly(_):
            is_running.set()
            time.sleep(0.2)
            print("called back")

        dist.init_process_group("hvd", init_method="hvd://")
        if dist.get_rank() == 0:
            dist.irecv(torch.ones(1), 1).get_future().then(slowly)
        dist.barrier()
        if dist.get_rank() == 0:
            is_running.wait()
        else:
            dist.send(torch.ones(1), 0)
        """
    result = launch(2, script(source))
    assert (result.returncode, result.stdout, result.stderr) == (0, "called back\n", "")


@BOTH
def test_a_rank_that_fails_does_not_wait_for_the_others(launch):
    source = f"""
        dist.init_process_group("hvd", init_method="hvd://")
        if dist.get_rank() == 1:
            dist.all_reduce(torch.ones(1), async_op=True).get_future()
            sys.exit(3)
        {mpi.FOREVER}
        """
    assert launch(2, script(source)).returncode != 0


def test_a_script_may_finalise_mpi_before_it_destroys(launch):
    source = """
        dist.init_process_group("hvd", init_method="hvd://")
        assert total(dist.new_group([0, 1])) == 3
        from mpi4py import MPI
        MPI.Finalize()
        dist.destroy_process_group()
        """
    result = launch(2, script(source))
    assert (result.returncode, result.stderr) == (0, "")
