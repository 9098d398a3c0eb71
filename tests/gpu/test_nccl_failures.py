"""NCCL cannot serve, fails or hangs: every rank raises, and can start afresh."""

import os
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

import hvd
from horovod.common.util import nccl_built
from tests.gpu.backends import restart
from tests.gpu.simulator import runtime
from tests.harness import mpi


def restart_with_rank_1_impatient(seconds=1):
    with pytest.MonkeyPatch.context() as patch:
        for kind in ("CHECK", "SHUTDOWN") if hvd.rank() == 1 else ():
            patch.setenv(f"HOROVOD_STALL_{kind}_TIME_SECONDS", str(seconds))
        restart()


def add_ones(gpu, process_set=hvd.global_process_set):
    total = hvd.allreduce(gpu.cupy.array(np.ones(5000)), op=hvd.Sum, process_set=process_set)
    assert (total.get() == process_set.size()).all()


def all_are_released():
    deadline = time.monotonic() + 60
    while runtime.controls.nccl_communicators:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def recovers(gpu):
    """Once the faults are gone."""
    runtime.load(gpu.simulator)
    hvd.shutdown()
    all_are_released()
    hvd.init()
    add_ones(gpu)


def on_rank_1(control, value=1):
    if hvd.rank() == 1:
        setattr(runtime.controls, control, value)


@pytest.mark.parametrize(
    ("control", "value", "reason"),
    [
        ("nccl_version", 21801, r"on rank 1, NCCL is at version 2\.18\.1, and hvd needs 2\.19\.1"),
        ("nccl_version", 22005, r"rank 0 has NCCL 2\.28\.9, and rank 1 has 2\.20\.5"),
        (
            "refuses_kernels",
            1,
            "on rank 1: HVD_GPU=nccl cannot serve CUDA tensors, because .* code",
        ),
    ],
)
def test_one_rank_that_falls_short_makes_all_raise(on_stand_in, control, value, reason):
    def body(gpu):
        restart()
        on_rank_1(control, value)
        for _ in range(2):
            with pytest.raises(hvd.HorovodInternalError, match=reason):
                add_ones(gpu)
        assert hvd.allreduce(1, op=hvd.Sum) == 3
        recovers(gpu)

    on_stand_in(3, body)


def test_a_missing_library_is_named(on_nccl, tmp_path):
    def body(gpu):
        assert nccl_built() == 0
        with pytest.raises(hvd.HorovodInternalError, match=r"absent\.so.*HVD_NCCL_LIBRARY"):
            add_ones(gpu)

    on_nccl(2, body, env={"HVD_NCCL_LIBRARY": tmp_path / "absent.so"})


def test_an_old_driver_on_one_rank_makes_all_raise(on_stand_in):
    def body(gpu):
        on_rank_1("driver_version", 12040)
        restart()
        assert nccl_built() == 0
        with pytest.raises(hvd.HorovodInternalError, match="on rank 1, the driver is for CUDA 12"):
            add_ones(gpu)
        recovers(gpu)

    on_stand_in(2, body)


def test_ranks_that_share_a_gpu_are_refused_unless_nccl_takes_them_for_two_hosts(on_stand_in):
    def body(gpu):
        restart()
        with gpu.cupy.cuda.Device(hvd.rank() % 2), pytest.MonkeyPatch.context() as patch:
            with pytest.raises(
                hvd.HorovodInternalError, match="rank 0 and rank 2 use the same GPU"
            ):
                add_ones(gpu)
            patch.setenv("NCCL_HOSTID", str(hvd.rank()))
            add_ones(gpu)
        hvd.shutdown()

    on_stand_in(3, body)


def test_all_ranks_must_choose_it(launch):
    source = """
        import os, hvd
        from mpi4py import MPI
        os.environ["HVD_GPU"] = ["nccl", "auto"][MPI.COMM_WORLD.rank]
        try:
            hvd.init()
        except ValueError as error:
            print(error)
        """
    assert launch(2, source).stdout.count("HVD_GPU is nccl on rank 0 and not nccl on rank 1") == 2


@pytest.mark.parametrize(
    ("control", "value", "reason"),
    [
        ("nccl_fails_init", 1, "NCCL failed in ncclCommInitRankConfig"),
        ("nccl_fails_init", 2, "NCCL failed in ncclCommInitRankConfig"),
        ("nccl_fails_launch", 1, "NCCL failed in a launch"),
        ("nccl_network_fault", 2, "NCCL failed in .*network error"),
        ("capacity", 100, "out of memory"),  # between the match and the launch
    ],
)
def test_one_ranks_error_ends_the_collective_on_all(on_stand_in, control, value, reason):
    def body(gpu):
        restart()
        arrays = [gpu.cupy.array(np.ones(5000)) for _ in range(2)]
        on_rank_1(control, value)
        with pytest.raises(hvd.HorovodInternalError, match=f"rank 1.*{reason}"):
            hvd.grouped_allreduce_(arrays)
        all_are_released()  # without waiting for shutdown
        recovers(gpu)

    on_stand_in(3, body)


