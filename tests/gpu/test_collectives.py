"""Every collective on GPU arrays, against NumPy and against the bits of the CPU path."""

import itertools

import numpy as np
import pytest

import hvd
from tests.harness import cases
from tests.harness.outputs import check_outputs

RING = {"HVD_ALGORITHM": "ring"}
TINY = {"HVD_SEGMENT_BYTES": 128}
NO_IPC = {"HVD_GPU": "no-ipc"}

# (ranks, each rank's host, settings)
LAYOUTS = [
    (1, None, {}),
    (2, None, {}),
    pytest.param((2, None, NO_IPC), marks=pytest.mark.native),
    (2, "ab", {}),
    (3, None, TINY),
    (3, "aab", TINY),
    (4, None, {}),
    (4, None, RING | TINY),
    (4, "abab", {}),
    (4, "aabb", NO_IPC | {"HVD_SEGMENT_BYTES": 1024}),
]


@pytest.fixture(params=LAYOUTS, ids=lambda x: "-".join(map(str, [*x[:2], *x[2].values()])))
def run(request, on_gpus):
    size, hosts, env = request.param
    return lambda function: on_gpus(size, function, hosts=hosts, env=env)


def test_results_go_to_out(run):
    run(lambda gpu: check_outputs(0, gpu.cupy.array, lambda array: array.get(), longest=3000))


def test_out_must_lie_where_the_tensor_does(on_gpus):
    def body(gpu):
        with pytest.raises(hvd.HorovodInternalError, match=r"on the CPU, and the result .* GPU"):
            hvd.allgather(gpu.cupy.array(np.ones(2)), out=np.zeros(4))

    on_gpus(2, body)


def longest():
    """Enough elements for several segments, of the ring at least."""
    return 20_000 if hvd._runtime.current_world().settings.segment_bytes <= 1024 else 600_000


def get(array):
    return array.get()


def test_random_calls_equal_numpy(run):
    def body(gpu):
        seed = hvd.size() * 1000 + hvd.cross_size() * 10 + longest()
        options = {"longest": longest(), "wrap": gpu.scattered, "unwrap": get}
        cases.check_many(hvd.broadcast_object(seed), **options)

    run(body)


