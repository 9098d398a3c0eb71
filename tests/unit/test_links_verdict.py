"""Surveys of simulated clusters: what they find, and how they put it."""

import itertools
import json
import random

import pytest

from hvd.bench._links import text
from hvd.bench._links.document import document
from hvd.bench._links.heat_map import draw
from hvd.bench._links.measuring import Reading
from hvd.bench._links.schedule import tournament
from hvd.bench._links.survey import survey

SEEDS = range(16)
SIZES = [3, 4, 5, 6, 7, 8, 17]


def simulate(hosts, seed=0, *, send=(), receive=(), links=(), delay=(), noise=0.04, name="n{}"):
    """Of 10 Gbit/s and 20 us. Faults are parts of that rate, and microseconds for hosts or pairs.

    Readings scatter, and with a chance of `noise` are far worse.
    """
    send, receive, links, delay = map(dict, (send, receive, links, delay))
    rng = random.Random(seed)

    def read(link):
        a, b = link
        part = min(send.get(a, 1), receive.get(b, 1), links.get(link, 1))
        latency = 20 + sum(delay.get(key, 0) for key in (a, b, link, link[::-1]))
        upset = rng.uniform(0.02, 0.8) if noise and rng.random() < noise else 1
        luck = upset * rng.uniform(0.94, 1) if noise else 1
        return Reading(10 * part * luck, latency / luck)

    def measure(steps):
        return {link: read(link) for step in steps for link in step}

    names = [name.format(host) for host in range(hosts)]
    return survey(names, tournament(hosts, 31, seed), 0.7, measure, lambda _: None)


def found(result):
    summary = document(result)
    assert summary["slow_hosts"] == [
        *dict.fromkeys(x["host"] for x in summary["slow_host_details"])
    ]
    hosts = [f"{x['host']} {x['direction']}" for x in summary["slow_host_details"]]
    return hosts + sorted(f"{x['from']}>{x['to']}" for x in summary["slow_links"])


