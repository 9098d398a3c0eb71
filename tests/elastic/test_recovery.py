"""Jobs whose hosts and ranks come and go. ELASTIC_TEST_KILLS sets the number of random kills."""

import contextlib
import itertools
import os
import random
import re
import signal
import time
from pathlib import Path

import pytest

# One worker runs the tests that mostly wait, so that the others have the cores meanwhile.
pytestmark = pytest.mark.xdist_group("waiting")

KILLS = int(os.environ.get("ELASTIC_TEST_KILLS", 3))
both_ways = pytest.mark.parametrize("way", ["", "--mpi"], ids=["in place", "restarting"])


def assert_no_commit_lost(events):
    """Each start is from the last commit that any rank saw succeed, or one that was under way."""
    chains, last = {0: ""}, 0
    for event in events:
        step = event["step"]
        if event["event"] == "start":
            assert last <= step <= last + 1
        assert chains.setdefault(step, event["chain"]) == event["chain"]
        last = max(last, step)


@both_ways
def test_training_that_loses_a_host_and_gains_one(cluster, monkeypatch, way):
    first, second, third = cluster.hosts
    cluster.offer(f"{first}:1", f"{second}:2")
    cluster.start(f"-np 3 --min-np 2 {way}", "training.py")
    cluster.await_event(event="commit", size=3, rank=0, host=first)
    cluster.lose(first)
    cluster.await_event(event="commit", size=2)
    cluster.offer(f"{first}:1", f"{second}:2", f"{third}:1")
    cluster.await_event(event="commit", size=3, host=third)
    status, errors = cluster.finish()
    assert status == 0
    assert re.findall(r"Excluding (\S+)\.", errors) == [first]

    monkeypatch.syspath_prepend(Path(__file__).parent)
    import torch
    import training

    history, sizes, weights = torch.load("result.0")
    assert sizes == [3, 2, 3]  # as the reset callback saw them

    for _, steps in itertools.groupby(history, key=lambda entry: entry[0]):
        *earlier, last = [batches for _, batches in steps]
        # Dealt out in turn, the samples are in the sampler's order, which has the padding last.
        order = [
            s for batches in (*earlier, last) for row in zip(*batches, strict=True) for s in row
        ]
        assert sorted(order[: training.SAMPLES]) == list(range(training.SAMPLES))
        assert len(order) - training.SAMPLES < len(last)

    data, model, optimizer, scheduler = training.build(seed=0)
    for _, batches in history:
        joined = list(itertools.chain(*batches))
        training.step(model, optimizer, scheduler, *data[joined][1:])
    for rank in range(3):
        torch.testing.assert_close(torch.load(f"result.{rank}")[2], weights, rtol=0, atol=0)
    torch.testing.assert_close(weights, model.state_dict(), rtol=1e-9, atol=1e-9)


def kill_one(cluster, choices, is_rank=True):
    while True:
        assert cluster.process.poll() is None, "the job has ended"
        found = cluster.horovodrun.processes(f"TEST_HOST={choices.choice(cluster.hosts)}")
        if pids := [pid for pid in found if (b"committing.py" in found[pid]) == is_rank]:
            with contextlib.suppress(ProcessLookupError):
                return os.kill(choices.choice(pids), signal.SIGKILL)
        time.sleep(0.01)


def test_random_losses_lose_no_commit_in_place(cluster):
    """Of rank 0, of any process, of a host and of its link. Every third comes during a recovery."""
    choices = random.Random(8)
    first, second, third = cluster.hosts
    cluster.offer(f"{first}:2", f"{second}:2", third)
    flags = "-np 4 --min-np 1 --max-np 4 --blacklist-cooldown-range 1 1 --gloo-timeout-seconds 3"
    cluster.start(flags, "committing.py")
    for count in itertools.count():
        said = Path("errors").read_text()
        if said.count("Excluding") >= KILLS:  # a kill may hit a process that has no place
            break
        if count % 3 == 2:
            time.sleep(choices.uniform(0, 0.4))
        else:
            cluster.await_event(event="commit", size=4)
            time.sleep(choices.uniform(0, 0.2))
        if count % 4 == 0:
            leader = next(event for event in reversed(cluster.events()) if event["rank"] == 0)
            cluster.signal(signal.SIGKILL, only=leader["pid"])
        elif count % 6 == 1:
            host = cluster.events()[-1]["host"]
            before = Path("errors").read_text().count(f"Excluding {host}")
            (cluster.lose if count % 12 == 1 else cluster.cut_off)(host)
            cluster.await_message(f"Excluding {host}", beyond=before)
            cluster.bring_back(host)
        else:
            kill_one(cluster, choices)
    cluster.await_event(event="commit", size=4)
    status, errors = cluster.finish()
    assert status == 0
    assert_no_commit_lost(cluster.events())
    assert not any(map(cluster.spare_copies, cluster.hosts))
    assert errors.count("going on with") >= KILLS // 2
    recoveries, restarts = errors.count("going on with"), errors.count("starting on")
    print(f"{KILLS} losses, {recoveries} recoveries, {restarts} restarts")


