"""horovodrun's side of recovery in place. The workers ask for their places, and train nothing."""

import os
import re
import sys
import textwrap
from pathlib import Path

import pytest

import horovod

# `place()` leaves a generation for the next, and `news()` waits for a change of hosts.
WORKER = """
import json, os, sys, time
from pathlib import Path
from hvd._bootstrap import Caller, Message

caller, me, last = Caller(os.environ["HVD_STORE"]), int(os.environ["HVD_WORKER"]), -1

def until(condition):
    while not (value := condition()):
        time.sleep(0.01)
    return value

def place():
    global last
    found = json.loads(until(lambda: caller.ask(Message.PLACE, b"%d" % last)))
    if (last := found["generation"]) is None:
        print("worker", me, "dismissed")
        sys.exit(0)
    size = int(found["variables"]["HOROVOD_SIZE"])
    print(f"worker {me} in {last}: size {size}")
    caller.ask(Message.SET, b"%d/%d\\0here" % (last, me))
    Path(f"placed.{me}.{last}.{size}").touch()
    until(lambda: len(list(Path().glob(f"placed.*.{last}.{size}"))) >= size)

def news():
    until(lambda: caller.ask(Message.NEWS))

def offer(hosts):
    Path(f"hosts.{me}").write_text(hosts)
    Path(f"hosts.{me}").replace("hosts")
"""
DISCOVERING = ("--host-discovery-script", "cat hosts", "--output-filename", "logs")


def worker(source):
    return WORKER + textwrap.dedent(source)


def logs():
    return [file.read_text().splitlines() for file in sorted(Path("logs").glob("*/stdout"))]


def test_survivors_go_on_at_once_and_a_newcomer_joins_when_it_is_ready(horovodrun, fake_ssh):
    fake_ssh()
    Path("hosts").write_text("localhost:2\n127.0.0.2:1")
    script = worker("""
        if me < 3:
            place()
            if me == 0:
                offer("127.0.0.3:1\\nlocalhost:2\\n127.0.0.2:1")
                os.kill(os.getpid(), 9)
            place()
            assert not caller.ask(Message.GET, b"0/0"), "old keys are kept"
            Path("recovered").touch()
            news()
        until(Path("recovered").exists)
        place()
    """)
    result = horovodrun("-np", 3, "--min-np", 2, *DISCOVERING, script=script)
    assert result.returncode == 0
    assert logs() == [
        ["worker 0 in 0: size 3", "worker 1 in 1: size 2", "worker 1 in 2: size 3"],
        ["worker 1 in 0: size 3", "worker 2 in 1: size 2", "worker 2 in 2: size 3"],
        ["worker 2 in 0: size 3", "worker 3 in 2: size 3"],
    ]
    assert "[0]<stdout>:worker 1 in 1" in result.stdout
    assert re.findall(r"Excluding (\S+)\.", result.stderr) == ["localhost"]


def test_a_withdrawn_worker_is_dismissed_and_the_job_waits_for_its_minimum(horovodrun, fake_ssh):
    fake_ssh()
    Path("hosts").write_text("localhost:2")
    script = worker("""
        place()
        if me < 2:
            if me == 0:
                offer("localhost:1")
            news()
            if me == 1:
                __import__("atexit").register(offer, "localhost:1\\n127.0.0.2:1")
            place()
    """)
    result = horovodrun("-np", 2, *DISCOVERING, script=script)
    assert result.returncode == 0
    assert logs()[1] == ["worker 1 in 0: size 2", "worker 1 dismissed", "worker 2 in 1: size 2"]
    assert "needs 2 slots, and has 1" in result.stderr
    assert "Excluding" not in result.stderr


def test_a_resize_restarts_all_and_blames_no_newcomer(horovodrun):
    Path("hosts").write_text("localhost:1")
    script = worker("""
        place()
        if me == 0:
            offer("localhost:2")
            news()
            place()
            caller.ask(Message.RESIZE)
        elif me == 1:
            time.sleep(600)
    """)
    result = horovodrun("-np", 1, "--reset-limit", 1, *DISCOVERING, script=script)
    assert result.returncode == 0
    assert [lines[-1] for lines in logs()] == ["worker 2 in 0: size 2", "worker 3 in 0: size 2"]
    assert "Excluding" not in result.stderr


def test_a_job_that_is_finishing_places_its_survivors_below_the_minimum(horovodrun):
    result = horovodrun("--min-np", 2, script=worker("place()\nif me == 1: place()"))
    assert (result.returncode, result.stderr) == (0, "")
    assert "[0]<stdout>:worker 1 in 1: size 1" in result.stdout


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("if me == 1: place()", 1, "rank 0 finished without calling init"),
        ("place()\nsys.exit(3 * me)", 3, "rank 1 on .* exited with status 3"),
    ],
    ids=["absent", "failed"],
)
def test_one_workers_success_is_not_the_jobs(horovodrun, source, status, message):
    result = horovodrun("--min-np", 2, script=worker(source))
    assert result.returncode == status
    assert re.search(message, result.stderr.splitlines()[-1])


def test_a_member_that_hangs_is_left_behind_at_the_elastic_timeout(horovodrun):
    script = worker("place()\ntime.sleep(600 * me)\nplace()")
    result = horovodrun("-np", 2, "--min-np", 1, "--elastic-timeout", 0.5, script=script)
    assert result.returncode == 0
    assert "rank 1 on localhost kept the others waiting for 0.5 s" in result.stderr
    assert "worker 0 in 1: size 1" in result.stdout


@pytest.mark.own_job
def test_the_results_of_run_follow_the_ranks():
    def work():
        import hvd

        hvd.init()
        first = hvd.rank()
        if first == 0:
            sys.exit(3)
        hvd.shutdown()
        hvd.init()
        return first, hvd.rank(), int(os.environ["HOROVOD_RANK"])

    assert horovod.run(work, num_proc=3, min_num_proc=2) == [(1, 0, 0), (2, 1, 1)]
