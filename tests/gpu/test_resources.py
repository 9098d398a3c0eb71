"""Launches, scratch memory, the fallback from shared device memory, and the simulator itself."""

import signal
import time
import weakref

import numpy as np
import pytest

import hvd
from tests.gpu.backends import restart
from tests.gpu.simulator import runtime
from tests.harness import cases


def check_some(gpu):
    cases.check_many(3, batches=4, wrap=gpu.scattered, unwrap=lambda array: array.get())


@pytest.mark.native
def test_many_small_tensors_share_their_launches(on_simulator):
    def body(gpu):
        arrays = [gpu.cupy.array(np.full(1500, index, np.float32)) for index in range(240)]
        hvd.allreduce(arrays[0])
        before = runtime.controls.launches
        hvd.grouped_allreduce_(arrays, op=hvd.Sum)
        assert all((array.get() == 2 * index).all() for index, array in enumerate(arrays))
        return runtime.controls.launches - before

    assert on_simulator(2, body) == [9, 9]  # post, sum and collect, 80 tensors at a time


def test_a_collective_selects_the_device_once_for_all_its_polls(on_simulator):
    def body(gpu):
        check_some(gpu)
        before = runtime.controls.unselected_polls
        check_some(gpu)
        return runtime.controls.unselected_polls - before

    assert on_simulator(2, body) == [0, 0]


@pytest.mark.native
def test_no_two_ranks_begin_by_reading_the_same_peer(on_simulator):
    def body(gpu):
        restart()
        firsts = []
        with gpu.cupy.cuda.Device(hvd.rank()):
            for call in (hvd.allreduce, hvd.allgather, hvd.allgather):
                call(gpu.cupy.array(np.ones(5000)))
                firsts.append(runtime.controls.first_peer_read)
        hvd.shutdown()
        return firsts

    assert all(len(set(firsts)) == 4 for firsts in zip(*on_simulator(4, body), strict=True))


def test_a_gather_of_equal_rows_goes_straight_into_the_librarys_memory(on_simulator):
    def body(gpu):
        rank, before = hvd.rank(), runtime.controls.allocations
        array = gpu.late(np.arange(4) + 10 * rank)
        assert hvd.allgather(array).tolist() == [0, 1, 2, 3, 10, 11, 12, 13]
        parts = hvd.synchronize(hvd.alltoall_async(array))[0]
        assert parts.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]
        assert runtime.controls.allocations == before

    on_simulator(2, body)


def test_uneven_rows_need_no_room_for_equal_ones(on_simulator):
    def body(gpu):
        check_some(gpu)
        array = gpu.cupy.array(np.ones(5000 * (hvd.rank() == 0)))
        runtime.controls.capacity = 8 * 5000
        assert hvd.allgather(array).tolist() == [1] * 5000

    on_simulator(3, body)


@pytest.mark.parametrize("in_background", [False, True])
def test_the_librarys_cache_is_emptied_when_it_holds_the_free_memory(on_simulator, in_background):
    def body(gpu):
        check_some(gpu)
        array = gpu.cupy.array(np.ones(5000 + hvd.rank()))
        emptied, offers, empty = [], weakref.WeakSet(), gpu.cupy.empty

        def offer(shape, dtype):
            offers.add((made := empty(shape, dtype))._allocation)
            runtime.controls.capacity = 100 if hvd.rank() and not emptied else 1 << 30
            return made

        def free_all_blocks():
            emptied.append(len(offers))  # the result for equal rows must have gone first
            runtime.controls.capacity = 1 << 30

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu.cupy.pool, "free_all_blocks", free_all_blocks)
            patch.setattr(gpu.cupy, "empty", offer)
            handle = hvd.allgather_async(array)
            while in_background and not hvd.poll(handle):
                time.sleep(0.001)
            assert hvd.synchronize(handle).tolist() == [1] * 10_001
        return emptied

    assert on_simulator(2, body) == [[], [0]]


@pytest.mark.native
@pytest.mark.parametrize("refusal", ["refuses_sharing", "refuses_opening", "fakes_peer_access"])
def test_one_ranks_refusal_makes_all_fall_back_with_one_warning(on_simulator, refusal, capfd):
    def body(gpu):
        restart()
        setattr(runtime.controls, refusal, hvd.rank() == 2)
        check_some(gpu)
        gpu.cupy.cuda.get_current_stream().synchronize()
        held = runtime.controls.library_bytes
        hvd.shutdown()
        return held

    assert on_simulator(3, body) == [0, 0, 0]
    assert capfd.readouterr().err.count("cannot all share GPU memory") == 1


@pytest.mark.native
def test_a_rank_that_can_neither_share_nor_pin_fails_all(on_simulator):
    def body(gpu):
        restart()
        runtime.controls.refuses_sharing = runtime.controls.refuses_pinning = hvd.rank()
        with pytest.raises(hvd.HorovodInternalError, match=r"pins no memory\. Set HVD_ALGORITHM"):
            hvd.allreduce(gpu.cupy.array(np.ones(5000)))
        hvd.shutdown()

    on_simulator(2, body)


@pytest.mark.native
def test_scratch_stays_within_its_budget_however_many_process_sets_there_are(on_simulator):
    def body(gpu):
        held = []
        for _ in range(2):  # and shutdown gives it back
            restart()
            sets = [hvd.add_process_set([0, *others]) for others in ([1], [2], [3], [1, 2])]
            sets += [hvd.add_process_set([0, *others]) for others in ([1, 3], [2, 3])]
            for process_set in [hvd.global_process_set, *sets]:
                if process_set.included():
                    array = gpu.cupy.array(np.ones(5000))
                    total = hvd.allreduce(array, op=hvd.Sum, process_set=process_set)
                    assert (total.get() == process_set.size()).all()
            held.append(runtime.controls.library_bytes)
        hvd.shutdown()
        return held

    for first, second in on_simulator(4, body):
        assert 48 << 20 <= first == second <= 96 << 20


@pytest.mark.parametrize(
    ("mistake", "status"),
    [
        ("ctypes.string_at(array.data.ptr, 1)", -signal.SIGSEGV),
        ("exported(address=array.data.ptr + 8)", -signal.SIGABRT),
        ("exported(stream=gpu.cupy.cuda.Stream().ptr)", 1),
        ("exported()", 0),
    ],
    ids=["host_access", "overrun", "missing_event", "none"],
)
def test_the_simulator_catches_mistakes(launch, simulator, mistake, status):
    source = f"""
        import ctypes, pathlib, resource, sys, numpy as np, hvd
        from tests.gpu.backends import Backend

        def body(gpu):
            array, result = gpu.late(np.ones(5000)), gpu.cupy.empty([5000], float)
            adapter = hvd._arrays.find_adapter(array)

            def exported(**fields):
                plain = adapter.exported
                adapter.exported = lambda x: plain(x)._replace(**{{
                    key: value for key, value in fields.items() if x is array or key == "stream"
                }})
                hvd.global_process_set._engine.run("allreduce", [array], [result])

            {mistake}
            assert (result.get() == 1).all()

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        hvd.init()
        Backend(pathlib.Path(sys.argv[1])).run(body)
        """
    # UCX, which some MPIs use, would catch the signal and print a backtrace.
    assert launch(None, source, simulator, env={"UCX_ERROR_SIGNALS": ""}).returncode == status
