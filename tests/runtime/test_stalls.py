"""Ranks that diverge, deadlock, stop or are only slow."""

import re

import pytest

from tests.harness.mpi import FOREVER

# One worker runs the tests that mostly wait, so that the others have the cores meanwhile.
pytestmark = pytest.mark.xdist_group("waiting")


def limits(warning, shutdown):
    return {
        "HOROVOD_STALL_CHECK_TIME_SECONDS": warning,
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": shutdown,
    }


def test_diverging_ranks_get_one_report(launch):
    result = launch(
        4,
        f"""
        import hvd
        hvd.init()
        hvd.barrier(), hvd.allreduce(1.0, name="step")
        if hvd.rank() == 3:
            {FOREVER}
        hvd.allreduce(1.0, name="loss" if hvd.rank() < 2 else "accuracy")
        """,
        env=limits(2, 5),
    )
    assert result.returncode != 0
    assert (
        "allreduce.loss was submitted by ranks 0, 1 and not by ranks 2, 3, as far as is known.\n"
        "  ranks 0, 1: waiting for allreduce.loss; last finished barrier.noname.1, allreduce.step\n"
        "  rank 2: waiting for allreduce.accuracy; last finished barrier.noname.1, allreduce.step\n"
        "  rank 3: no answer\n"
        "A rank that is busy outside hvd gives no answer."
    ) in result.stderr
    assert set(re.findall(r"\[hvd\] rank (\d): Stalled for \d+ s", result.stderr)) == {"0"}
    assert "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS" in result.stderr
    assert not re.search("deadlock|network|cut off", result.stderr)


def test_a_deadlock_across_process_sets_is_reported_before_the_stall_time(launch):
    result = launch(
        4,
        """
        import sys, hvd
        hvd.init()
        pairs = [hvd.add_process_set(ranks) for ranks in ([1, 2], [2, 3], [1, 3])]
        if hvd.rank() == 0:
            sys.exit()
        hvd.allreduce(1.0, name=f"x{hvd.rank()}", process_set=pairs[hvd.rank() - 1])
        """,
        env=limits(8, 8),
    )
    assert result.stderr.count("[hvd] rank 1: This looks like a deadlock") == 1
    for rank, members in ((1, "1, 2"), (2, "2, 3"), (3, "1, 3")):
        assert (
            f"rank {rank}: waiting for allreduce.x{rank} (among ranks {members})" in result.stderr
        )


def test_a_slow_rank_is_no_deadlock(launch):
    source = """
        import time, hvd
        hvd.init()
        pair = hvd.add_process_set([1, 2])
        if hvd.rank() == 2:
            time.sleep(6)
        if pair.included():
            hvd.barrier(pair)
        print(hvd.allreduce(1, op=hvd.Sum), end="")
        """
    result = launch(3, source)
    assert (result.returncode, result.stdout, result.stderr) == (0, "333", "")


@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_a_rank_that_stops_in_mid_transfer_is_named(launch, algorithm):
    result = launch(
        2,
        """
        import os, signal, numpy, hvd
        hvd.init()
        tensor = numpy.ones(1 << 25, "float32")
        handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
        while hvd.rank() == 1 and tensor[0] == tensor[1 << 24] == 1:
            pass
        if hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        hvd.synchronize(handle)
        """,
        env=limits(1, 3) | {"HVD_ALGORITHM": algorithm, "HVD_SEGMENT_BYTES": 64},
    )
    assert result.returncode != 0
    assert re.search(
        r"rank 0: Stalled for \d+ s in mid-transfer, waiting for rank 1", result.stderr
    )
    assert "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS" in result.stderr


def test_a_rank_that_never_calls_init_is_reported(launch):
    source = """
        import os, hvd
        from mpi4py import MPI
        int(os.environ.get("HOROVOD_RANK", MPI.COMM_WORLD.rank)) or hvd.init()
        """
    result = launch(2, source, env=limits(1, 2))
    assert result.returncode != 0
    assert re.search(r"\[hvd\] rank 0: Stalled for \d+ s in init", result.stderr)


def test_a_late_rank_says_where_it_is_and_no_network_is_blamed(launch):
    source = f"""
        import threading, hvd
        def load_batch():
            {FOREVER}
        hvd.init()
        threading.Thread(target=load_batch, name="loader", daemon=True).start()
        if hvd.rank() > 0:
            load_batch()
        hvd.allreduce(1.0, name="loss")
        """
    result = launch(3, source, env=limits(1, 3) | {"HVD_STALL_STACKS": 1})
    assert re.search(
        r"submitted by rank 0 and not by ranks 1, 2.\n"
        r"  rank 0: waiting for allreduce.loss; last finished nothing\n"
        r"  ranks 1, 2: nothing pending; last finished nothing\n"
        r"    thread 'MainThread', most recent call first:\n"
        r"      File '.*script.py', line 4, in load_batch\n"
        r"      File '.*script.py', line 8, in <module>\n"
        r"    thread 'loader', most recent call first:\n",
        result.stderr,
    )
    assert not re.search("network|cut off", result.stderr)


def test_looking_at_the_stacks_keeps_no_variable_alive(launch):
    source = """
        import gc, time, weakref, numpy, hvd
        def step():
            activations = numpy.ones(3)
            time.sleep(0.35)
            return weakref.ref(activations)
        gc.disable()
        hvd.init()
        seen = step()
        hvd.shutdown()
        assert seen() is None
        """
    assert launch(1, source, env={"HVD_STALL_STACKS": 1}).returncode == 0
