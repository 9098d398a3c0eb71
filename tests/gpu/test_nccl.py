"""What is particular to the NCCL back end: its paths, its bits, Adasum, and the order of sets."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hvd
from horovod.common.util import nccl_built
from tests.gpu.backends import restart
from tests.gpu.simulator import runtime
from tests.harness import cases

SHORT_SEGMENTS = {"HVD_SEGMENT_BYTES": 64}  # of 16 KiB here


def everyones(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal((hvd.size(), *shape)).astype(dtype)


def counted(call, *args, **options):
    """How many launches, reductions and sends NCCL is asked for."""
    controls = runtime.controls
    before = controls.nccl_launches, controls.nccl_reductions, controls.nccl_sends
    call(*args, **options)
    after = controls.nccl_launches, controls.nccl_reductions, controls.nccl_sends
    return tuple(np.subtract(after, before))


def test_nccl_does_what_it_can_and_only_moves_the_rest(on_stand_in):
    def body(gpu):
        held = runtime.controls.library_bytes

        def ones(dtype="float32", rows=6):
            return gpu.cupy.array(np.ones(rows, dtype))

        for dtype in ("bool", "int8", "uint64", "float16", "float64", "complex64"):
            assert counted(hvd.allreduce, ones(dtype), op=hvd.Sum) == (1, 1, 0)
        for dtype, op in [("int16", hvd.Sum), ("float32", hvd.Max), ("complex64", hvd.Product)]:
            assert counted(hvd.allreduce, ones(dtype, 999), op=op) == (2, 0, 4)
        assert counted(hvd.grouped_allreduce, [ones() for _ in range(200)]) == (1, 1, 0)
        assert counted(hvd.grouped_allgather, [ones(), ones()]) == (1, 0, 0)
        assert counted(hvd.reducescatter, ones()) == (1, 1, 0)
        assert counted(hvd.reducescatter, ones(rows=7)) == (1, 3, 0)
        assert counted(hvd.alltoall, ones()) == (1, 0, 2)
        assert counted(hvd.allreduce, np.ones(50_000)) == (0, 0, 0)

        assert runtime.controls.library_bytes == held  # what was packed is freed

        before = runtime.controls.launches, runtime.controls.allocations
        for call in (hvd.allreduce, hvd.allreduce_, hvd.reducescatter):
            call(ones(), op=hvd.Sum)
        hvd.broadcast(hvd.allgather(ones()), 1)
        assert (runtime.controls.launches, runtime.controls.allocations) == before  # no copies

    on_stand_in(3, body)


@pytest.mark.parametrize("env", [{}, SHORT_SEGMENTS], ids=["whole", "segmented"])
def test_sums_are_close_and_have_the_same_bits_on_all_ranks(on_nccl, env):
    def body(gpu):
        for dtype, factors in itertools.product(["float16", "float32"], [(1, 1), (0.3, 1.1)]):
            inputs = [everyones((rows, 3), dtype) for rows in (1, 5, 700, 3001, 9000, 333)]
            own = [gpu.cupy.array(array[hvd.rank()]) for array in inputs]
            terms = {"prescale_factor": factors[0], "postscale_factor": factors[1]}
            means, shares = (
                call(own, **terms) for call in (hvd.grouped_allreduce, hvd.grouped_reducescatter)
            )
            for array, mean, share in zip(inputs, means, shares, strict=True):
                exact = array.astype(float).mean(0) * np.prod(factors)
                bound = 8 * np.finfo(dtype).eps
                np.testing.assert_allclose(mean.get(), exact, atol=bound)
                np.testing.assert_allclose(
                    share.get(), np.array_split(exact, hvd.size())[hvd.rank()], atol=bound
                )
                assert len(set(hvd.allgather_object(mean.get().tobytes()))) == 1

    on_nccl(4, body, env=env, hosts="abab")


def test_a_requests_bits_do_not_depend_on_what_it_is_batched_with(on_nccl):
    def body(gpu):
        arrays = [
            gpu.cupy.array(everyones((300 + i,), "float32", i)[hvd.rank()]) for i in range(12)
        ]
        for start in (hvd.allreduce_async, hvd.reducescatter_async):
            alone = [hvd.synchronize(start(array)).get() for array in arrays]
            order = np.random.default_rng(hvd.rank()).permutation(len(arrays))
            handles = {i: start(arrays[i], name=str(i)) for i in order}
            for i, expected in enumerate(alone):
                assert hvd.synchronize(handles[i]).get().tobytes() == expected.tobytes()

    on_nccl(3, body)


def test_requests_whose_order_cannot_matter_share_a_launch(on_stand_in):
    def body(gpu):
        arrays = [gpu.cupy.array(np.full(9, i)) for i in range(30)]
        hvd.allreduce(arrays[0])

        def reduce_all():
            handles = [hvd.allreduce_async_(array, op=hvd.Sum) for array in arrays]
            for handle in handles:
                hvd.synchronize(handle)

        launches, _, _ = counted(reduce_all)
        assert [array.tolist() for array in arrays] == [[2 * i] * 9 for i in range(30)]
        assert launches < 30

    on_stand_in(2, body)


def test_averages_of_16_bit_floats_neither_overflow_nor_drift(on_nccl):
    def body(gpu):
        import torch

        large = gpu.cupy.array(np.full(30, 49152, np.float16))
        for call in (hvd.allreduce, hvd.reducescatter):
            assert set(call(large).tolist()) == {49152}
        with gpu.torch_device() as device:  # with a third rounded to bfloat16, some would grow
            values = torch.arange(80, dtype=torch.bfloat16, device=device)
            assert hvd.allreduce(values).tolist() == list(range(80))

    on_nccl(3, body)


def test_the_fallback_sends_between_hosts_what_one_rank_would(on_stand_in):
    def body(gpu):
        inputs = everyones((64_000,), "float32")
        inputs[1, ::7] = np.nan
        before = np.array(runtime.controls.nccl_sent_bytes_to)
        result = hvd.allreduce(gpu.cupy.array(inputs[hvd.rank()]), op=hvd.Max)
        np.testing.assert_array_equal(result.get(), inputs.max(0))
        sent = np.array(runtime.controls.nccl_sent_bytes_to) - before
        return int(sent[2:4].sum() if hvd.rank() < 2 else sent[:2].sum())

    assert on_stand_in(4, body, hosts="aabb") == [64_000 * 4 // 2] * 4


@pytest.mark.parametrize(
    ("hosts", "env"),
    [
        ("aaa", {}),
        ("ab", {}),
        ("aba", SHORT_SEGMENTS),
        ("abab", {"HVD_ALGORITHM": "ring"}),  # under which no ranks share memory
        ("abcd", {}),
    ],
)
def test_adasum_averages_within_each_host(on_nccl, hosts, env):
    def body(gpu):
        for dtype, length, bound in [("float16", 1001, 0.02), ("float64", 9000, 1e-12)]:
            inputs = everyones((length,), dtype) + 1
            on_host = [[h == host for h in hosts] for host in sorted(set(hosts))]
            expected = 0.5 * cases.adasum(
                [2 * inputs[rows].astype(float).mean(0) for rows in on_host]
            )
            own = gpu.late(inputs[hvd.rank()])
            result = hvd.allreduce(own, op=hvd.Adasum, prescale_factor=2, postscale_factor=0.5)
            np.testing.assert_allclose(result.get(), expected, atol=bound)
            assert len(set(hvd.allgather_object(result.get().tobytes()))) == 1

    on_nccl(len(hosts), body, hosts=hosts, env=env)


def test_adasum_counts_hosts_for_gpu_tensors_and_ranks_for_others(on_nccl):
    def body(gpu, hosts):
        import torch

        with pytest.raises(NotImplementedError, match="power of two of ranks, and there are 3"):
            hvd.allreduce(np.ones(3), op=hvd.Adasum)
        if hosts == "abc":
            with pytest.raises(NotImplementedError, match="power of two of hosts, and there are 3"):
                hvd.allreduce(gpu.cupy.array(np.ones(3)), op=hvd.Adasum)
            return
        with gpu.torch_device() as device:
            weight = torch.nn.Parameter(torch.zeros(3, device=device))
            optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Adasum)
            weight[hvd.rank()].backward()
            optimizer.step()
            assert weight.tolist() == [-0.5, -0.5, -1]  # the hosts' means are orthogonal

    for hosts in ("aab", "abc"):
        on_nccl(3, body, hosts, hosts=hosts)


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_sets_launch_in_one_order_under_random_delays(on_nccl, seed):
    def body(gpu):
        restart()  # so that no set has met another version
        groups = [0, 1], [1, 2], [2, 3], [0, 3], [0, 1, 2]
        sets = [hvd.global_process_set, *map(hvd.add_process_set, groups)]
        if gpu.simulator:
            runtime.controls.nccl_delay_us = 300
            runtime.controls.nccl_version = [22809, 22105, 21903][seed]

        def work(index):
            common, own = (np.random.default_rng([seed, index, x]) for x in (9, hvd.rank()))
            gpu.cupy.cuda.Device(gpu.index).use()
            for _ in range(8):
                time.sleep(own.uniform(0, 0.004))
                drawn = [cases.draw(common, sets[index], 2000) for _ in range(2)]
                cases.check(drawn, own, True, wrap=gpu.scattered, unwrap=lambda x: x.get())

        joined = [i for i, each in enumerate(sets) if each.included()]
        with ThreadPoolExecutor(len(sets)) as pool:
            list(pool.map(work, joined))
        for index in joined:  # and one thread may drive them all
            total = hvd.allreduce(gpu.late(np.ones(1)), op=hvd.Sum, process_set=sets[index])
            assert total.tolist() == [sets[index].size()]

    on_nccl(4, body)


def test_a_set_that_waits_for_its_callers_stream_holds_up_no_other(on_stand_in):
    def body(gpu):
        pair = hvd.add_process_set([0, 1])
        with gpu.cupy.cuda.Stream() as slow:
            if hvd.rank() == 1:
                runtime.native.hold(slow.ptr)
            if pair.included():
                handle = hvd.allreduce_async(gpu.late(np.ones(3)), op=hvd.Sum, process_set=pair)
                hvd.poll(handle)
        time.sleep(0.05)
        assert hvd.allreduce(gpu.late(np.ones(1)), op=hvd.Sum).tolist() == [3]
        runtime.controls.holds = 0
        if pair.included():
            assert hvd.synchronize(handle).tolist() == [2, 2, 2]

    on_stand_in(3, body)


def test_nccl_built_says_whether_nccl_carries_the_tensors(on_gpus):
    def body(gpu):
        import horovod.torch

        answer = horovod.torch.nccl_built()
        assert answer == nccl_built()
        assert answer >= 21400 if gpu.nccl else answer == 0
        if gpu.simulator:
            before = runtime.controls.nccl_launches
            hvd.allreduce(gpu.cupy.array(np.ones(3)))
            assert (runtime.controls.nccl_launches > before) == gpu.nccl
            hvd.shutdown()
            assert nccl_built() == answer
            runtime.controls.finds_no_gpu = 1
            assert nccl_built() == 0

    on_gpus(2, body)
