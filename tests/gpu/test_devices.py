"""Where the work runs and where results end up, and what happens when ranks cannot agree on it."""

import contextlib
import warnings

import numpy as np
import pytest

import hvd
from hvd._arrays import gpu as _gpu
from tests.gpu.backends import restart
from tests.gpu.simulator import runtime

ONES = np.ones(5000, np.float32)


@contextlib.contextmanager
def warnings_raised():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught]


def still_works(gpu):
    assert (hvd.allreduce(gpu.cupy.array(ONES), op=hvd.Sum).get() == hvd.size()).all()


def test_cpu_on_one_rank_and_gpu_on_another_fails_on_all(on_gpus):
    def body(gpu):
        for call in (hvd.allreduce, hvd.allgather, hvd.reducescatter, hvd.alltoall):
            for array in (ONES[:6], ONES[:4998]):
                with pytest.raises(hvd.HorovodInternalError, match="CPU on rank 1"):
                    call(array if hvd.rank() == 1 else gpu.cupy.array(array))
        still_works(gpu)

    on_gpus(3, body)


def test_a_group_across_devices_on_one_rank_fails_on_all(on_gpus):
    def body(gpu):
        here = gpu.cupy.array(ONES)
        strays = [ONES]
        if gpu.count > 1:
            with gpu.cupy.cuda.Device((gpu.index + 1) % gpu.count):
                strays.append(gpu.cupy.array(ONES))
        message = r"on rank 1: tensor 0 of the group is on cuda:\d and tensor 1 on (cpu|cuda:\d)"
        for stray in strays:
            for call in (hvd.grouped_allreduce_, hvd.grouped_allgather, hvd.grouped_reducescatter):
                with pytest.raises(hvd.HorovodInternalError, match=message):
                    call([here, stray if hvd.rank() == 1 else here])
        still_works(gpu)

    on_gpus(2, body)


def test_a_list_that_is_no_group_may_mix_devices(on_gpus):
    def body(gpu):
        engine = hvd.global_process_set._engine  # as for a model that is partly on the CPU
        for kind, total in [("allreduce", 2), ("allgather", 2), ("reducescatter", 1)]:
            on_host, on_gpu = engine.run(kind, [ONES, gpu.late(ONES)], op=hvd.Sum)
            assert on_host.sum() == on_gpu.get().sum() == total * ONES.size

    on_gpus(2, body)


def test_no_memory_for_a_buffer_on_one_rank_fails_on_all(on_gpus):
    def body(gpu):
        array = gpu.cupy.broadcast_to(gpu.cupy.array(ONES[:1]), [(2,), (1 << 40,)][hvd.rank()])
        for call in (hvd.allreduce, hvd.allgather, hvd.reducescatter, hvd.alltoall):
            with pytest.raises(hvd.HorovodInternalError, match="rank 1: the GPU is out of memory"):
                call(array)
        still_works(gpu)

    on_gpus(2, body)


def test_no_memory_for_a_gathered_result_on_one_rank_fails_on_all(on_simulator):
    def body(gpu):
        still_works(gpu)
        array = gpu.cupy.array(ONES)
        runtime.controls.capacity = 100 if hvd.rank() == 2 else 1 << 30
        for call in (hvd.allgather, lambda x: hvd.alltoall(x, [1000, 2000, 2000])):
            with pytest.raises(hvd.HorovodInternalError, match=r"rank 2.* out of memory"):
                call(array)
        runtime.controls.capacity = 1 << 30
        still_works(gpu)

    on_simulator(3, body)


def test_a_driver_error_on_one_rank_fails_on_all(on_simulator):
    def body(gpu):
        runtime.controls.refuses_events = hvd.rank()
        with pytest.raises(hvd.HorovodInternalError, match=r"allreduce on rank 1: .* no events"):
            hvd.allreduce(gpu.cupy.array(ONES))
        runtime.controls.refuses_events = 0
        still_works(gpu)

    on_simulator(2, body)


def test_a_broadcast_view_is_not_written(on_gpus):
    def body(gpu):
        view = gpu.cupy.broadcast_to(gpu.cupy.array(ONES[:1]), (3,))
        assert hvd.allreduce(view, op=hvd.Sum).tolist() == [2, 2, 2]
        with pytest.raises(ValueError, match="the array is broadcast"):
            hvd.allreduce_(view)

    on_gpus(2, body)


def test_arrays_on_another_gpu_than_the_first_come_back_there(on_gpus):
    def body(gpu):
        still_works(gpu)
        other = (gpu.index + 1) % gpu.count
        with gpu.cupy.cuda.Device(other):
            array = gpu.cupy.array(ONES)
        with warnings_raised() as messages:
            results = [hvd.allreduce(array, op=hvd.Sum), hvd.allgather(array)]
            results.append(hvd.allreduce_(array, op=hvd.Sum))
        named = [f"from cuda:{other} to cuda:{gpu.index}" in text for text in messages]
        assert named == [True] * (gpu.count > 1)
        assert [result.device.id for result in results] == [other] * 3
        with gpu.cupy.cuda.Device(other):
            assert [result.get().sum() for result in results] == [2 * ONES.size] * 3

    on_gpus(2, body)


def test_init_chooses_the_gpu_afresh(on_simulator):
    def body(gpu):
        still_works(gpu)
        restart()
        with gpu.cupy.cuda.Device(1 - hvd.rank()), warnings_raised() as messages:
            still_works(gpu)
        assert (messages, _gpu._state.current) == ([], 1 - hvd.rank())
        restart()
        if hvd.rank() == 0:  # and a rank that joins at once keeps the one that it had
            with gpu.cupy.cuda.Device(1):
                assert hvd.allreduce(gpu.cupy.array(ONES), op=hvd.Sum).get().all()
        hvd.join()
        assert _gpu._state.current == 1 - hvd.rank()
        hvd.shutdown()

    on_simulator(2, body)


