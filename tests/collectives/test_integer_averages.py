"""An integer Average is right even where its sum does not fit the dtype."""

import numpy as np
import pytest

import hvd
from tests.harness.cases import INTEGERS

TINY = {"HVD_SEGMENT_BYTES": 128}


def mean(inputs):
    """In Python's own integers, truncated toward zero."""
    totals = [sum(column) for column in zip(*(row.tolist() for row in inputs), strict=True)]
    means = [abs(total) // len(inputs) * (-1 if total < 0 else 1) for total in totals]
    return np.array(means, inputs[0].dtype)


def check_averages(wrap=np.array, unwrap=np.asarray, lengths=(1, 67, 9001)):
    rng = np.random.default_rng(0)
    size, rank = hvd.size(), hvd.rank()
    for dtype in INTEGERS:
        limits = np.iinfo(dtype)
        for length in lengths:
            inputs = rng.integers(limits.min, limits.max, (size, length), dtype, endpoint=True)
            inputs[:, -1], inputs[:, 0] = limits.min, limits.max
            expected = mean(inputs)
            for result, wanted in [
                (hvd.allreduce(wrap(inputs[rank])), expected),
                (hvd.allreduce_(wrap(inputs[rank])), expected),
                (hvd.reducescatter(wrap(inputs[rank])), np.array_split(expected, size)[rank]),
            ]:
                np.testing.assert_array_equal(unwrap(result), wanted, strict=True)


@pytest.mark.parametrize(
    ("size", "hosts", "env"),
    [(2, None, {}), (3, "aab", TINY), (3, None, {"HVD_ALGORITHM": "ring"})],
)
def test_any_values_equal_pythons_mean(on_ranks, size, hosts, env):
    on_ranks(size, check_averages, hosts=hosts, env=env)


def test_one_large_input_is_enough_in_a_group_and_with_factors(on_ranks):
    def body():
        own = np.array([255 if hvd.rank() == 1 else 15], np.uint8)
        results = hvd.grouped_allreduce([own, own.astype(np.float32), own.astype(np.int64)])
        assert [result.item() for result in results] == [95, 95, 95]
        assert hvd.allreduce(own, postscale_factor=0.5).item() == 47
        assert hvd.allreduce(own, postscale_factor=3).item() == 255
        assert hvd.allreduce(np.int8(-30), prescale_factor=4) == -120

    on_ranks(3, body)


def test_a_joined_rank_counts_as_zeros(on_ranks):
    def body():
        if hvd.rank() > 0:
            assert hvd.allreduce(np.uint8(240)) == 160
        hvd.join()

    on_ranks(3, body)


def test_a_tensor_that_might_overflow_costs_the_others_in_its_group_nothing(on_ranks):
    def run():
        tiny = np.full(200_000, 2.0**-24, np.float16)
        for large in np.uint8([200, 200]), np.float16([60_000, 60_000 * hvd.rank()]):
            for call in hvd.grouped_allreduce, hvd.grouped_reducescatter:
                small, mean = call([tiny, large])
                assert set(small.tolist()) == {2.0**-24}
                assert set(mean.tolist()) <= {200, 60_000, 30_000}

    on_ranks(2, run, hosts="ab")
