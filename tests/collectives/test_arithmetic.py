"""Rounding, special values and the vector paths."""

import numpy as np
import pytest

import hvd
from hvd import _core
from tests.harness import cases

# Small tensors ride in the round, and large ones go through shared memory.
LENGTHS = (67, 70_001)


@pytest.fixture(scope="module", params=_core.vector_paths())
def on_two_ranks(request, on_ranks):
    return lambda function: on_ranks(2, function, env={"HVD_VECTOR_PATH": request.param})


def assert_same(result, expected):
    """Equal bits, but for which NaN it is."""
    np.testing.assert_array_equal(result, expected, strict=True)
    known = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(result[known]), np.signbit(expected[known]))


def test_each_path_equals_numpy(on_two_ranks):
    on_two_ranks(lambda: cases.check_many(seed=5, batches=24))


def test_each_path_copies_between_any_two_alignments(on_two_ranks):
    def body():
        rng = np.random.default_rng(0)
        data = rng.integers(1, 256, (2, 5 << 20), np.uint8)
        # The last is written past the caches.
        for length in (1023, 1024, 9001, (4 << 20) + 77):
            for start, into in rng.integers(1, 4096, (6, 2)):
                room = np.zeros(2 * length + 4097, np.uint8)
                parts = data[:, start : start + length]
                hvd.allgather(parts[hvd.rank()], out=room[into : into + 2 * length])
                assert np.array_equal(np.trim_zeros(room), parts.ravel())

    on_two_ranks(body)


def test_every_float16_is_summed_and_scaled_as_in_numpy(on_two_ranks):
    def body():
        every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
        a, b = every, np.random.default_rng(0).permutation(every)
        own = (a, b)[hvd.rank()]
        with np.errstate(all="ignore"):
            assert_same(hvd.allreduce(own, op=hvd.Sum), a + b)
            assert_same(hvd.allreduce(own, op=hvd.Product), a * b)

            def scaled(x, factor):
                return (x.astype(np.float32) * np.float32(factor)).astype(np.float16)

            result = hvd.allreduce(own, op=hvd.Sum, prescale_factor=0.3, postscale_factor=1.7)
            assert_same(result, scaled(scaled(a, 0.3) + scaled(b, 0.3), 1.7))

    on_two_ranks(body)


def test_every_bfloat16_is_summed_as_in_torch(on_two_ranks):
    def body():
        import torch

        a = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
        b = a[torch.randperm(len(a), generator=torch.Generator().manual_seed(0))]
        result = hvd.allreduce((a, b)[hvd.rank()], op=hvd.Sum)
        assert result.dtype == torch.bfloat16
        assert_same(result.float().numpy(), (a + b).float().numpy())

    on_two_ranks(body)


def test_min_and_max_keep_a_nan_from_either_side(on_two_ranks):
    def body():
        for dtype in cases.FLOATS:
            for length in LENGTHS:
                inputs = np.random.default_rng(1).choice([np.nan, -np.inf, 1, 2], (2, length))
                inputs = inputs.astype(dtype)
                assert_same(hvd.allreduce(inputs[hvd.rank()], op=hvd.Min), inputs.min(0))
                assert_same(hvd.allreduce(inputs[hvd.rank()], op=hvd.Max), inputs.max(0))

    on_two_ranks(body)


def test_one_rank_flushing_subnormals_changes_no_result(on_two_ranks):
    def body():
        import torch

        tensors = [np.ones(length, np.int32).view(np.float32) for length in LENGTHS]
        torch.set_flush_denormal(hvd.rank() == 0)
        try:
            results = [hvd.allreduce(tensor, op=hvd.Sum) for tensor in tensors]
            assert (tensors[0] + tensors[0]).view(np.int32)[0] == (0, 2)[hvd.rank()]
        finally:
            torch.set_flush_denormal(False)
        assert all((result.view(np.int32) == 2).all() for result in results)

    on_two_ranks(body)


def test_integer_averages_are_exact_and_truncate_toward_zero(on_ranks):
    def body():
        big = 2**60 + 1
        own = np.array([big, -1 if hvd.rank() else 0, 1])
        assert hvd.allreduce(own).tolist() == [big, 0, 1]
        assert hvd.allreduce(np.int8(10), op=hvd.Sum, postscale_factor=100) == 127

    on_ranks(7, body)


def test_16_bit_floats_are_summed_in_float32(on_ranks):
    def body():
        # In float16, 2048 + 1 is 2048.
        for length in LENGTHS:
            own = np.full(length, 1 if hvd.rank() else 2048, np.float16)
            np.testing.assert_array_equal(hvd.allreduce(own, op=hvd.Sum), 2054)

    on_ranks(7, body)


@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_every_collective_takes_bfloat16(on_ranks, algorithm):
    def body():
        import torch

        for length in (6, 60_000):
            inputs = (torch.arange(length) % 50 + torch.arange(3)[:, None]).to(torch.bfloat16)
            own, rank = inputs[hvd.rank()], hvd.rank()
            for result, expected in [
                (hvd.allreduce(own), inputs[1]),
                (hvd.reducescatter(own, op=hvd.Sum), inputs.sum(0).chunk(3)[rank]),
                (hvd.allgather(own), inputs.flatten()),
                (hvd.broadcast(own, 2), inputs[2]),
                (hvd.alltoall(own), inputs.chunk(3, dim=1)[rank].flatten()),
            ]:
                torch.testing.assert_close(result, expected, atol=0, rtol=0)

    on_ranks(3, body, env={"HVD_ALGORITHM": algorithm})