@pytest.mark.parametrize(
    "controls",
    [
        ["nccl_network_fault"],
        ["nccl_network_fault", "nccl_abort_feeds_junk"],  # the others' kernels then end well
        ["nccl_withholds_results"],  # and here they have their results
    ],
    ids="+".join,
)
def test_a_stall_shutdown_ends_a_silent_fault_and_no_rank_keeps_a_result(on_stand_in, controls):
    def body(gpu):
        for control in controls:
            on_rank_1(control)
        restart_with_rank_1_impatient()
        with pytest.raises(hvd.HorovodInternalError, match="waiting for NCCL"):
            add_ones(gpu)
        recovers(gpu)

    on_stand_in(3, body)


def test_ctrl_c_ends_a_collective_that_hangs(on_stand_in):
    def body(gpu):
        add_ones(gpu)
        on_rank_1("nccl_network_fault")
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        if hvd.rank() == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(hvd.HorovodInternalError if hvd.rank() else KeyboardInterrupt):
            add_ones(gpu)
        signal.signal(signal.SIGALRM, previous)
        all_are_released()
        recovers(gpu)

    on_stand_in(3, body)


def test_a_rank_that_shuts_down_in_mid_collective_ends_it_in_every_set(on_stand_in):
    def body(gpu):
        idle, stuck = hvd.add_process_set([0, 1]), hvd.add_process_set([1, 2])
        for process_set in (idle, stuck, hvd.global_process_set):
            if process_set.included():
                add_ones(gpu, process_set)
        on_rank_1("nccl_network_fault")
        if hvd.rank() == 1:
            launches = runtime.controls.nccl_launches
            hvd.poll(hvd.allreduce_async(gpu.cupy.array(np.ones(5000)), process_set=stuck))
            while runtime.controls.nccl_launches == launches:
                time.sleep(0.01)
            hvd.shutdown()
        else:
            with pytest.raises(hvd.HorovodInternalError, match="shut down on rank 1"):
                hvd.allreduce(
                    gpu.cupy.array(np.ones(5000)), process_set=stuck if hvd.rank() else idle
                )
        recovers(gpu)

    on_stand_in(3, body)


def test_a_failure_in_one_set_leaves_the_others_working(on_stand_in):
    def body(gpu):
        pair = hvd.add_process_set([0, 1])
        add_ones(gpu)
        if pair.included():
            on_rank_1("nccl_network_fault", 2)
            with pytest.raises(hvd.HorovodInternalError, match="network error"):
                add_ones(gpu, pair)
            on_rank_1("nccl_network_fault", 0)
        add_ones(gpu)

    on_stand_in(3, body)


def test_sets_come_and_go_while_another_is_at_work(on_stand_in):
    def body(gpu):
        busy = hvd.add_process_set([0, 1])
        runtime.controls.nccl_delay_us = 300
        for _ in range(6):
            passing = hvd.add_process_set([1, 2])
            if passing.included():
                add_ones(gpu, passing)
            arrays = [gpu.cupy.array(np.ones(9))] * (8 if busy.included() else 0)
            handles = [hvd.allreduce_async(x, op=hvd.Sum, process_set=busy) for x in arrays]
            for handle in handles:
                hvd.poll(handle)
            hvd.remove_process_set(passing)
            assert all(hvd.synchronize(handle).tolist() == [2] * 9 for handle in handles)
        recovers(gpu)

    on_stand_in(3, body)


def test_an_abort_that_blocks_is_given_up(on_stand_in):
    def body(gpu):
        add_ones(gpu)
        on_rank_1("nccl_network_fault", 2)
        on_rank_1("nccl_abort_blocks")
        with pytest.raises(hvd.HorovodInternalError, match="network error"):
            add_ones(gpu)
        restart_with_rank_1_impatient()
        with pytest.raises(hvd.HorovodInternalError, match="waiting for NCCL"):
            add_ones(gpu)
        runtime.load(gpu.simulator)
        restart()
        add_ones(gpu)
        recovers(gpu)

    on_stand_in(2, body)


