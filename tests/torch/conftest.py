import functools

import pytest

from tests.torch.oracle import assert_like_one_process


@pytest.fixture
def check(on_ranks):
    def run(loop, *args, size=3, **options):
        on_ranks(size, functools.partial(assert_like_one_process, **options), loop, *args)

    return run
