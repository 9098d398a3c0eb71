"""Every collective against NumPy, under every algorithm and placement."""

import hashlib
import time
from functools import partial

import numpy as np
import pytest

import hvd
from tests.harness import cases

RING = {"HVD_ALGORITHM": "ring"}
TINY = {"HVD_SEGMENT_BYTES": 128}

# (ranks, each rank's host, settings)
LAYOUTS = [
    *[(size, None, env) for size in (1, 2, 3, 4, 7) for env in ({}, TINY, RING, RING | TINY)],
    (3, None, {"HVD_ALGORITHM": "doubling"} | TINY),
    (3, None, {"HOROVOD_FUSION_THRESHOLD": 0}),
    (3, "aab", TINY),
    (4, "aabb", {}),
    (4, "abab", TINY),
    (4, "abcd", {}),
    (7, "aabbbcc", TINY),
    (7, "abbbbcb", {}),
]


def describe(layout):
    size, hosts, env = layout
    return "-".join(map(str, [size, hosts or "one_host", *env.values()]))


def marked(layout):
    return pytest.param(layout, marks=[pytest.mark.quick] if layout[0] <= 4 else [])


@pytest.fixture(scope="module", params=[marked(layout) for layout in LAYOUTS], ids=describe)
def run(request, on_ranks):
    size, hosts, env = request.param
    return lambda function, *args: on_ranks(size, function, *args, hosts=hosts, env=env)


def longest():
    tiny = hvd._runtime.current_world().settings.segment_bytes < 1024
    return 6_000 if tiny else 400_000


def test_random_calls_equal_numpy(run):
    def body():
        seed = hvd.size() * 1000 + hvd.cross_size() * 10 + longest()
        cases.check_many(hvd.broadcast_object(seed), longest=longest())

    run(body)


def test_bits_depend_on_neither_rank_nor_timing_nor_fusion(run):
    def body():
        rng = np.random.default_rng(hvd.rank())
        lengths = [1, 5, 700, 1024, 1025, 2100, longest()]
        dtypes = ["float32", "float16", "float64"]
        tensors = [rng.standard_normal(n).astype(dtype) for n in lengths for dtype in dtypes]

        def digest(results):
            return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()

        def delayed():
            handles = {}
            for index in rng.permutation(len(tensors)):
                time.sleep(rng.choice([0, 0, 0.003]))
                handles[index] = hvd.allreduce_async(tensors[index], name=str(index))
            return [hvd.synchronize(handles[index]) for index in range(len(tensors))]

        alone = [hvd.allreduce(tensor) for tensor in tensors]
        for tensor, result in zip(tensors, alone, strict=True):
            exact = hvd.allgather(tensor[None]).astype(np.float64).mean(0)
            np.testing.assert_allclose(result, exact, rtol=0, atol=8 * np.finfo(tensor.dtype).eps)
        return {digest(r) for r in (alone, hvd.grouped_allreduce(tensors), delayed(), delayed())}

    assert len(set.union(*run(body))) == 1