def test_scalars_splits_slices_and_compression(on_gpus):
    def body(gpu):
        array, rank = gpu.cupy.array, hvd.rank()
        assert hvd.allreduce(array(np.float32(rank))).tolist() == 0.5
        rows, counts = hvd.alltoall(array(np.arange(3) + 10 * rank), array([1, 2]))
        assert type(counts) is type(rows)
        assert (rows.tolist(), counts.tolist()) == [([0, 10], [1, 1]), ([1, 2, 11, 12], [2, 2])][
            rank
        ]

        mean = hvd.allreduce(array([1 + 2**-15]), compression=hvd.Compression.fp16)
        assert (mean.dtype, mean.tolist()) == (np.float64, [1])

        slices = hvd.IndexedSlices(array(np.full((rank, 2), 3.0)), array(np.arange(rank)), (4, 2))
        mean = hvd.allreduce(slices)
        assert (mean.indices.tolist(), mean.values.tolist()) == ([0], [[1.5, 1.5]])

    on_gpus(2, body)


def test_device_arguments_move_the_work_and_not_the_result(on_gpus):
    def body(gpu):
        # One rank's array is on the host and the other's is not, so they match only if one moves.
        on_gpu = gpu.cupy.array(ONES)
        for name in ("cuda", "/gpu", f"/device:GPU:{gpu.index}", f"cuda:{gpu.index}"):
            result = hvd.allreduce([ONES, on_gpu][hvd.rank()], op=hvd.Sum, device_dense=name)
            assert type(result) is type([ONES, on_gpu][hvd.rank()])
            assert result.tolist() == [2] * ONES.size
        result = hvd.allreduce([ONES, on_gpu][hvd.rank()], device_dense="/cpu:0")
        assert type(result) is type([ONES, on_gpu][hvd.rank()])

        convert = [np.array, gpu.cupy.array][hvd.rank()]
        slices = hvd.IndexedSlices(convert([1.0]), convert([hvd.rank()]))
        for name in ("cpu", "gpu"):
            result = hvd.allreduce(slices, op=hvd.Sum, device_sparse=name)
            assert type(result.values) is type(result.indices) is type(slices.values)
            assert (result.indices.tolist(), result.values.tolist()) == ([0, 1], [1, 1])
        with pytest.raises(hvd.HorovodInternalError, match="Mismatched devices"):
            hvd.allreduce(slices, device_dense="cpu")
        with pytest.raises(ValueError, match="device_sparse is 'tpu'"):
            hvd.allreduce(ONES, device_sparse="tpu")

    on_gpus(2, body)


def test_a_joined_rank_adds_zeros_on_its_gpu(on_gpus):
    def body(gpu):
        if hvd.rank() > 0:
            for array in (ONES[:3], ONES):
                assert (hvd.allreduce(gpu.cupy.array(array), op=hvd.Sum).get() == 2).all()
        hvd.join(gpu.index)

    on_gpus(3, body)


@pytest.mark.native
@pytest.mark.parametrize("setting", ["auto", "off"])
def test_without_the_module_arrays_go_through_host_memory(on_gpus, setting):
    def body(gpu):
        if setting == "auto":
            _gpu._library = _gpu._library.with_name("absent.so")
        with warnings_raised() as messages:
            array = gpu.late(ONES)
            results = [
                hvd.allgather(array),
                hvd.allreduce(array),
                hvd.allreduce_(array, op=hvd.Sum),
            ]
        assert [result.get().sum() / ONES.size for result in results] == [2, 1, 2]
        assert _gpu._state.current is None
        return messages

    for messages in on_gpus(2, body, env={"HVD_GPU": setting}):
        assert ["without its CUDA module" in text for text in messages] == [True] * (
            setting == "auto"
        )


@pytest.mark.native
@pytest.mark.parametrize(
    ("control", "values", "reason"),
    [
        ("driver_version", [13000, 12040], "on rank 1, the driver is for CUDA 12"),
        ("refuses_kernels", [1, 1], "runs no such code"),
    ],
)
def test_a_module_that_cannot_run_sends_all_through_host_memory(
    on_simulator, control, values, reason
):
    def body(gpu):
        setattr(runtime.controls, control, values[hvd.rank()])
        restart()
        launches = runtime.controls.launches
        with warnings_raised() as messages:
            still_works(gpu)
            still_works(gpu)
        assert runtime.controls.launches == launches
        assert [reason in text for text in messages] == [True]
        hvd.shutdown()

    on_simulator(2, body)


@pytest.mark.native
def test_one_rank_with_gpus_off_sends_all_through_host_memory(on_simulator):
    def body(gpu):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HVD_GPU", ["auto", "off"][hvd.rank()])
            restart()
        with warnings_raised() as messages:
            still_works(gpu)
        hvd.shutdown()
        return ["on rank 1, HVD_GPU is off" in text for text in messages]

    assert on_simulator(2, body) == [[True], []]


@pytest.mark.native
def test_a_host_with_no_driver_leaves_the_others_their_gpus(on_simulator):
    def body(gpu):
        runtime.controls.driver_version = 13000 * hvd.rank()
        restart()
        return _gpu._state.problem

    assert on_simulator(2, body) == [None, None]
