"""What a job over TCP opens, whom it lets in, and what it computes."""

import os
import random
import socket
import struct
import time

import psutil
import pytest

import hvd

PAUSING = """
    import sys, numpy as np, hvd
    hvd.init()
    {before}
    print("paused")
    sys.stdin.readline()
    print(hvd.allreduce(np.ones(1 << 18), op=hvd.Sum)[-1], hvd.alltoall(np.arange(hvd.size()))[0])
    assert not {{"torch", "mpi4py.MPI"}} & set(sys.modules)
    """


def paused(ranks, hosts, before=""):
    job = ranks.start_all(hosts, PAUSING.format(before=before))
    assert [rank.stdout.readline() for rank in job] == ["paused\n"] * len(job)
    return job


def resume(ranks, job):
    assert ranks.finish(job) == [(0, f"{len(job)}.0 {rank}\n") for rank in range(len(job))]


def sockets(process, status):
    return [each for each in psutil.Process(process.pid).net_connections() if each.status == status]


def test_a_rank_holds_a_few_connections_and_idles_without_waking(ranks):
    job = paused(ranks, "abcdefghijklmnop", "hvd.allreduce(np.ones(1 << 18)), hvd.barrier()")
    time.sleep(0.3)
    # Four partners in a round, two in the ring, and two that it watches.
    assert max(len(sockets(rank, psutil.CONN_ESTABLISHED)) for rank in job) <= 8

    def wakings():
        threads = [thread.id for rank in job for thread in psutil.Process(rank.pid).threads()]
        return sum(psutil.Process(thread).num_ctx_switches().voluntary for thread in threads)

    before = wakings()
    time.sleep(0.5)
    assert wakings() == before
    resume(ranks, job)


def test_one_host_listens_on_loopback_and_strangers_do_no_harm(ranks):
    job, strangers, chance = paused(ranks, "abc"), [], random.Random(0)
    for rank in job:
        ((address, port),) = [each.laddr for each in sockets(rank, psutil.CONN_LISTEN)]
        assert address == "127.0.0.1"
        # A guess at each line's pass, then with a frame behind it; noise; and many who say nothing.
        greetings = [struct.pack("=I32x", line) for line in (0, 1, 2, 3, 4, 5, 2**32 - 1)]
        greetings += [each + struct.pack("=ii", 0, 2**31 - 1) for each in greetings]
        for words in [*greetings, chance.randbytes(5000), b"GET / HTTP/1.1\r\n" * 3]:
            with socket.create_connection((address, port), 60) as stranger:
                stranger.sendall(words)
                assert hears_nothing(stranger)
        strangers += [socket.create_connection((address, port), 60) for _ in range(100)]
    assert hears_nothing(strangers[0])
    resume(ranks, job)
    for stranger in strangers:
        stranger.close()


def hears_nothing(stranger):
    try:
        return stranger.recv(1) == b""
    except ConnectionResetError:
        return True


def test_another_jobs_rank_is_kept_out(ranks):
    source = "import hvd; hvd.init(); print(hvd.allgather_object('{}'))"
    first = ranks.start(0, 2, source.format("a"), {"HVD_SECRET": "ours"})
    limits = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 1, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 1}
    other = ranks.start(1, 2, source.format("x"), {"HVD_SECRET": "theirs"} | limits)
    ((status, output),) = ranks.finish([other])
    assert status == 1
    assert "rank 0 of a job with this size, store and secret" in output
    assert "theirs" not in output
    second = ranks.start(1, 2, source.format("b"), {"HVD_SECRET": "ours"})
    assert ranks.finish([first, second]) == [(0, "['a', 'b']\n")] * 2


@pytest.mark.parametrize("hosts", ["abcd", "abab", "aaab"])
def test_both_transports_give_the_same_bits(on_ranks, hosts):
    def body():
        import numpy as np

        chance, results = np.random.default_rng(hvd.rank()), []
        for dtype in "float16", "float32", "float64":
            for count in 4, 1000, 300_004:
                x = chance.standard_normal(count).astype(dtype)
                results += [hvd.allreduce(x), hvd.allreduce(x, op=hvd.Adasum), hvd.reducescatter(x)]
        return not hvd._runtime.mpi_enabled(), [result.tobytes() for result in results]

    over_mpi, over_tcp = (on_ranks(4, body, hosts=hosts, transport=t) for t in ("mpi", "tcp"))
    assert over_tcp == [(True, bits) for is_tcp, bits in over_mpi if not is_tcp]


def test_a_communicator_is_no_process_set_over_tcp(on_ranks):
    def body():
        from mpi4py import MPI

        with pytest.raises(ValueError, match="this job runs over TCP"):
            hvd.init(process_sets=[hvd.ProcessSet(MPI.COMM_WORLD)])

    on_ranks(2, body, transport="tcp")


def test_worlds_that_have_ended_leave_no_descriptor_or_thread(on_ranks):
    def body():
        counts = []
        for _ in range(20):
            hvd.shutdown(), hvd.init(), hvd.barrier()
            counts.append((len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))))
        return counts

    for counts in on_ranks(3, body, hosts="abc", transport="tcp"):
        for each in zip(*counts, strict=True):  # a past world may last until the next `init`
            assert min(each[-8:]) <= max(each[:8])
