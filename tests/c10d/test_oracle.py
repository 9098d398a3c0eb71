"""Random calls, groups, dtypes, ops and strides give what Gloo gives."""

import inspect
import random

import pytest

from tests.c10d.groups import on_group

__all__ = ["on_group"]


@pytest.mark.parametrize(
    ("size", "hosts", "count"), [(2, None, 500), (4, None, 300), (4, "abab", 200)], ids=str
)
def test_random_calls_equal_gloos(on_group, size, hosts, count):
    def body(torch, dist, rank):
        from tests.c10d import draws

        rng = random.Random(count)
        can_shuffle = "sort_ranks" in inspect.signature(dist.new_group).parameters
        order = {"sort_ranks": False} if can_shuffle else {}
        groups = [(dist.group.WORLD, dist.new_group(backend="gloo"))]
        for members in (rng.sample(range(size), length) for length in range(1, size + 1)):
            groups.append([dist.new_group(members, backend=b, **order) for b in ("hvd", "gloo")])
        made = set()
        for index in range(count):
            ours, gloos = rng.choice(groups)
            if ours != dist.GroupMember.NON_GROUP_MEMBER:
                made.add(draws.check(f"{count}.{index}", ours, gloos))
        return len(made), len(draws.GLOO_HAS + draws.GLOO_LACKS)

    for made, known in on_group(size, body, hosts=hosts):
        assert made == known
