"""How horovodrun and horovod.run choose hosts, lay blame, and give up."""

import math
import os
import re
import shlex
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import horovod
from hvd._bootstrap.channel import Kind
from hvd.launch import cli
from hvd.launch._elastic import discovery as _discovery
from hvd.launch._elastic import root_cause
from hvd.launch._elastic.discovery import Discovery
from hvd.launch._elastic.pool import Pool
from hvd.launch._hosts import lists
from hvd.launch._job.monitor import Failure, Outcome
from hvd.launch._options.flags import parse
from hvd.launch._spec import Job

FAIL = """
    import os, sys
    import numpy as np
    import hvd
    hvd.init()

    @hvd.elastic.run
    def train(state):
        print("at", state.step, os.environ["HOROVOD_ELASTIC"])
        if state.step == 0:
            state.step = 7
            state.commit()
        {}

    train(hvd.elastic.ObjectState(step=0))
"""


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


def test_what_a_discovery_script_may_print():
    script = Path("my $(script)")  # with no line that names its interpreter
    script.write_text(r"printf '\357\273\277a:2\r\n\n# spare\nb\nc slots=0\na:2\n'; sleep 1 &")
    script.chmod(0o755)
    for command in (str(script), "echo a:2; echo b"):
        with closing(Discovery(command, default_slots=3)) as discovery:
            assert discovery.hosts == [("a", 2), ("b", 3)]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("./absent.sh", "status 127 .*absent.sh.*must be executable"),
        ("echo a; echo no quota >&2; exit 3", r"status 3 \(no quota\)"),
        ("echo a; echo -oProxyCommand=x", "line 2: '-oProxyCommand=x' is not a host name"),
        ("sleep 600", "gave no answer within 2 s"),
    ],
)
def test_a_discovery_script_must_work_at_first(command, message, monkeypatch):
    monkeypatch.setattr(_discovery, "_ANSWER_SECONDS", 2)
    with pytest.raises(ValueError, match=message):
        Discovery(command, 1)


def test_the_last_list_stands_while_the_script_fails(monkeypatch, capsys):
    monkeypatch.setattr(_discovery, "_PAUSE_SECONDS", 0.01)
    Path("hosts").write_text("a")
    with closing(Discovery("echo >>calls; cat hosts", 1)) as discovery:
        Path("hosts").unlink()
        calls = Path("calls").stat().st_size
        while Path("calls").stat().st_size < calls + 3:
            time.sleep(0.01)
        assert discovery.hosts == [("a", 1)]
    assert capsys.readouterr().err.count("its last list stands") == 1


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
    ("statuses", "reports", "lost", "blamed", "is_error"),
    [
        ({0: 139}, {}, ["127.0.0.3"], ["127.0.0.3"], False),
        ({0: 1, 1: 137}, {0: Kind.FAULT}, [], ["127.0.0.3"], False),
        ({0: 134}, {1: Kind.FAULT}, [], ["127.0.0.3"], True),
        ({0: 1, 1: 139}, {0: Kind.BYSTANDER}, [], ["127.0.0.3"], True),
        ({0: 1}, {0: Kind.BYSTANDER}, [], [], True),
    ],
    ids=["lost", "killed", "raised", "crashed", "mismatch"],
)
def test_a_host_is_not_blamed_for_the_failure_of_another(statuses, reports, lost, blamed, is_error):
    job = Job([], 2, lists.parse_list("127.0.0.2:1,127.0.0.3:1"), 30)
    outcome = Outcome(1, failures=[Failure(*failure, "") for failure in statuses.items()])
    verdict = root_cause.judge(job, outcome, reports, lambda _: lost)
    assert (list(verdict.hosts), verdict.is_error) == (blamed, is_error)


def test_a_job_that_gives_up_hands_over_its_commit(horovodrun, tmp_path):
    flags = ("-np", 2, "--min-np", 1, "--elastic-timeout", 600)
    result = horovodrun(*flags, script=FAIL.format("sys.exit(3)"), env={"TMPDIR": str(tmp_path)})
    assert result.returncode == 3
    folder = re.search("failed on every host.* HVD_COMMIT_DIR=(.*)", result.stderr)[1]
    result = horovodrun(*flags, script=FAIL.format(""), env={"HVD_COMMIT_DIR": folder})
    assert (result.returncode, result.stdout.count("at 7 1")) == (0, 2)


@pytest.mark.parametrize(
    ("flags", "starts", "message"),
    [((), 5, "failed 5 times without a commit"), (("--reset-limit", 1), 2, "reset limit of 1")],
)
def test_a_mismatch_excludes_no_host_and_is_not_tried_for_ever(horovodrun, flags, starts, message):
    script = FAIL.format("hvd.allreduce(np.ones(hvd.rank() + 1))")
    flags = ("--min-np", 2, "--output-filename", "logs", *flags)
    result = horovodrun(*flags, script=script, env={"HVD_COMMIT_DIR": "commits"})
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Excluding" not in result.stderr
    assert Path("logs/rank.1/stdout").read_text() == "at 0 1\n" + "at 7 1\n" * (starts - 1)


def test_hosts_are_not_awaited_for_ever(horovodrun):
    flags = ("-np", 2, "--host-discovery-script", "echo localhost", "--elastic-timeout", 0.5)
    result = horovodrun(*flags, "true")
    assert result.returncode == 1
    assert "needs 2 slots, and has 1. No more came within 0.5 s" in result.stderr


def test_run_leaves_out_a_dead_host_and_one_that_fails_outside_training(cluster, capsys):
    dead, broken, good = cluster.hosts
    cluster.lose(dead)

    def work():
        import hvd

        hvd.init()
        if os.environ["HOROVOD_HOSTNAME"] == broken:
            raise OSError("this GPU has fallen off the bus")
        hvd.elastic.run(lambda state: state.commit())(hvd.elastic.ObjectState())
        return os.environ["HOROVOD_HOSTNAME"], hvd.size()

    hosts = f"{dead}:1,{broken}:1,{good}:2"
    assert horovod.run(work, num_proc=3, min_num_proc=1, hosts=hosts) == [(good, 2)]
    assert re.findall(r"Excluding (\S+)\.", capsys.readouterr().err) == [dead, broken]


def test_run_follows_its_discovery_script():
    Path("hosts").write_text("localhost")

    def work():
        import hvd

        hvd.init()

        @hvd.elastic.run
        def train(state):
            Path("hosts").write_text("localhost:3")
            state.sizes = [*state.sizes, hvd.size()]  # never committed, and never lost
            while hvd.size() == 1:
                state.check_host_updates()
                time.sleep(0.01)
            return state.sizes

        return train(hvd.elastic.ObjectState(sizes=[]))

    assert horovod.run(work, max_num_proc=2, host_discovery_script="cat hosts") == [[1, 2]]
