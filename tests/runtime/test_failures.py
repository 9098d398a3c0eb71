"""A rank that fails, leaves or is interrupted. benchmarks/failures.py times the endings."""

import json
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

import hvd
from tests.harness import mpi
from tests.harness.mpi import FOREVER

# Has each rank note what must be gone when the job is: its shared memory.
NOTE_TRACES = "print(*open('/proc/self/maps'), file=open(f'traces-{hvd.rank()}', 'w'))"


def assert_nothing_is_left(folder):
    def running():
        for directory in Path("/proc").glob("[0-9]*"):
            try:
                if str(folder).encode() in (directory / "cmdline").read_bytes():
                    return True
            except OSError:
                continue
        return False

    deadline = time.monotonic() + 30
    while running():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    maps = "".join(path.read_text() for path in folder.glob("traces-*"))
    mapped = set(re.findall(r"/dev/shm/\S+", maps))
    assert mapped
    assert not [path for path in mapped if Path(path).exists()]


@pytest.mark.parametrize("first_import", ["hvd", "mpi4py.MPI"])
@pytest.mark.parametrize("others", [FOREVER, "hvd.barrier()"], ids=["busy", "waiting"])
def test_an_uncaught_exception_ends_the_job(launch, tmp_path, first_import, others):
    result = launch(
        2,
        f"""
        import {first_import}, hvd
        hvd.init()
        if hvd.rank() == 1:
            log = open("log", "w")
            log.write("buffered")
            raise KeyError("the first cause")
        {others}
        """,
    )
    assert result.returncode != 0
    assert "KeyError: 'the first cause'" in result.stderr
    assert "HorovodInternalError" not in result.stderr
    assert (tmp_path / "log").read_text() == "buffered"


def test_a_failure_ends_the_job_despite_a_thread_that_never_ends(launch):
    source = f"""
        import threading, hvd
        hvd.init()
        threading.Thread(target=lambda: {FOREVER}).start()
        assert hvd.rank() == 0
        """
    assert launch(2, source).returncode != 0


@pytest.mark.parametrize(
    ("first_import", "ending", "status"),
    [
        ("hvd", "raise SystemExit(3)", 3),
        ("mpi4py.MPI", "sys.exit(3)", 3),
        ("mpi4py.MPI", "exit('no data')", 1),
        ("hvd", "os._exit(3)", None),
        ("hvd", "ctypes.string_at(0)", None),
        ("hvd", "os.kill(os.getpid(), 9)", None),
    ],
)
def test_a_failed_rank_ends_the_job_and_leaves_nothing(
    launch, transport, tmp_path, first_import, ending, status
):
    if transport == "tcp" and first_import != "hvd":
        pytest.skip("each rank would start an MPI of its own, which hvd does not look after")
    result = launch(
        3,
        f"""
        import ctypes, os, sys, {first_import}, hvd
        hvd.init()
        {NOTE_TRACES}
        hvd.barrier()
        if hvd.rank() == 1:
            {ending}
        hvd.barrier() if hvd.rank() else {FOREVER}
        """,
    )
    assert result.returncode == status if status else result.returncode != 0
    assert "HorovodInternalError" not in result.stderr
    assert_nothing_is_left(tmp_path)


@pytest.mark.mpi
def test_python_still_drops_an_uncaught_sys_exit_before_it_runs_exit_handlers(launch):
    """hvd/_bootstrap/abort.py learns the status then: mpi4py's handler waits for all ranks."""
    source = """
        import atexit, sys, mpi4py.MPI, hvd
        hvd.init()
        if hvd.rank() == 1:
            hvd._core.abort_after = lambda grace, status: print("abort with", status, flush=True)
            atexit.register(print, "exit handlers", flush=True)
            sys.exit(3)
        """
    assert launch(2, source).stdout.startswith("abort with 3\nexit handlers\n")


