"""The stand-in for NCCL gets right what is right, and catches what it claims to."""

import functools
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE, Popen

import cloudpickle
import numpy as np
import pytest

import hvd
from tests.gpu.simulator import nccl_client as nccl
from tests.gpu.simulator.nccl_client import FLOAT32, MAX, MIN, PRODUCT, SUM, TYPES
from tests.harness import mpi


@pytest.fixture
def on_clients(on_ranks, simulator):
    """As `on_ranks`, for a function of a Client. It must release all that it makes."""

    def body(function, *args):
        client = nccl.Client(simulator, hvd.rank(), hvd.size(), hvd.broadcast_object)
        result = function(client, *args)
        client.select(-1)
        assert client.controls.nccl_communicators == 0
        return result

    return lambda size, *args: on_ranks(size, body, *args, timeout=60)


def test_reductions_match_numpy(on_clients):
    def body(c):
        c.init()
        rng = np.random.default_rng(0)
        ufuncs = {SUM: np.add, PRODUCT: np.multiply, MAX: np.fmax, MIN: np.fmin}
        for code, dtype in enumerate(TYPES):
            for op, ufunc in ufuncs.items():
                part = int(rng.choice([1, 37, 20_000]))
                # Floats stay exact in any order, and integers wrap.
                limit = 2**62 if dtype.kind in "iu" else 5
                values = rng.integers(-limit, limit, (3, 3 * part)).astype(dtype)
                if limit == 5 and op in (MAX, MIN):
                    values[rng.integers(3)] = np.nan
                expected = functools.reduce(ufunc, values)
                whole, rooted, scattered = (c.put(values[c.rank]) for _ in range(3))
                own = scattered + c.rank * part * dtype.itemsize
                with c.group():
                    c.call("AllReduce", whole, whole, 3 * part, code, op)
                    c.call("Reduce", rooted, rooted if c.rank == 1 else 0, 3 * part, code, op, 1)
                    c.call("ReduceScatter", scattered, own, part, code, op)
                assert (c.get(whole, 3 * part, dtype) == expected).all()
                assert (c.get(own, part, dtype) == expected.reshape(3, -1)[c.rank]).all()
                assert c.rank != 1 or (c.get(rooted, 3 * part, dtype) == expected).all()
        c.abort()

    on_clients(3, body)


def test_bfloat16_is_rounded_at_every_hop(on_clients):
    def body(c):
        c.init()
        data = c.put(np.full(500, [256, 1, 1][c.rank], np.float32).view(np.uint16)[1::2].copy())
        c.launch("AllReduce", data, data, 500, nccl.BFLOAT16, SUM)
        sums = (c.get(data, 500, np.uint16).astype(np.uint32) << 16).view(np.float32)
        assert set(sums) == {256, 258}  # 257 rounds to 256, so only 1 + 1 counts
        c.abort()

    on_clients(3, body)


def test_data_moves_and_is_counted(on_clients):
    def body(c):
        c.init()
        launches, sent = c.controls.nccl_launches, np.array(c.controls.nccl_sent_bytes_to)
        rows = np.arange(24, dtype=np.float32).reshape(3, 8)
        own, gathered, copy = c.put(rows[c.rank]), c.ones(24), c.ones()
        inboxes = [c.ones() for _ in range(3)]
        assert c.call("AllGather", 0, 0, 0, FLOAT32) == nccl.SUCCESS
        with c.group():
            c.call("AllGather", own, gathered, 8, FLOAT32)
            c.call("Broadcast", own if c.rank == 2 else 0, copy, 8, FLOAT32, 2)
            for peer in range(3):
                c.call("Recv", inboxes[peer], c.rank, FLOAT32, peer)
                c.call("Send", own, peer, FLOAT32, peer)
        assert (c.get(gathered, 24) == rows.ravel()).all()
        assert (c.get(copy) == rows[2]).all()
        for inbox, row in zip(inboxes, rows, strict=True):
            assert c.get(inbox).tolist() == [*row[: c.rank], *[1] * (8 - c.rank)]
        assert c.controls.nccl_launches == launches + 1
        assert (c.controls.nccl_sent_bytes_to - sent)[:3].tolist() == [0, 4, 8]
        c.abort()

    on_clients(3, body)


