"""A lost peer fails the calls that wait, and nothing else. A slow one is not lost."""

import signal
import time

import pytest

pytestmark = pytest.mark.xdist_group("waiting")


@pytest.mark.parametrize("hosts", ["aaaaa", "abcde", "aabbc"])
@pytest.mark.parametrize("victim", [0, 3])
def test_a_rank_that_is_killed_in_mid_transfer_is_named(ranks, hosts, victim):
    source = """
        import numpy as np, hvd
        hvd.init()
        x = np.ones(5 << 18, "float32")
        print("running")
        try:
            while True:
                assert hvd.allreduce(x, op=hvd.Sum)[-1] == 5
                assert hvd.broadcast(x, 3)[-1] == hvd.allgather(x)[-1] == hvd.alltoall(x)[-1] == 1
        except hvd.HorovodInternalError as error:
            print(type(error).__name__, error)
        try:
            hvd.shutdown(), hvd.init()
        except hvd.HorovodInternalError as error:
            print(error)
        """
    job = ranks.start_all(hosts, source)
    assert [rank.stdout.readline() for rank in job] == ["running\n"] * 5
    time.sleep(0.05)
    job.pop(victim).kill()
    for status, output in ranks.finish(job):
        assert status == 0
        assert output.startswith("PeerLostError")
        assert output.count(f"rank {victim} at 127.0.0.1 was lost: its process has ended") == 2


def test_neither_a_forked_child_nor_busy_neighbours_hide_a_loss(ranks):
    source = """
        import os, sys, time, hvd
        hvd.init()
        if hvd.rank() == 2:
            if os.fork() == 0:
                time.sleep(3600)
            os._exit(0)
        if hvd.rank() == 0:
            hvd.barrier()
        sys.stdin.read()
        """
    first, *_ = ranks.start_all("aaaaa", source)
    ((status, output),) = ranks.finish([first])
    assert status == 1
    assert "barrier.noname.1 failed on rank 0: rank 2 at 127.0.0.1 was lost" in output


def test_work_that_a_rank_finished_before_it_failed_succeeds(ranks):
    source = """
        import sys, numpy as np, hvd
        hvd.init()
        print(hvd.broadcast(np.full(1 << 17, hvd.rank() + 7), 0)[-1])
        sys.exit(3 if hvd.rank() == 0 else 0)
        """
    assert ranks("abcd", source) == [(3, "7\n")] + [(0, "7\n")] * 3


def test_a_rank_that_is_stopped_with_a_full_window_is_not_lost(ranks):
    source = """
        import os, signal, numpy as np, hvd
        hvd.init()
        x = np.full(1 << 24, hvd.rank() + 1, "float32")
        handle = hvd.broadcast_async_(x, 0)
        if hvd.rank() == 1:
            while x[0] != 1:
                pass
            print(x[-1])
            os.kill(os.getpid(), signal.SIGSTOP)
        print(hvd.synchronize(handle)[-1])
        """
    job = ranks.start_all(
        "ab", source, {"HOROVOD_GLOO_TIMEOUT_SECONDS": 1, "HVD_SEGMENT_BYTES": 256}
    )
    assert job[1].stdout.readline() == "2.0\n"
    time.sleep(5)  # well over the shortest silence that counts
    assert job[0].poll() is None
    job[1].send_signal(signal.SIGCONT)
    assert ranks.finish(job) == [(0, "1.0\n")] * 2
