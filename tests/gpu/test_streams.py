"""Collectives come after the caller's stream, and before what it does next."""

import gc
import time

import numpy as np
import pytest

import hvd
from tests.gpu.simulator import runtime

LENGTH = 50_000


def test_each_request_follows_the_stream_that_was_current(on_gpus):
    def body(gpu):
        streams = [gpu.cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
        for length in (4, LENGTH):
            started = []
            for index, stream in enumerate(streams):
                with stream:
                    array = gpu.late(np.full(length, index + 1, np.float32))
                    started.append(
                        [
                            hvd.allreduce_async(array, op=hvd.Sum),
                            hvd.allgather_async(array),
                            hvd.broadcast_async(array, 1),
                        ]
                    )
            for index, handles in enumerate(started):
                with streams[index - 1]:  # not the one that made the input
                    total, gathered, copy = (hvd.synchronize(handle).get() for handle in handles)
                np.testing.assert_array_equal(total, np.full(length, 2 * index + 2))
                np.testing.assert_array_equal(gathered, np.full(2 * length, index + 1))
                np.testing.assert_array_equal(copy, np.full(length, index + 1))

    on_gpus(2, body)


def test_a_strided_array_is_written_back_under_another_stream(on_gpus):
    def body(gpu):
        with gpu.cupy.cuda.Stream(non_blocking=True):
            array = gpu.late(np.ones(2 * LENGTH))
            handle = hvd.allreduce_async_(array[::2], op=hvd.Sum)
        with gpu.cupy.cuda.Stream(non_blocking=True):
            hvd.synchronize(handle)
            np.testing.assert_array_equal(array.get(), np.tile([2, 1], LENGTH))

    on_gpus(2, body)


def test_arrays_that_the_caller_drops_live_until_the_gpu_is_done(on_gpus):
    def body(gpu):
        handle = hvd.allreduce_async(gpu.late(np.ones(LENGTH)), name="kept", op=hvd.Sum)
        dropped = hvd.allreduce_async(gpu.late(np.ones(LENGTH)), name="dropped", op=hvd.Sum)
        if hvd.rank() == 0:
            del hvd._collectives.handles._pending[dropped]
        gc.collect()
        reused = [gpu.cupy.array(np.zeros(LENGTH)) for _ in range(4)]
        np.testing.assert_array_equal(hvd.synchronize(handle).get(), 2)
        if hvd.rank() == 1:
            np.testing.assert_array_equal(hvd.synchronize(dropped).get(), 2)
        hvd.barrier()
        assert not any(array.get().any() for array in reused)

    on_gpus(2, body)


def test_no_call_waits_for_a_stream_that_it_does_not_follow(on_simulator):
    def body(gpu):
        with gpu.cupy.cuda.Stream() as busy:
            runtime.native.hold(busy.ptr)
            behind = gpu.late(np.ones(LENGTH))
        assert hvd.allgather(gpu.late(np.ones(1))).tolist() == [1, 1]
        with busy:
            handle = hvd.allreduce_async(behind, op=hvd.Sum)
        time.sleep(0.05)
        assert not hvd.poll(handle)
        runtime.controls.holds = 0
        np.testing.assert_array_equal(hvd.synchronize(handle).get(), 2)

    on_simulator(2, body)


@pytest.mark.parametrize("setting", ["auto", "nccl"])
def test_a_stream_that_never_ends_is_named_in_the_stall(launch, simulator, setting):
    result = launch(
        2,
        """
        import os, pathlib, sys, numpy as np, hvd
        from tests.gpu.backends import Backend
        from tests.gpu.simulator import runtime

        def body(gpu):
            if hvd.rank() == 1:
                runtime.native.hold(0)
            try:
                hvd.allreduce(gpu.late(np.ones(50_000)))
            except hvd.HorovodInternalError as error:
                print(error)

        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"] = "1"
            os.environ["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"] = "1"
        hvd.init()
        MPI.COMM_WORLD.barrier()
        Backend(pathlib.Path(sys.argv[1])).run(body)
        """,
        simulator,
        env={"HVD_GPU": setting, "HVD_NCCL_LIBRARY": simulator},
    )
    assert result.returncode == 0
    assert result.stdout.count("waiting for this rank's GPU") == 2


def test_a_collective_in_a_cuda_graph_is_refused(on_real_gpu):
    def body(gpu):
        array = gpu.cupy.ones(4)
        hvd.allreduce_(array)
        with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            with pytest.raises(hvd.HorovodInternalError, match="CUDA graph"):
                hvd.allreduce_(array)
            stream.end_capture()

    on_real_gpu(1, body)
