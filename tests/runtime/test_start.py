"""Starts that cannot go well: a rank is late, or the launcher is not this process's."""

import pytest

import hvd
from tests.harness import mpi


@pytest.mark.mpi
def test_a_listed_rank_that_is_late_is_reported_and_may_come_after_all(on_ranks):
    def body():
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        hvd.shutdown()
        world.Set_errhandler(MPI.ERRORS_ARE_FATAL)  # as some programs do
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", "0.3")
            patch.setenv("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "0.3")
            if world.rank != 1:
                with pytest.raises(hvd.HorovodInternalError, match=r"comm=\[2, 1, 0\] has not"):
                    hvd.init(comm=[2, 1, 0])
        world.Barrier()
        assert not world.Iprobe()  # which the program's own receives would have taken
        hvd.init(comm=[2, 1, 0])
        assert world.Get_errhandler() == MPI.ERRORS_ARE_FATAL
        world.Set_errhandler(MPI.ERRORS_RETURN)
        ranks = hvd.allgather_object(world.rank)
        hvd.shutdown()
        return ranks

    assert on_ranks(3, body) == [[2, 1, 0]] * 3


@pytest.mark.mpi
def test_the_wait_for_mpi_to_start_is_reported(launch):
    source = """
        import os, pathlib, sys, time, hvd
        from hvd._bootstrap import arrivals
        from hvd._common import launchers
        arrivals._SLOW_START_SECONDS = 0
        log = pathlib.Path("log")
        if launchers.rank_and_size(*launchers.ALL)[0] == 0:
            sys.stderr = log.open("w")
        else:
            while not (log.exists() and "rank 0: Stalled" in log.read_text()):
                time.sleep(0.05)
        hvd.init()
        """
    assert launch(2, source, env={"HOROVOD_STALL_CHECK_TIME_SECONDS": 0.2}).returncode == 0


def test_a_child_of_a_rank_is_refused_unless_it_launches_a_job(launch):
    source = """
        import subprocess, sys, hvd
        hvd.init()
        child = [sys.executable, "-c", "import hvd; hvd.init(); print('job of', hvd.size())"]
        if hvd.rank() == 0:
            assert subprocess.run(child).returncode == 1
            subprocess.run([sys.executable, "-m", "hvd.launch", "-np", "1", *child], check=True)
        hvd.barrier()
        """
    result = launch(2, source)
    assert (result.returncode, result.stdout.count("job of 1")) == (0, 1)
    assert "RuntimeError: init: this process is a child of a rank" in result.stderr


@pytest.mark.mpi
def test_ranks_that_have_no_way_to_meet_are_refused(launch):
    result = launch(None, "import hvd; hvd.init()", env={"RANK": 1, "WORLD_SIZE": 2})
    assert "2 ranks (WORLD_SIZE), but they cannot meet. Set MASTER_ADDR" in result.stderr


@pytest.mark.mpi
def test_mpich_names_open_mpis_launcher_and_runs_under_its_own_within_pmix(launch):
    if "HYDRA build" not in mpi.run([mpi.python_on(1)[0], "--version"]).stdout:
        pytest.skip("it needs MPICH")
    env = {"PMIX_NAMESPACE": "job", "PMIX_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2}
    result = launch(None, "import hvd; hvd.init()", env=env)
    assert "init: Open MPI's mpirun started this process" in result.stderr
    outer_step = {"PMIX_NAMESPACE": "job", "PMIX_RANK": 0}
    assert launch(2, "import hvd; hvd.init(); hvd.barrier()", env=outer_step).returncode == 0


@pytest.mark.mpi
def test_without_threads_mpi_still_lets_them_take_turns_and_errors_are_raised(launch):
    source = """
        import hvd, pytest
        hvd.init()
        from mpi4py import MPI
        assert MPI.Query_thread() == MPI.THREAD_SERIALIZED
        with pytest.raises(MPI.Exception):
            MPI.COMM_WORLD.send(0, dest=5)
        """
    assert launch(None, source, env={"HOROVOD_MPI_THREADS_DISABLE": 1}).returncode == 0