def racks(hosts, part):
    pairs = itertools.permutations(range(hosts), 2)
    return {(a, b): part for a, b in pairs if (a < hosts // 2) != (b < hosts // 2)}


@pytest.mark.parametrize("hosts", SIZES)
def test_noise_names_nobody(hosts):
    results = [simulate(hosts, seed) for seed in SEEDS]
    assert not any(map(found, results))
    assert any(result.cleared for result in results)


@pytest.mark.parametrize("hosts", SIZES)
@pytest.mark.parametrize("ways", [["sending"], ["receiving"], ["sending", "receiving"]], ids=str)
def test_a_host_at_half_rate_is_named_with_its_direction(hosts, ways):
    for seed in SEEDS:
        host = seed % hosts
        send, receive = ({host: 0.5} if way in ways else {} for way in ("sending", "receiving"))
        result = simulate(hosts, seed, send=send, receive=receive)
        assert found(result) == [f"n{host} {way}" for way in ways]
        for finding in document(result)["slow_host_details"]:
            assert finding["ratio_to_median"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("hosts", SIZES)
def test_a_slow_link_is_not_blamed_on_its_hosts(hosts):
    for seed in SEEDS:
        a, b = random.Random(seed).sample(range(hosts), 2)
        links = dict.fromkeys([(a, b), (b, a)][: 1 + seed % 2], 0.5)
        assert found(simulate(hosts, seed, links=links)) == sorted(f"n{a}>n{b}" for a, b in links)


@pytest.mark.parametrize("hosts", SIZES[1:])
def test_two_slow_hosts(hosts):
    slow = {0: 0.5, 2: 0.1}
    for seed in SEEDS:
        result = simulate(hosts, seed, send=slow, receive=slow, noise=0.04 * (hosts > 4))
        assert found(result) == ["n0 sending", "n0 receiving", "n2 sending", "n2 receiving"]


@pytest.mark.parametrize(("part", "named"), [(1, []), (0.3, ["n1 sending"])])
def test_load_that_sets_in_and_stays_names_nobody_and_hides_nobody(part, named):
    steps = tournament(5, 31, seed=0)
    rates = itertools.chain([10] * (len(steps) - 2), itertools.repeat(5))

    def measure(steps):
        return {
            (a, b): Reading(min(rate, 10 * part if a == 1 else 10), 20)
            for step, rate in zip(steps, rates, strict=False)
            for a, b in step
        }

    assert found(survey([f"n{i}" for i in range(5)], steps, 0.7, measure, print)) == named


def test_a_host_is_not_blamed_for_its_slow_peers():
    assert found(simulate(3, send={0: 0.5, 1: 0.5}, noise=0)) == ["n0 sending", "n1 sending"]


def test_a_slow_host_explains_only_links_that_are_as_fast_as_it():
    result = simulate(6, send={1: 0.5}, links={(1, 2): 0.1, (3, 4): 0.5})
    assert found(result) == ["n1 sending", "n1>n2", "n3>n4"]


def test_a_host_at_the_threshold_is_not_taken_for_some_slow_links():
    outcomes = {tuple(found(simulate(8, seed, send={1: 0.685}))) for seed in SEEDS}
    assert outcomes <= {(), ("n1 sending",)}


@pytest.mark.parametrize("hosts", [4, 5, 8, 32, 200])
def test_a_slow_trunk_is_told_as_groups(hosts):
    result = simulate(hosts, links=racks(hosts, 0.4))
    summary = document(result)
    first, second = summary["hosts"][: hosts // 2], summary["hosts"][hosts // 2 :]
    assert (summary["slow_hosts"], summary["groups"]) == ([], {"bandwidth": [first, second]})
    assert "between 2 groups" in summary["verdict"][0]
    assert len(summary["verdict"]) == 3


@pytest.mark.parametrize("hosts", SIZES)
def test_high_latency(hosts):
    for seed in SEEDS:
        assert found(simulate(hosts, seed, delay={1: 500})) == ["n1 both"]
        assert found(simulate(hosts, seed, delay={(0, 2): 500})) == ["n0>n2", "n2>n0"]
        assert found(simulate(hosts, seed, delay={1: 100})) == []


def test_a_sample_finds_a_slow_host_and_stays_readable():
    result = simulate(300, receive={123: 0.5})
    assert found(result) == ["n123 receiving"]
    assert "This was a sample" in text.verdict(result)
    lines = text.matrices(result).splitlines()
    assert len(lines) < 140
    assert max(map(len, lines)) <= 100
    summary = json.loads(json.dumps(document(result), allow_nan=False))
    assert summary["sampled"]
    assert [sum(map(bool, row)) for row in summary["latency_us"]] == [31] * 300


def test_two_hosts_get_no_verdict():
    summary = document(simulate(2, send={0: 0.1}))
    assert (summary["judged"], summary["slow_hosts"], summary["slow_links"]) == (False, [], [])
    assert "no median" in summary["verdict"][0]


def test_the_words():
    links = {(2, 3): 0.25, (4, 5): 0.5, (5, 4): 0.6}
    result = simulate(
        8, send={0: 0.5}, receive={0: 0.4}, links=links, delay={1: 380, (6, 7): 980}, noise=0
    )
    assert text.findings(result) == [
        "Slow host: n0 sends at 5.00 Gbit/s (50% of the median) and receives at 4.00 Gbit/s "
        "(40% of the median).",
        "Slow link: n2 -> n3 runs at 2.50 Gbit/s (25% of the median), in that direction only.",
        "Slow link: n4 -> n5 runs at 5.00 Gbit/s (50% of the median), and back at 6.00 Gbit/s "
        "(60% of the median).",
        "Slow host: n1 has a latency of 400 us (20.0 times the median).",
        "Slow link: n6 <-> n7 has a latency of 1000 us (50.0 times the median).",
    ]


def test_rows_are_senders():
    result = simulate(3, links={(0, 2): 0.5}, noise=0)
    assert document(result)["bandwidth_gbit_per_s"] == [
        [None, 10, 5],
        [10, None, 10],
        [10, 10, None],
    ]
    assert ["n0", "-", "10.0", "5.00"] in map(str.split, text.matrices(result).splitlines())


@pytest.mark.parametrize("hosts", [3, 300])
def test_a_heat_map_labels_the_slow_host_as_text(hosts):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        picture = draw("", simulate(hosts, send={2: 0.5}, name=r"$\bad{}$"), "svg")
    assert picture.decode().count(r">$\bad2$<") == 4