def test_an_exit_that_is_caught_or_in_a_thread_ends_nothing(launch):
    source = """
        import sys, threading, mpi4py.MPI, hvd
        hvd.init()
        for keep in (False, True):
            try:
                sys.exit(3)
            except SystemExit as error:
                assert error.code == 3
                kept = keep and error
        thread = threading.Thread(target=sys.exit, args=(3,))
        thread.start(), thread.join()
        sys.exit(0)
        """
    assert launch(2, source).returncode == 0


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.own_job
def test_a_signal_ends_the_job_and_the_timeline_loads(tmp_path, name):
    script = tmp_path / "script.py"
    script.write_text(
        f"import numpy, hvd; hvd.init(); {NOTE_TRACES}\n"
        "hvd.allreduce(1.0, name='first'); hvd.rank() or print('running', flush=True)\n"
        "while True: hvd.allreduce(numpy.ones(1 << 20), name='x' if hvd.rank() else 'y')"
    )
    with subprocess.Popen(
        [*mpi.python_on(2), script],
        env=mpi.environment({"HOROVOD_TIMELINE": "timeline.json", "MPIEXEC_TIMEOUT": 300}),
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    ) as job:
        try:
            assert job.stdout.readline() == b"running\n"
            job.send_signal(getattr(signal, name))
            job.communicate(timeout=60)
        finally:
            mpi.end(job)
    assert "allreduce.first" in str(json.loads((tmp_path / "timeline.json").read_text()))
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize("hosts", ["aaa", "abc"])
def test_a_rank_that_leaves_fails_only_later_work_in_its_own_sets(on_ranks, hosts):
    def body():
        import numpy as np
        from mpi4py import MPI

        pair = hvd.add_process_set([0, 1])
        assert hvd.allreduce(np.ones(100_000), op=hvd.Sum)[-1] == 3
        if hvd.rank() != 2:
            handles = [hvd.allreduce_async(np.ones(1000), name=f"{i:0100}") for i in range(2000)]
        MPI.COMM_WORLD.Barrier()
        if hvd.rank() != 2:
            for call in (lambda: hvd.synchronize(handles[-1]), hvd.barrier):
                with pytest.raises(hvd.HorovodInternalError, match="shut down on rank 2"):
                    call()
            assert hvd.allreduce(1, op=hvd.Sum, process_set=pair) == 2
        hvd.shutdown()

    on_ranks(3, body, hosts=hosts)


def test_a_rank_that_exits_early_is_named(launch):
    result = launch(2, "import hvd; hvd.init(); hvd.rank() or hvd.allreduce(1.0, name='late')")
    assert result.returncode != 0
    assert "allreduce.late failed on rank 0: Horovod has been shut down on rank 1" in result.stderr


def test_a_forked_child_cannot_disturb_its_parent(launch):
    result = launch(
        2,
        """
        import os, sys, hvd
        hvd.init()
        rank, handle = hvd.rank(), hvd.allreduce_async(1, op=hvd.Sum)
        if os.fork() == 0:
            assert hvd.rank() == rank
            try:
                hvd.shutdown(), hvd.init()
            except hvd.HorovodInternalError as error:
                sys.exit(7 if "forked" in str(error) else 1)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        if os.fork() == 0:
            try:
                hvd.barrier()
            except hvd.HorovodInternalError as error:
                sys.exit(7 if "forked" in str(error) else 1)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        assert hvd.synchronize(handle) == hvd.allreduce(1, op=hvd.Sum) == 2
        """,
    )
    assert result.returncode == 0


def test_ctrl_c_interrupts_a_transfer_that_is_moving(launch):
    source = """
        import signal, numpy, hvd
        hvd.init()
        tensor = numpy.zeros(1 << 29, "float32")
        tensor[-1] = 1
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        hvd.barrier()
        signal.alarm(1 - hvd.rank())
        try:
            hvd.allreduce_(tensor, op=hvd.Sum)
        except (KeyboardInterrupt, hvd.HorovodInternalError) as error:
            print(f"{hvd.rank()} {type(error).__name__} {tensor[-1]}; ", end="")  # one write
        """
    result = launch(2, source, env={"HVD_ALGORITHM": "ring", "HVD_SEGMENT_BYTES": 64})
    assert "0 KeyboardInterrupt 1.0" in result.stdout
    assert "1 PeerLostError 1.0" in result.stdout