@pytest.mark.native
def test_sums_have_the_bits_of_the_cpu_path(run):
    def body(gpu):
        rng = np.random.default_rng(hvd.rank())
        lengths, dtypes = [5, 2100, longest() // 4], ["float16", "float32", "float64"]
        arrays = [rng.standard_normal(n).astype(dtype) for n in lengths for dtype in dtypes]
        large = np.full(9000, 60000, np.float16)  # even prescaled, its sum has to be guarded
        calls = hvd.grouped_allreduce, hvd.grouped_reducescatter
        for group, call in itertools.product([arrays, [*arrays, large]], calls):
            on_gpu = [gpu.cupy.array(array) for array in group]
            for factors in ({}, {"prescale_factor": 0.3, "postscale_factor": 1.1}):
                pairs = zip(call(on_gpu, **factors), call(group, **factors), strict=True)
                assert all(ours.get().tobytes() == cpu.tobytes() for ours, cpu in pairs)

    run(body)


@pytest.mark.parametrize(("hosts", "env"), [(None, {}), ("abab", {}), (None, RING | TINY)])
def test_a_float16_average_neither_loses_tiny_values_nor_overflows(on_gpus, hosts, env):
    def body(gpu):
        rng, tiny = np.random.default_rng(0), np.full(20_004, 2.0**-24, np.float16)
        for call, length in (hvd.grouped_allreduce, 20_004), (hvd.grouped_reducescatter, 5001):
            beside = np.arange(8), np.full(8, 60_000, np.float16)
            mean, _, large = call([gpu.cupy.array(each) for each in (tiny, *beside)])
            assert set(large.get().tolist()) == {60_000}
            assert mean.get().tolist() == [2.0**-24] * length
        # One value at either end, or in either half of a word, on only some ranks.
        for index, value in (0, 40_000), (9001, -40_000), (9002, 40_000), (20_003, -40_000):
            own = np.zeros_like(tiny)
            own[index] = value * (hvd.rank() % 2)
            assert hvd.allreduce(gpu.scattered(rng, own)).get()[index] == value / 2

    on_gpus(4, body, hosts=hosts, env=env)


def any_bits(rng, dtype, length):
    """Subnormals, infinities, NaNs and the extreme integers among them."""
    if dtype == "bool":
        return rng.integers(2, size=length).astype(bool)
    return np.frombuffer(rng.bytes(length * np.dtype(dtype).itemsize), dtype)


@pytest.mark.parametrize("env", [{}, RING], ids=["shared", "ring"])
def test_every_dtype_and_op_equals_the_cpu_path_on_any_bits(on_gpus, env):
    def body(gpu):
        rng = np.random.default_rng(hvd.rank())
        for dtype, op, scaled in itertools.product(cases.REDUCIBLE, cases.UFUNCS, (False, True)):
            if dtype == "bool" and (scaled or op == hvd.Average):
                continue
            if dtype.startswith("complex") and op in (hvd.Min, hvd.Max):
                continue
            if gpu.nccl and np.dtype(dtype).kind in "fc" and op not in (hvd.Min, hvd.Max):
                continue  # the order of the terms is NCCL's
            array = any_bits(rng, dtype, 4999)
            terms = {"op": op} | (
                {"prescale_factor": 0.7, "postscale_factor": -3} if scaled else {}
            )
            ours = hvd.allreduce(gpu.cupy.array(array), **terms).get()
            cpu = hvd.allreduce(array, **terms)
            if ours.dtype.kind == "c":
                ours, cpu = ours.view(ours.real.dtype), cpu.view(cpu.real.dtype)
            np.testing.assert_array_equal(ours, cpu, f"{dtype} {terms}", strict=True)

    on_gpus(3, body, env=env)


def test_heads_and_tails_at_every_alignment_stay_within_the_array(on_gpus):
    def body(gpu):
        for dtype, start in itertools.product(["uint8", "float16", "float64"], range(17)):
            for length in (1, 15, 16 * 1024 + 3):
                ramp = (np.arange(length + 40) % 50).astype(dtype)
                inside = slice(start, start + length)
                expected = ramp * (hvd.rank() + 1)
                summed, copied = gpu.cupy.array(expected), gpu.cupy.array(expected)
                hvd.allreduce_(summed[inside], op=hvd.Sum)
                hvd.broadcast_(copied[inside], 0)
                for result, factor in [(summed, 3), (copied, 1)]:
                    expected[inside] = ramp[inside] * factor
                    np.testing.assert_array_equal(result.get(), expected)

    on_gpus(2, body)


def test_tensors_longer_than_the_shared_buffers(on_gpus):
    def body(gpu):
        ramp = np.arange(1_500_000, dtype=np.int32)
        own, rank = gpu.cupy.array(ramp + hvd.rank()), hvd.rank()
        halves = np.split(ramp, 2)
        for result, expected in [
            (hvd.allreduce(own, op=hvd.Sum), 2 * ramp + 1),
            (hvd.reducescatter(own, op=hvd.Sum), 2 * halves[rank] + 1),
            (hvd.allgather(own), np.concatenate([ramp, ramp + 1])),
            (hvd.broadcast(own, 1), ramp + 1),
            (hvd.alltoall(own), np.concatenate([halves[rank], halves[rank] + 1])),
        ]:
            np.testing.assert_array_equal(result.get(), expected)

    on_gpus(2, body, env={"HVD_SEGMENT_BYTES": 4096})


def test_more_than_two_billion_elements(on_real_gpu):
    def body(gpu):
        array = gpu.cupy.ones((1 << 31) + 77, np.uint8)
        array[-1] = 5
        hvd.allreduce_(array, op=hvd.Sum, postscale_factor=2)
        assert (int(array[:-1].min()), int(array[:-1].max()), int(array[-1])) == (2, 2, 10)

    on_real_gpu(1, body)


@pytest.mark.native
@pytest.mark.parametrize("size", [2, 4])
def test_adasum_has_the_bits_of_the_cpu_path(on_gpus, size):
    def body(gpu):
        for dtype, length in [("float16", 1001), ("float32", 300_000), ("float64", 0)]:
            array = np.random.default_rng(hvd.rank()).standard_normal(length).astype(dtype)
            result = hvd.allreduce(gpu.late(array), op=hvd.Adasum)
            np.testing.assert_array_equal(result.get(), hvd.allreduce(array, op=hvd.Adasum))

    on_gpus(size, body)


def test_process_sets_and_host_arrays_run_side_by_side(on_gpus):
    def body(gpu):
        sets = [hvd.add_process_set(ranks) for ranks in ([0, 1, 2], [1, 3])]
        common, own = np.random.default_rng(7), np.random.default_rng(hvd.rank())
        drawn = [cases.draw(common) for _ in range(16)]
        for index, process_set in enumerate(sets):
            if process_set.included():
                rng = np.random.default_rng(index)
                drawn += [cases.draw(rng, process_set) for _ in range(6)]
        on_host = {id(case.own) for case in drawn[:16:2]}
        cases.check(
            drawn,
            own,
            shuffled=False,
            wrap=lambda _, x: x.copy() if id(x) in on_host else gpu.cupy.array(x),
            unwrap=lambda x: x if isinstance(x, np.ndarray) else x.get(),
        )
        for process_set in sets:
            hvd.remove_process_set(process_set)

    on_gpus(4, body)