def test_bits_repeat_and_agree_but_depend_on_the_group_the_count_and_the_offset(on_clients):
    def body(c):
        c.init()
        values = np.tile(np.random.default_rng(c.rank).normal(size=500).astype(np.float16), 2)

        def bits(count, companions=0):
            data = c.put(values)
            with c.group():
                c.call("AllReduce", data, data, count, TYPES.index(np.float16), SUM)
                for _ in range(companions):
                    c.call("AllReduce", c.ones(), c.ones(), 8, FLOAT32, SUM)
            return c.get(data, 1000, np.float16).tobytes()

        alone = bits(1000)
        assert bits(1000) == alone != bits(1000, companions=1)
        assert bits(500)[:1000] != alone[:1000] != alone[1000:]
        c.abort()
        return alone

    assert len(set(on_clients(3, body))) == 1


def test_work_enters_the_stream_late_and_ends_with_the_last_rank(on_clients):
    def body(c):
        c.init()
        data = c.ones()
        if c.rank == 0:
            c.call("AllReduce", data, data, 8, FLOAT32, SUM)
            assert c.poll() == nccl.IN_PROGRESS and not c.is_stuck()
            assert c.settle() == nccl.SUCCESS and c.is_stuck()
        hvd.barrier()
        assert (c.get(data if c.rank == 0 else c.sum()) == 3).all()
        c.abort()

    on_clients(3, body)


PAIRS = [(0, 1), (1, 2), (2, 0)]


def make_pairs(c):
    comms = {}
    for pair in PAIRS:
        unique_id = c.new_id(pair[0])
        if c.rank in pair:
            comms[pair] = c.init(unique_id, pair)
    return comms


def test_one_order_is_no_deadlock_however_slow_and_leaves_no_file_open(on_clients):
    def body(c):
        def files():
            names = (os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))
            return [name for name in names if "NCCL" in name and "order" not in name]

        comms, results = make_pairs(c), []
        c.controls.nccl_delay_us = 100
        time.sleep(0.7 * (c.rank == 2))
        for index in np.random.default_rng(0).integers(3, size=100):
            if PAIRS[index] in comms:
                c.comm, c.stream = comms[PAIRS[index]], c.native.create_stream()
                results.append((c.stream, c.sum()))
        for c.stream, data in reversed(results):
            assert (c.get(data) == 2).all()
        assert len(files()) == 2
        for comm in comms.values():
            c.abort(comm)
        assert not files()

    on_clients(3, body)


@pytest.mark.parametrize("feeds_junk", [0, 1])
def test_an_abort_ends_its_own_kernels_and_perhaps_the_peers(on_clients, feeds_junk):
    def body(c):
        c.init()
        c.controls.nccl_abort_feeds_junk = feeds_junk
        if c.rank == 0:
            c.abort()
        hvd.barrier()
        if c.rank != 0:
            results = c.sum(), c.sum()
            if feeds_junk:
                c.wait()
            assert c.is_stuck() != feeds_junk and c.poll() == nccl.SUCCESS
            c.abort()
            assert all((c.get(data) > 1e9).all() for data in results)

    on_clients(3, body)


