"""An elastic job's options, its pool of hosts, and the root cause of a failure."""

import math
import re
import shlex
import sys
import time

import pytest

from hvd._bootstrap.channel import Message
from hvd.launch import cli
from hvd.launch._elastic import root_cause
from hvd.launch._elastic.pool import Pool
from hvd.launch._hosts import lists
from hvd.launch._job import Failure, Outcome
from hvd.launch._options.flags import parse
from hvd.launch._spec import JobSpec


def described(flags):
    return cli._describe(parse(shlex.split(f"{flags} true")))[1]


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("-np 4 --min-np 2 --max-np 8 -H a:4,b:4", (4, 2, 8)),
        ("-np 4 --host-discovery-script d", (4, 4, sys.maxsize)),
        ("--min-np 2 --max-np 2", (2, 2, 2)),
        ("-np 1 --min-np 2", (2, 2, sys.maxsize)),
    ],
)
def test_the_sizes_of_a_job(flags, sizes):
    options = described(flags)
    assert (options.first, options.least, options.most) == sizes


def test_time_limits_come_from_flags_or_variables(monkeypatch):
    monkeypatch.setenv("HOROVOD_ELASTIC_TIMEOUT", "7")
    monkeypatch.setenv("HOROVOD_GLOO_TIMEOUT_SECONDS", "8")
    for flags, limits in [("", (7, 8)), ("--elastic-timeout 1 --gloo-timeout-seconds 2", (1, 2))]:
        options = described(f"--min-np 1 {flags}")
        assert (options.wait_seconds, options.silence_seconds) == limits


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-np 0", "minimum number of ranks is 0"),
        ("-np 0 --min-np 1", "number of ranks is 0"),
        ("-np 3 --min-np 1 --max-np 2", "is 2, but the job starts with 3"),
        ("-np 3 --min-np 1 -H a:1,b:1", "the hosts have 2 slots"),
        ("--host-discovery-script d", "number of ranks is missing"),
        ("--min-np 1 --slots-per-host 0", "slots per host is 0"),
        ("--min-np 1 --reset-limit -1", "reset limit is -1"),
        ("--min-np 1 --elastic-timeout nan", "elastic timeout is nan"),
        ("--min-np 1 --blacklist-cooldown-range 9 1", "the lower one first"),
        ("--min-np 1 --blacklist-cooldown-range 1 3601", "from 1 to 3600"),
    ],
)
def test_wrong_flags_are_refused(flags, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        described(flags)


@pytest.mark.parametrize(
    ("listed", "current", "expected"),
    [
        ("a:2,b:3", "", "a:2,b:2"),
        ("c:4,b:3,a:4", "a:2,b:2", "a:2,b:2"),  # a full job has no reason to move
        ("c:1,b:3", "a:2,b:2", "b:3,c:1"),
        ("a:1,b:2", "a:2,b:2", "a:1,b:2"),
    ],
)
def test_ranks_stay_where_they_are(listed, current, expected):
    pool = Pool(lambda: lists.parse_list(listed), None)
    assert pool.placement(4, lists.parse_list(current)) == lists.parse_list(expected)


def test_an_excluded_host_keeps_its_living_ranks_and_gets_no_more():
    pool, alive = Pool(lambda: lists.parse_list("a:3,b:2"), None), lists.parse_list("a:2,b:1")
    pool.exclude("a")
    assert pool.placement(9, alive, are_alive=True) == lists.parse_list("a:2,b:2")
    assert pool.placement(9, alive) == lists.parse_list("b:2")
    assert (pool.slots_in_prospect(alive), pool.slots_in_prospect()) == (4, 2)


def test_a_failed_host_cools_down_for_longer_each_time(monkeypatch):
    hosts = lists.parse_list("a:1,b:1")
    pool, strict = Pool(lambda: hosts, (10, 50)), Pool(lambda: hosts, None)
    assert [pool.exclude("a") for _ in range(4)] == [10, 20, 40, 50]
    assert strict.exclude("a") == math.inf
    assert pool.placement(2, []) == hosts[1:]
    later = time.monotonic() + 51
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert (pool.placement(2, []), strict.placement(2, [])) == (hosts, hosts[1:])


@pytest.mark.parametrize(
    ("statuses", "reports", "lost", "excluded", "is_error"),
    [
        ({0: 139}, {}, ["127.0.0.3"], ["127.0.0.3"], False),
        ({0: 1, 1: 137}, {0: Message.FAULT}, [], ["127.0.0.3"], False),
        ({0: 134}, {1: Message.FAULT}, [], ["127.0.0.3"], True),
        ({0: 1, 1: 139}, {0: Message.SECONDARY_FAILURE}, [], ["127.0.0.3"], True),
        ({0: 1}, {0: Message.SECONDARY_FAILURE}, [], [], True),
    ],
    ids=["lost", "killed", "raised", "crashed", "mismatch"],
)
def test_a_host_is_not_excluded_for_the_failure_of_another(
    statuses, reports, lost, excluded, is_error
):
    job = JobSpec([], 2, lists.parse_list("127.0.0.2:1,127.0.0.3:1"), 30)
    outcome = Outcome(1, failures=[Failure(*failure, "") for failure in statuses.items()])
    cause = root_cause.find(job, outcome, reports, lambda _: lost)
    assert (list(cause.hosts), cause.is_error) == (excluded, is_error)