def test_random_kills_lose_no_commit_under_mpi(cluster):
    """A third of the ranks that die are starting or resuming. Between them, MPI's helpers die."""
    choices, restarts = random.Random(8), 0
    first, second, third = cluster.hosts
    cluster.offer(f"{first}:2", f"{second}:2", third)
    cluster.start("--mpi -np 3 --max-np 3 --blacklist-cooldown-range 1 1", "committing.py")
    for count in range(KILLS):
        if count % 3 != 2:
            cluster.await_event(event="commit")
        time.sleep(choices.uniform(0, 1.2))
        kill_one(cluster, choices)
        restarts = cluster.await_message("starting on", beyond=restarts)
        if count % 5 == 0:
            cluster.await_event(event="commit")
            kill_one(cluster, choices, is_rank=False)
    cluster.await_event(event="commit")
    status, errors = cluster.finish()
    assert status == 0
    assert_no_commit_lost(events := cluster.events())
    assert not any(map(cluster.spare_copies, cluster.hosts))
    print(f"{KILLS} kills, {errors.count('starting on')} restarts, {events[-1]['step']} commits")


@both_ways
def test_a_host_that_falls_silent_is_left_behind(cluster, way):
    first, second, _ = cluster.hosts
    cluster.offer(first, second)
    cluster.start(f"-np 2 --min-np 1 --gloo-timeout-seconds 3 {way}", "committing.py")
    cluster.await_event(event="commit", size=2)
    cluster.cut_off(first)
    cluster.await_event(event="commit", size=1, host=second)
    status, errors = cluster.finish()
    assert status == 0
    assert f"nothing was heard from {first} for 3 s. Excluding {first}." in errors
    assert_no_commit_lost(cluster.events())


@both_ways
def test_all_hosts_are_replaced_after_a_wait(cluster, way):
    first, second, third = cluster.hosts
    cluster.offer(first)
    cluster.start(f"-np 2 --slots-per-host 2 --output-filename logs {way}", "committing.py")
    cluster.await_event(event="commit", host=first)
    cluster.offer()
    cluster.await_message("Waiting up to")
    cluster.lose(first)
    cluster.offer(f"{second}:1", f"{third}:1")
    cluster.await_event(event="commit", host=third)
    status, errors = cluster.finish()
    assert (status, "Excluding" in errors, "Traceback" in errors) == (0, False, False)
    events = cluster.events()
    # The commit that heard of the change did not return, and was kept all the same.
    assert_no_commit_lost(events)
    last_on_first = max(event["step"] for event in events if event["host"] == first)
    assert min(event["step"] for event in events if event["host"] == third) == last_on_first + 1


@both_ways
def test_a_commit_survives_the_loss_of_horovodrun_and_rank_0(cluster, way):
    first, second, _ = cluster.hosts
    cluster.offer("localhost", second)
    cluster.start(f"-np 2 {way}", "committing.py")
    cluster.await_event(event="commit", step=5)
    cluster.process.kill()
    assert cluster.horovodrun.leftovers() == []

    folder = re.search("resume with HVD_COMMIT_DIR=(.*)", Path("errors").read_text())[1]
    cluster.offer(first, second)
    cluster.start(f"-np 2 {way}", "committing.py", env={"HVD_COMMIT_DIR": folder})
    cluster.await_event(event="commit", host=first)
    assert cluster.finish()[0] == 0
    assert_no_commit_lost(cluster.events())
    for host in (first, second):
        cluster.lose(host)


@both_ways
@pytest.mark.parametrize("hosts", [2, 1], ids=["running", "waiting"])
def test_a_signal_ends_the_job_and_removes_its_copies(cluster, hosts, way):
    cluster.offer(*cluster.hosts[:2])
    cluster.start(f"-np 2 {way}", "committing.py")
    cluster.await_event(event="commit")
    assert cluster.spare_copies(cluster.hosts[1])
    cluster.offer(*cluster.hosts[:hosts])
    if hosts == 1:
        cluster.await_message("Waiting up to")
    cluster.process.terminate()
    assert cluster.process.wait(60) == -signal.SIGTERM
    assert not any(map(cluster.spare_copies, cluster.hosts))
    kept = Path(
        Path("errors").read_text().partition("run again with HVD_COMMIT_DIR=")[2].split()[0]
    )
    (kept / "state-0.commit").unlink()
    kept.rmdir()