def test_an_abort_that_waits_for_a_peer_holds_up_no_collective_with_that_peer(on_stand_in):
    def body(gpu):
        pair = hvd.add_process_set([0, 1])
        add_ones(gpu)
        if pair.included():
            add_ones(gpu, pair)
        runtime.controls.nccl_abort_awaits_peers = 1
        world = hvd._runtime.current_world()
        if hvd.rank() == 0:  # as when a removal overtakes another thread's collective
            world.core.remove_engine(pair._engine)
        add_ones(gpu)
        assert runtime.controls.nccl_communicators == 1 + pair.included()
        recovers(gpu)

    on_stand_in(3, body)


def test_a_rank_that_is_late_to_shut_down_holds_up_no_other(on_stand_in):
    def body(gpu):
        from mpi4py import MPI

        for process_set in map(hvd.add_process_set, ([0, 1], [1, 2], [0, 2])):
            if process_set.included():
                add_ones(gpu, process_set)
        add_ones(gpu)
        runtime.controls.nccl_abort_awaits_peers = 1
        if hvd.rank() > 0:
            hvd.shutdown()
            assert runtime.controls.nccl_communicators > 0
        MPI.COMM_WORLD.barrier()
        restart()
        add_ones(gpu)
        recovers(gpu)

    on_stand_in(3, body)


def test_a_signal_handler_that_interrupted_nccl_cannot_use_it(on_stand_in):
    def body(gpu):
        alone, errors = hvd.add_process_set([0]), []

        def handler(*_):
            try:
                add_ones(gpu, alone)
            except hvd.HorovodInternalError as error:
                errors.append(str(error))
            runtime.controls.nccl_network_fault = 0

        previous = signal.signal(signal.SIGALRM, handler)
        add_ones(gpu)
        if hvd.rank() == 0:
            runtime.controls.nccl_network_fault = 1
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        add_ones(gpu)
        signal.signal(signal.SIGALRM, previous)
        return ["in a signal handler" in error for error in errors]

    assert on_stand_in(2, body) == [[True], []]


def test_a_peer_that_stops_in_mid_collective_is_given_up(on_nccl):
    def body(gpu):
        restart_with_rank_1_impatient(seconds=1 if gpu.simulator else 8)  # NCCL is slow to start
        stopped = hvd.broadcast_object(os.getpid())
        array = gpu.cupy.array(np.zeros(1 << (18 if gpu.simulator else 26), np.float32))
        hvd.allreduce_(array)
        if hvd.rank() == 1:
            threading.Timer(0.3, os.kill, (stopped, signal.SIGSTOP)).start()
        try:
            with pytest.raises(hvd.HorovodInternalError, match="Stalled"):
                while True:
                    hvd.allreduce_(array)
        finally:
            os.kill(stopped, signal.SIGCONT)
        restart()
        add_ones(gpu)

    on_nccl(2, body)


SURVIVOR = """
import os, pathlib, signal, sys, threading, numpy as np, hvd
from tests.gpu.backends import Backend
from tests.gpu.simulator import runtime

def body(gpu):
    array = gpu.cupy.array(np.ones(5000))
    hvd.allreduce(array)
    if hvd.rank() == 1:
        runtime.controls.nccl_network_fault = 1
        # Not by a signal, after which the other rank is now and then ended too.
        threading.Timer(0.3, os._exit, (1,)).start()
    try:
        hvd.allreduce(array)
    except hvd.HorovodInternalError as error:
        # After a death, the launcher may cut into a rank's output.
        pathlib.Path(sys.argv[2]).write_text(f"{error} {runtime.controls.nccl_communicators}")
    os._exit(0)

hvd.init()
signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # the launcher's news of a death
Backend(pathlib.Path(sys.argv[1])).run(body)
"""


@pytest.mark.own_job
def test_a_dead_peer_raises_where_the_launcher_lets_the_others_live(simulator, tmp_path):
    launcher, *rest = mpi.python_on(2)
    if (
        "HYDRA"
        not in subprocess.run([launcher, "--version"], capture_output=True, text=True).stdout
    ):
        pytest.skip("only MPICH's launcher can be told to")
    report = tmp_path / "report"
    report.touch()
    command = [
        launcher,
        "-disable-auto-cleanup",
        *rest,
        "-c",
        SURVIVOR,
        str(simulator),
        str(report),
    ]
    result = mpi.run(command, {"HVD_GPU": "nccl", "HVD_NCCL_LIBRARY": simulator})
    assert "remote process exited" in report.read_text(), result.stderr
    assert "without NCCL. 0" in report.read_text()
