"""init, shutdown, and a clean exit."""

import os
import time

import pytest

import hvd


def test_placement_queries(on_ranks, transport):
    def body():
        assert hvd.mpi_threads_supported() == hvd._runtime.mpi_enabled() == (transport == "mpi")
        assert hvd._runtime.gloo_enabled() == (transport == "tcp")
        assert not hvd.is_homogeneous()
        return hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()

    assert on_ranks(4, body, hosts="abbb") == [
        (0, 1, 0, 2),
        (0, 3, 1, 2),
        (1, 3, 0, 1),
        (2, 3, 0, 1),
    ]


def test_init_on_part_of_the_world(on_ranks):
    def body():
        from mpi4py import MPI

        world_rank = hvd.rank()
        hvd.shutdown()
        hvd.shutdown()
        half = MPI.COMM_WORLD.Split(world_rank % 2)
        hvd.init(comm=half)
        assert hvd.global_process_set.mpi_comm is half
        assert hvd.allgather_object(world_rank) == [world_rank % 2, world_rank % 2 + 2]
        hvd.shutdown()

        for _ in range(2):
            if world_rank == 1:
                with pytest.raises(ValueError, match=r"rank 1: it is not in comm=\[3, 0, 2\]"):
                    hvd.init(comm=[3, 0, 2])
            members = [1] if world_rank == 1 else [3, 0, 2]
            hvd.init(comm=members)
            assert hvd.allgather_object(world_rank) == members
            hvd.shutdown()

    on_ranks(4, body)


@pytest.mark.mpi
def test_process_sets_given_to_init(on_ranks):
    def body():
        from mpi4py import MPI

        rank = hvd.rank()
        hvd.shutdown()
        listed = hvd.ProcessSet([0, 1])
        split = hvd.ProcessSet(MPI.COMM_WORLD.Split(rank % 2))
        hvd.init(comm=MPI.COMM_WORLD, process_sets=[listed, split])
        assert (split.process_set_id, split.ranks) == (1 + rank % 2, [rank % 2, rank % 2 + 2])
        assert listed.process_set_id == 3
        assert hvd.allreduce(rank, op=hvd.Sum, process_set=split) == sum(split.ranks)

        again = hvd.ProcessSet([1, 0])
        hvd.init(process_sets=[again])
        assert again.process_set_id == 3
        with pytest.raises(ValueError, match="listed twice"):
            hvd.init(process_sets=[hvd.ProcessSet([2, 3]), hvd.ProcessSet([2, 3])])
        with pytest.raises(ValueError, match="same process sets"):
            hvd.init(process_sets=[hvd.ProcessSet([rank])])
        assert hvd.is_initialized()
        hvd.shutdown()

    on_ranks(4, body)


def test_settings_that_differ_between_ranks_are_refused(on_ranks):
    def body():
        rank = hvd.rank()
        hvd.shutdown()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HVD_ALGORITHM", ("auto", "ring")[rank])
            with pytest.raises(
                ValueError, match="HVD_ALGORITHM is auto on rank 0 and ring on rank 1"
            ):
                hvd.init()

    on_ranks(2, body)


@pytest.mark.mpi
def test_importing_starts_nothing_and_one_process_needs_no_mpi(launch):
    source = """
        import sys, hvd
        assert not {"mpi4py.MPI", "torch", "tensorflow"} & set(sys.modules)
        hvd.init()
        print(hvd.size(), hvd.allreduce(3.0, postscale_factor=2), hvd.mpi_threads_supported())
        """
    no_mpi = {"MPI4PY_LIBMPI": "/nonexistent/libmpi.so"}
    assert launch(None, source).stdout == "1 6.0 True\n"
    assert launch(None, source, env=no_mpi).stdout == "1 6.0 False\n"
    launched = launch(None, source, env=no_mpi | {"PMI_SIZE": 2})
    assert "started 2 ranks (PMI_SIZE), but no MPI library" in launched.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "hvd.allreduce_async(1.0, name=str(hvd.rank()))",
        "hvd.shutdown(); MPI.COMM_WORLD.Barrier(); hvd.init(); hvd.barrier()",
        "MPI.Finalize()",
    ],
    ids=["pending", "again", "finalized"],
)
@pytest.mark.parametrize("start", ["hvd.init()", "pass"], ids=["hvd_first", "mpi4py_first"])
def test_a_clean_exit_is_silent(launch, start, ending):
    source = f"import hvd; {start}; from mpi4py import MPI; hvd.init(); hvd.barrier(); {ending}"
    result = launch(2, source)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_too_little_shared_memory_falls_back_to_mpi_with_one_warning(launch, tmp_path):
    (tmp_path / "shm").mkdir()
    result = launch(
        3,
        """
        import resource, numpy as np, hvd
        from mpi4py import MPI
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))  # room for one rank's part
        hvd.init()
        assert hvd.local_size() == 3
        pair = hvd.add_process_set([0, 1])
        assert (hvd.allreduce(np.ones(100_000), op=hvd.Sum) == 3).all()
        """,
        env={"HVD_SHM_DIR": tmp_path / "shm"},
    )
    assert result.returncode == 0
    assert result.stderr.count("has no shared memory") == 1
    assert not os.listdir(tmp_path / "shm")


@pytest.mark.mpi
def test_goodbyes_arrive_over_a_network(launch):
    """MPICH, told that no rank is local, takes the path that it does between hosts."""
    source = "import time, hvd; hvd.init(); hvd.barrier(); time.sleep(hvd.rank() / 4)"
    assert launch(3, source, env={"MPIR_CVAR_NOLOCAL": 1}).returncode == 0


def test_nothing_unfinished_reaches_a_later_world(on_ranks):
    def body():
        from mpi4py import MPI

        if hvd.rank() == 0:
            handle = hvd.allreduce_async(1000, op=hvd.Sum)
            time.sleep(0.1)  # for it to be sent
        MPI.COMM_WORLD.Barrier()
        hvd.shutdown()
        if MPI.COMM_WORLD.rank == 0:
            with pytest.raises(hvd.HorovodInternalError, match="shut down"):
                hvd.synchronize(handle)
        for _ in range(4):
            hvd.init()
            assert hvd.allreduce(1, op=hvd.Sum) == 2
            hvd.shutdown()

    on_ranks(2, body, hosts="ab")


def test_without_its_core_the_package_does_not_import(launch):
    source = """
        import sys
        sys.modules["hvd._core"] = None
        try:
            import horovod.torch
        except ImportError:
            print("horovod.torch" in sys.modules)
        """
    assert launch(None, source).stdout == "False\n"


def test_a_daemon_thread_may_be_waiting_at_the_exit(launch):
    source = """
        import threading, time, hvd
        hvd.init()
        wait = lambda: hvd.allreduce(1.0, name=f"only on rank {hvd.rank()}")
        threading.Thread(target=wait, daemon=True).start()
        time.sleep(0.2)
    """
    assert launch(2, source).returncode == 0


@pytest.mark.parametrize(("setting", "probes"), [("auto", 1), ("off", 0)])
def test_init_looks_for_the_cuda_driver_unless_gpus_are_off(launch, setting, probes):
    source = """
        from unittest import mock
        import hvd
        with mock.patch("hvd._arrays.gpu._driver_version", return_value=None) as look:
            hvd.init()
        print(look.call_count)
    """
    assert launch(None, source, env={"HVD_GPU": setting}).stdout.split() == [str(probes)]


def test_join_loads_no_front_end(launch):
    script = """
        import sys, torch, hvd
        hvd.init()
        hvd.join()
        assert "hvd.torch" not in sys.modules
    """
    assert launch(1, script).returncode == 0