def test_many_small_tensors_get_the_bits_that_each_would_alone(run):
    def body():
        rng = np.random.default_rng(hvd.rank())
        lengths = np.random.default_rng(0).integers(0, min(2000, longest() // 50), 100)
        for dtype in ("float32", "float16", "complex128"):
            tensors = [(rng.standard_normal(n) * 100).astype(dtype) for n in lengths]
            for together, alone in (
                (hvd.grouped_allreduce, hvd.allreduce),
                (hvd.grouped_reducescatter, hvd.reducescatter),
            ):
                fused = together(tensors, prescale_factor=0.3)
                for tensor, result in zip(tensors[::7], fused[::7], strict=True):
                    assert alone(tensor, prescale_factor=0.3).tobytes() == result.tobytes()

    run(body)


@pytest.mark.parametrize("hosts", ["a", "aa", "aaa", "aaaa", "abc", "abab", "abbbbcb"])
def test_a_small_collective_needs_only_its_round(on_ranks, hosts):
    def body():
        rank, size, engine = hvd.rank(), hvd.size(), hvd.global_process_set._engine
        inputs = np.arange(size * size * 6, dtype=np.float16).reshape(size, 2 * size, 3)
        own, shares = inputs[rank], inputs.reshape(size, size, 2, 3)[:, rank]
        calls = [
            (lambda: hvd.allgather(own), np.concatenate(inputs)),
            (lambda: hvd.allgather(own, out=np.concatenate(inputs) * 0), np.concatenate(inputs)),
            (lambda: hvd.grouped_allgather([own[:0], own, own[1]])[2], inputs[:, 1].ravel()),
            (lambda: hvd.alltoall(own), np.concatenate(shares)),
            (lambda: hvd.synchronize(hvd.alltoall_async(own))[1], [2] * size),
            (lambda: hvd.alltoall(same := own.copy(), out=same), np.concatenate(shares)),
            *[(partial(hvd.broadcast, own, root), inputs[root]) for root in range(size)],
            (lambda: hvd.broadcast_(own.copy(), size // 2), inputs[size // 2]),
        ]
        if len(set(hosts)) == 1 and size <= 3:
            expected = np.array_split(inputs[:, 1:].sum(0), size)[rank]
            calls.append((lambda: hvd.reducescatter(own[1:], op=hvd.Sum), expected))
        for call, expected in calls:
            before = engine.counters["inline_requests"]
            np.testing.assert_array_equal(call(), expected)
            assert engine.counters["inline_requests"] == before + 1

    on_ranks(len(hosts), body, hosts=hosts)


def test_a_float16_average_survives_a_sum_that_would_overflow(run):
    def body():
        for length in (3, longest()):
            tensor = np.full(length, 49152, np.float16)
            np.testing.assert_array_equal(hvd.allreduce(tensor), tensor)
            np.testing.assert_array_equal(hvd.reducescatter(tensor), 49152)

    run(body)


def test_a_float16_average_keeps_the_smallest_values(run):
    def body():
        tensor = np.full(longest(), 2.0**-24, np.float16)
        np.testing.assert_array_equal(hvd.allreduce(tensor), tensor)
        np.testing.assert_array_equal(hvd.reducescatter(tensor), tensor[0])
        # One rank's large value must make all ranks scale their partial sums.
        tensor[:] = 8 * hvd.size()
        tensor[0] *= 1 if hvd.rank() else 1024
        np.testing.assert_array_equal(hvd.allreduce(tensor)[1:], 8 * hvd.size())

    run(body)


def test_a_tensor_listed_twice_is_reduced_once(run):
    def body():
        tensor = np.ones(longest(), np.float32)
        assert all(x is tensor for x in hvd.grouped_allreduce_([tensor, tensor], op=hvd.Sum))
        np.testing.assert_array_equal(tensor, hvd.size())
        with pytest.raises(ValueError, match="tensors 1 and 0 of the group overlap"):
            hvd.grouped_allreduce_([tensor[2:], tensor[:3]])

    run(body)


@pytest.mark.parametrize("size", [2, 3, 4, 7])
def test_the_ring_sends_the_fewest_bytes_possible(on_ranks, size):
    total = 4 * 3 * 7 * 64 * 1000

    def body():
        engine = hvd.global_process_set._engine
        tensor = np.ones(total, np.uint8)
        sent = [engine.counters["data_bytes"]]
        for call in (hvd.allreduce, hvd.reducescatter, lambda x: hvd.allgather(x[: total // size])):
            call(tensor)
            sent.append(engine.counters["data_bytes"])
        return np.diff(sent).tolist()

    lap = total * (size - 1) // size
    assert on_ranks(size, body, env=RING) == [[2 * lap, lap, lap]] * size


@pytest.mark.parametrize("tensors", [1, 192])
@pytest.mark.parametrize("hosts", ["aaaa", "aabb", "abbb", "abc", "abcd", "abcabca"])
def test_a_host_sends_no_more_than_one_rank_would(on_ranks, hosts, tensors):
    total = 3 << 19

    def body():
        engine = hvd.global_process_set._engine
        before = engine.counters
        hvd.grouped_allreduce(np.ones((tensors, total // tensors), np.uint8), op=hvd.Sum)
        assert engine.counters["round_bytes"] - before["round_bytes"] < 10_000
        return engine.counters["data_bytes"] - before["data_bytes"]

    sent = on_ranks(len(hosts), body, hosts=hosts)
    count = len(set(hosts))
    for host in set(hosts):
        by_host = sum(n for n, where in zip(sent, hosts, strict=True) if where == host)
        assert by_host == 2 * total * (count - 1) // count


def test_an_inline_gather_or_broadcast_sends_only_what_is_known(on_ranks):
    def body():
        engine, sent = hvd.global_process_set._engine, []
        for call in (hvd.allgather, partial(hvd.broadcast, root_rank=2)):
            before = engine.counters["round_bytes"]
            call(np.ones(8000, np.uint8))
            sent.append((engine.counters["round_bytes"] - before) // 8000)
        return sent

    assert on_ranks(4, body, hosts="abcd") == [[3, 0], [3, 0], [3, 2], [3, 1]]


def test_small_16_bit_floats_travel_wide_only_until_they_are_summed(on_ranks):
    def body():
        engine = hvd.global_process_set._engine
        before = engine.counters["data_bytes"]
        hvd.grouped_allreduce(np.ones((64, 1024), np.float16))
        return engine.counters["data_bytes"] - before

    assert on_ranks(4, body, hosts="abcd") == [3 * 64 * 2048 * 3 // 4] * 4


@pytest.mark.parametrize("size", [1, 2, 4])
def test_adasum_follows_its_formula(on_ranks, size):
    def body():
        for dtype, tolerance in [("float64", 1e-12), ("float32", 1e-5), ("float16", 2e-2)]:
            for length in (1, 3, 1001, 300_000):
                inputs = np.random.default_rng(length).standard_normal((size, length)).astype(dtype)
                inputs[1:2] = 0 if length == 3 else inputs[1:2]
                result = hvd.allreduce(inputs[hvd.rank()], op=hvd.Adasum, postscale_factor=0.5)
                expected = cases.adasum(inputs.astype(float)) / 2
                np.testing.assert_allclose(result, expected, atol=tolerance)
                assert (hvd.allgather(result[None]) == result).all()

    on_ranks(size, body)
