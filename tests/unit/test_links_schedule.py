import itertools
import random
from collections import Counter

import pytest

from hvd.bench._links.schedule import steps_for, tournament


def links_in(steps):
    for step in steps:
        hosts = [host for link in step for host in link]
        assert len(hosts) == len(set(hosts))
    return sorted(link for step in steps for link in step)


@pytest.mark.parametrize("hosts", range(2, 33))
def test_every_link_is_measured_once_in_a_linear_number_of_steps(hosts):
    steps = tournament(hosts, 31, seed=hosts)
    assert links_in(steps) == list(itertools.permutations(range(hosts), 2))
    assert len(steps) <= 2 * hosts


@pytest.mark.parametrize("hosts", [33, 34, 201, 2048])
def test_a_sample_gives_every_host_its_share_of_peers(hosts):
    links = links_in(tournament(hosts, 31, seed=0))
    assert links == sorted({link[::-1] for link in links})
    peers = Counter(sender for sender, _ in links)
    assert len(peers) == hosts
    assert set(peers.values()) <= {30, 31}


def test_the_seed_decides_the_sample():
    assert tournament(100, 5, seed=1) == tournament(100, 5, seed=1) != tournament(100, 5, seed=2)


@pytest.mark.parametrize("count", [1, 64, 65, 500])
def test_few_suspects_are_measured_alone_and_many_together(count):
    links = random.Random(count).sample(list(itertools.permutations(range(30), 2)), count)
    steps = steps_for(links)
    assert links_in(steps) == sorted(links)
    busiest = max(Counter(host for link in links for host in link).values())
    assert len(steps) == count if count <= 64 else len(steps) < 2 * busiest
