"""`hvd.report`, and the report at the end of a job. A late rank sleeps; nothing is timed."""

import re
import time

import numpy as np
import pytest

import hvd
from hvd import _core, _runtime

STEPS, LATE = 6, 0.1


def train(late_in, tensor_bytes=1 << 20):
    """`late_in(step)` lists the ranks that are late."""
    tensor = np.ones(tensor_bytes // 4, np.float32)
    hvd.report(reset=True)
    for step in range(STEPS):
        time.sleep(LATE * (hvd.rank() in late_in(step)))
        hvd.allreduce(tensor, name="gradient")
    return hvd.report()


@pytest.mark.parametrize(
    ("size", "hosts", "late"),
    [(2, None, 0), (3, None, 2), (4, "abcd", 1), (4, "abab", 2), (5, "aabbb", 4)],
)
def test_one_late_rank_is_named(on_ranks, size, hosts, late):
    first, *others = on_ranks(size, train, lambda _: [late], hosts=hosts)
    assert all(other == first for other in others)
    assert first.stragglers == [late]
    assert f"The others wait for rank {late}." in str(first)
    waits = [rank.waiting for rank in first.ranks if rank.rank != late]
    assert min(waits) > STEPS * LATE / 2 > first.ranks[late].waiting
    assert max(first.ranks, key=lambda rank: rank.waited_for).rank == late
    assert min(waits) / 2 < first.ranks[late].waited_for <= max(waits)
    assert first.tensors[0].name == "allreduce.gradient"
    if hosts:
        assert [rank.host for rank in first.ranks] == list(hosts)


def test_two_late_ranks_are_both_named(on_ranks):
    assert on_ranks(4, train, lambda _: [2, 3], 8)[0].stragglers == [2, 3]


def test_ranks_that_are_late_in_turn_share_the_blame(on_ranks):
    report = on_ranks(3, train, lambda step: [step % 3])[0]
    assert report.stragglers == []
    assert all(rank.waited_for > LATE for rank in report.ranks)


@pytest.mark.parametrize("first_step", [range(4), [1]], ids=["all_alike", "one_slow_start"])
def test_a_healthy_job_has_no_straggler(on_ranks, first_step):
    report = on_ranks(4, train, lambda step: range(4) if step else first_step)[0]
    assert report.stragglers == []
    assert "No rank stands out as late." in str(report)


def test_a_rank_that_was_held_up_in_another_set_is_not_named(on_ranks):
    def body():
        pair = hvd.add_process_set([2, 3])
        hvd.report(reset=True)
        for _ in range(STEPS):
            time.sleep(LATE * (hvd.rank() == 3))
            if pair.included():
                hvd.barrier(pair)
            hvd.barrier()
        return hvd.report().stragglers

    assert on_ranks(4, body)[0] == [3]


def test_ranks_with_nothing_to_do_are_not_named(on_ranks):
    def body():
        trio = hvd.add_process_set([0, 1, 2])
        hvd.report(reset=True)
        for _ in range(STEPS):
            time.sleep(LATE * (hvd.rank() in (1, 3)))
            if trio.included():
                hvd.barrier(trio)
        return hvd.report().stragglers

    assert on_ranks(4, body)[0] == [1]


def test_a_wait_that_computation_hides_is_not_counted(on_ranks):
    def body():
        hvd.report(reset=True)
        for _ in range(3):
            time.sleep(LATE * hvd.rank())
            handle = hvd.allreduce_async(1.0)
            time.sleep(LATE * (2 - hvd.rank()))
            hvd.synchronize(handle)
        return hvd.report()

    report = on_ranks(2, body)[0]
    assert report.stragglers == []
    assert report.ranks[0].waiting < 2 * LATE


def test_calls_and_bytes_are_exact(on_ranks):
    def body():
        hvd.report(reset=True)
        for _ in range(3):
            hvd.allreduce(np.ones(1 << 18, np.float32), name='big\n"')
            hvd.allreduce(np.ones(3, np.float64))
        hvd.allgather(np.ones(1000 * hvd.rank(), np.uint8), name="uneven")
        return hvd.report(reset=True), hvd.report()

    report, after = on_ranks(3, body)[0]
    assert [(rank.calls, rank.bytes) for rank in report.ranks] == [
        (7, 3 * (1 << 20) + 3 * 24 + 1000 * rank) for rank in range(3)
    ]
    tensors = {tensor.name: (tensor.calls, tensor.bytes) for tensor in report.tensors}
    assert tensors['allreduce.big\\u000a\\"'] == (3, 3 << 20)
    assert tensors["allreduce of 24 B"] == (3, 72)
    own = report.ranks[0]
    assert own.bus_bandwidth * own.transfer == pytest.approx((3 << 20) * 4 / 3, rel=1e-3)
    assert [(rank.calls, rank.waiting) for rank in after.ranks] == [(0, 0)] * 3


def test_names_that_never_recur_take_bounded_room(on_ranks):
    def body():
        hvd.report(reset=True)
        for step in range(10_000):
            # Only the costliest are listed, and a call that hardly waits costs nothing.
            if hvd.rank() == 1 and step >= 10_000 - STEPS:
                time.sleep(LATE)
            hvd.allreduce(np.ones(1, np.float32), name=f"loss.{step}")
        return hvd.report()

    report = on_ranks(2, body)[0]
    assert report.ranks[0].calls == 10_000
    assert {tensor.name: tensor.calls for tensor in report.tensors}["allreduce of 4 B"] == 5904


def test_the_table_of_a_large_job_stays_short_and_has_the_straggler(on_ranks):
    def body():
        train(lambda _: [1])
        return _runtime.current_world().core.ledger()

    punctual, late = on_ranks(2, body)
    summary = _core.summarize([punctual] * 99 + [late])
    assert summary["stragglers"] == [99]
    assert re.findall(r"^\d+", summary["text"], re.MULTILINE) == [*map(str, range(15)), "99"]
    assert "and 84 that were waited for less" in summary["text"]


def test_a_job_of_one(on_ranks):
    report = on_ranks(1, train, lambda _: [])[0]
    assert (report.stragglers, report.ranks[0].calls, report.ranks[0].waiting) == ([], STEPS, 0)


SCRIPT = f"""
    import sys, time, hvd
    hvd.init()
    for _ in range({STEPS}):
        time.sleep({LATE} * (hvd.rank() == 1))
        hvd.allreduce(1.0, name="loss")
    exec(sys.argv[1])
    """


@pytest.mark.parametrize(
    "ending", ["", "hvd.shutdown()", "hvd.rank() or time.sleep(0.5)", "hvd.shutdown(), hvd.init()"]
)
def test_the_report_ends_an_unchanged_script(launch, ending):
    result = launch(3, SCRIPT, ending, env={"HVD_REPORT": 1})
    assert (result.returncode, result.stdout) == (0, "")
    assert result.stderr.count("The others wait for rank 1.") == 1
    assert re.search(rf"^allreduce\.loss +{STEPS} ", result.stderr, re.MULTILINE)


def test_the_variable_need_only_reach_rank_0(launch):
    preamble = """
    import os
    from mpi4py import MPI
    os.environ["HVD_REPORT"] = str(not int(os.environ.get("HOROVOD_RANK", MPI.COMM_WORLD.rank)))"""
    assert "The others wait for rank 1." in launch(2, preamble + SCRIPT, "").stderr


@pytest.mark.parametrize("rank", [0, 1])
def test_the_report_does_not_hold_up_a_failure(launch, rank):
    ending = f"sys.exit(3) if hvd.rank() == {rank} else hvd.barrier()"
    result = launch(3, SCRIPT, ending, env={"HVD_REPORT": 1})
    assert result.returncode != 0
    assert "Stalled" not in result.stderr and "deadlock" not in result.stderr
