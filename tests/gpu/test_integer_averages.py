"""An integer Average of GPU arrays is right even where its sum does not fit the dtype."""

import pytest

from tests.collectives.test_integer_averages import TINY, check_averages


@pytest.mark.parametrize(("size", "hosts", "env"), [(2, None, {}), (3, "aab", TINY)])
def test_any_values_equal_pythons_mean(on_gpus, size, hosts, env):
    def body(gpu):
        check_averages(gpu.cupy.array, lambda array: array.get(), lengths=(1, 301))

    on_gpus(size, body, hosts=hosts, env=env)