@pytest.mark.parametrize(
    ("control", "value", "state"),
    [
        ("nccl_network_fault", 1, nccl.SUCCESS),
        ("nccl_network_fault", 2, nccl.REMOTE_ERROR),
        ("nccl_withholds_results", 1, nccl.SUCCESS),
    ],
)
def test_a_kernel_stands_still_for_as_long_as_it_is_told(on_clients, control, value, state):
    def body(c):
        setattr(c.controls, control, value * (c.rank == 0))
        c.init()
        data = c.ones()
        c.call("AllReduce", data, data, 8, FLOAT32, SUM)
        assert c.settle() == (state if c.rank == 0 else nccl.SUCCESS)
        if c.rank != 0 and control == "nccl_withholds_results":
            c.wait()
        else:
            assert c.is_stuck()
        hvd.barrier()
        setattr(c.controls, control, 0)
        assert (c.get(data) == 3).all()
        c.abort()

    on_clients(3, body)


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("mode", [1, 2])
def test_a_failed_init_leaves_the_peers_in_progress(on_clients, mode, failing):
    def body(c):
        c.controls.nccl_fails_init = mode * (c.rank == failing)
        result = c.start_init()
        if c.rank != failing:
            assert {c.poll() for _ in range(20)} == {nccl.IN_PROGRESS}
        elif mode == 1:
            assert (result, c.comm.value) == (nccl.CUDA_ERROR, 0)
        else:
            assert (result, c.settle()) == (nccl.IN_PROGRESS, nccl.SYSTEM_ERROR)
        assert c.rank != failing or b"init failed" in c.native.ncclGetLastError(None)
        c.abort()

    on_clients(3, body)


def test_a_failed_launch_stays_failed_and_its_abort_may_block(on_clients):
    def body(c):
        c.init()
        c.controls.nccl_fails_launch = c.controls.nccl_abort_blocks = 1
        assert c.call("AllGather", c.ones(), c.ones(24), 8, FLOAT32) == c.poll() == nccl.CUDA_ERROR
        aborting = threading.Thread(target=c.abort)
        aborting.start()
        aborting.join(0.05)
        assert not c.is_stuck() and aborting.is_alive() and c.controls.nccl_communicators == 1
        c.controls.nccl_abort_blocks = 0
        aborting.join()

    on_clients(3, body)


@pytest.fixture(scope="module")
def on_forks(simulator):
    """Calls a function of a Client in new processes, and returns their exit codes and errors."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    command = [sys.executable, "-m", "tests.gpu.simulator.forks"]
    with Popen(command, stdin=PIPE, stdout=PIPE, env=mpi.environment()) as server:

        def run(size, function):
            cloudpickle.dump((simulator, size, function), server.stdin)
            server.stdin.flush()
            return cloudpickle.load(server.stdout)

        yield run


def test_a_dead_peer_is_a_remote_error(on_forks):
    def body(c):
        c.init()
        c.share(None, 0)  # rank 0 has seen its init end
        if c.rank == 1:
            os._exit(3)
        while c.poll() != nccl.REMOTE_ERROR:
            pass
        c.abort()

    assert on_forks(2, body) == ([0, 3], "")


def test_ranks_of_different_hosts_may_have_the_same_device(on_forks):
    def body(c):
        os.environ["NCCL_HOSTID"] = str(c.rank)
        c.select(0)
        c.init()
        assert (c.get(c.sum()) == 2).all()
        c.abort()

    assert on_forks(2, body) == ([0, 0], "")


def calls(*makers):
    """Launches a group of the calls that these make from a Client and a buffer."""

    def run(c):
        c.init()
        data = c.ones(64)
        with c.group():
            for make in makers:
                c.call(*make(c, data))
        c.wait()

    return run


def mixed_versions(c):
    c.controls.nccl_version += c.rank
    c.init()


def different_groups(c):
    c.init()
    with c.group():
        for _ in range(1 + c.rank):
            c.call("AllReduce", c.ones(), c.ones(), 8, FLOAT32, SUM)
    c.wait()


def a_circle_of_launches(c):
    comms = make_pairs(c)
    for pair in PAIRS[c.rank], PAIRS[c.rank - 1]:
        c.comm, c.stream = comms[pair], c.native.create_stream()
        c.sum()
    c.wait()


def an_init_out_of_turn(c):
    c.init()
    unique_id = c.new_id()
    if c.rank == 0:
        c.sum()
    c.init(unique_id)


def ungrouped_sends(c):
    c.init()
    for name in "Send", "Recv":
        c.launch(name, c.ones(), 8, FLOAT32, 1 - c.rank)
    c.wait()


def two_polling_threads(c):
    c.init()
    with ThreadPoolExecutor(2) as pool:
        pool.map(lambda _: c.poll(), range(1000))


def a_thread_beside_a_group(c):
    c.init()
    with c.group(), ThreadPoolExecutor() as pool:
        pool.submit(c.poll)


def two_calls_without_a_poll(c):
    c.init()
    for _ in range(2):
        c.call("AllReduce", c.ones(), c.ones(), 8, FLOAT32, SUM)


def two_communicators_on_a_thread_of_an_older_release(c):
    c.controls.nccl_version = 22105
    c.init()
    c.init()


HOST = np.ones(8, np.float32)
MISTAKES = [
    (1, "wrong size", lambda c: c.init(size=20)),
    (1, "wrong magic", lambda c: c.init(magic=0)),
    (1, "wrong version", lambda c: c.init(version=22809)),
    (1, "is blocking", lambda c: c.init(blocking=1)),
    (1, "no device selected", lambda c: (c.select(-1), c.init())),
    (2, "two ranks on one device", lambda c: (c.select(0), c.init())),
    (2, "versions differ", mixed_versions),
    (2, "calls differ", calls(lambda c, x: (["AllReduce", "Broadcast"][c.rank], x, x, 8, 0, 0))),
    (2, "counts differ", calls(lambda c, x: ("AllReduce", x, x, 8 + c.rank, FLOAT32, SUM))),
    (2, "types differ", calls(lambda c, x: ("AllReduce", x, x, 8, c.rank, SUM))),
    (2, "ops differ", calls(lambda c, x: ("AllReduce", x, x, 8, FLOAT32, c.rank))),
    (2, "roots differ", calls(lambda c, x: ("Broadcast", x, x, 8, FLOAT32, c.rank))),
    (2, "counts differ", calls(lambda c, x: (["Send", "Recv"][c.rank], x, c.rank, 0, 1 - c.rank))),
    (2, "groups differ", different_groups),
    (3, "deadlock", a_circle_of_launches),
    (2, "deadlock", an_init_out_of_turn),
    (2, "deadlock", ungrouped_sends),
    (1, "two threads", two_polling_threads),
    (1, "two threads", a_thread_beside_a_group),
    (1, "in progress", lambda c: (c.start_init(), c.sum())),
    (1, "in progress", two_calls_without_a_poll),
    (1, "not collected", two_communicators_on_a_thread_of_an_older_release),
    (1, "after the abort", lambda c: (c.init(), c.abort(), c.poll())),
    (1, "no such type", calls(lambda c, x: ("AllReduce", x, x, 8, 10, SUM))),
    (1, "no such op", calls(lambda c, x: ("AllReduce", x, x, 8, FLOAT32, 5))),
    (1, "host pointer", calls(lambda c, x: ("AllReduce", HOST.ctypes.data, x, 8, FLOAT32, SUM))),
    (1, "misaligned", calls(lambda c, x: ("AllReduce", x + 1, x + 1, 8, FLOAT32, SUM))),
    (1, "beyond any buffer", calls(lambda c, x: ("AllReduce", x, x, 65, FLOAT32, SUM))),
    (1, "not in place", calls(lambda c, x: ("AllReduce", x, x + 4, 8, FLOAT32, SUM))),
    (2, "not in place", calls(lambda c, x: ("AllGather", x, x, 8, FLOAT32))),
    (1, "another in its group", calls(*[lambda c, x: ("AllReduce", x, x, 8, FLOAT32, SUM)] * 2)),
    (1, "never released", lambda c: c.init()),
]


@pytest.mark.parametrize(("size", "message", "mistake"), MISTAKES, ids=[m[1] for m in MISTAKES])
def test_a_mistake_ends_the_process(on_forks, size, message, mistake):
    def body(c):
        mistake(c)
        if size > 1:  # so that a rank which saw nothing wrong does not report a leak instead
            signal.pause()

    codes, errors = on_forks(size, body)
    assert -signal.SIGABRT in codes, errors
    assert re.search(f"^simulated GPU: .*{message}", errors)
