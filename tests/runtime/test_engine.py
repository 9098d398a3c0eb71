"""Handles, threads, process sets and join."""

import gc
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hvd
from tests.harness import cases


@pytest.mark.parametrize("size", [1, 3])
def test_a_handle_completes_with_nobody_waiting(on_ranks, size):
    def body():
        for length in (1, 1 << 20):
            tensor = np.ones(length)
            handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
            while not hvd.poll(handle):
                time.sleep(0.001)
            assert (tensor == size).all()
            assert hvd.synchronize(handle) is tensor
            assert hvd.synchronize(handle) is None
            with pytest.raises(ValueError, match="has been synchronized"):
                hvd.poll(handle)

    on_ranks(size, body)


@pytest.mark.parametrize("others", ["compute", "sleep", "poll", "wait"])
def test_a_request_completes_while_its_rank_computes(on_ranks, others):
    def body():
        tensor = np.ones(1 << 16)
        handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
        meanwhile = {
            "sleep": lambda: time.sleep(0.01),
            "poll": lambda: hvd.poll(handle),
            "wait": lambda: hvd.synchronize(handle),
        }.get(others if hvd.rank() else None, lambda: None)
        while not (tensor == 2).all():
            meanwhile()
        hvd.synchronize(handle)

    on_ranks(2, body, timeout=60)


@pytest.mark.parametrize(("size", "steps"), [(2, 1), (3, 3), (4, 2), (7, 4)])
def test_a_usual_round_is_a_few_short_messages(on_ranks, size, steps):
    def body():
        engine = hvd.global_process_set._engine
        before = [engine.counters[name] for name in ("round_messages", "round_bytes")]
        hvd.allreduce(np.ones(1 << 16), name="weight")
        return np.subtract(
            [engine.counters[name] for name in ("round_messages", "round_bytes")], before
        )

    messages, sent = np.max(on_ranks(size, body), axis=0)
    assert 0 < messages <= steps
    assert sent <= 40 * messages


def test_a_barrier_does_not_wait_for_unmatched_requests(on_ranks):
    def body():
        early = hvd.allreduce_async(1, op=hvd.Sum) if hvd.rank() == 0 else None
        hvd.barrier()
        assert early is None or not hvd.poll(early)
        hvd.barrier()
        return hvd.synchronize(early or hvd.allreduce_async(1, op=hvd.Sum))

    assert on_ranks(3, body) == [3, 3, 3]


def test_a_barrier_holds_every_rank_until_the_last(on_ranks):
    def body():
        time.sleep(0.05 * (hvd.rank() == 4))
        entered = time.monotonic()
        hvd.barrier()
        return entered, time.monotonic()

    entered, left = zip(*on_ranks(7, body), strict=True)
    assert max(entered) <= min(left)


@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_threads_on_overlapping_process_sets(on_ranks, hosts):
    def body():
        sets = [hvd.add_process_set(ranks) for ranks in ([0, 1, 2], [1, 2, 3], [0, 3], [2])]

        def work(seed, process_set):
            common, own = np.random.default_rng(seed), np.random.default_rng([seed, hvd.rank()])
            for _ in range(8):
                batch = [cases.draw(common, process_set) for _ in range(4)]
                cases.check(batch, own, shuffled=True, prefix=f"thread{seed}")

        jobs = list(enumerate([*sets, *[hvd.global_process_set] * 3]))
        with ThreadPoolExecutor(len(jobs)) as pool:
            for future in [pool.submit(work, seed, s) for seed, s in jobs if s.included()]:
                future.result()
        assert all(hvd.remove_process_set(process_set) for process_set in sets)

    on_ranks(4, body, hosts=hosts)


@pytest.mark.parametrize("hosts", ["aaa", "abc"])
def test_rounds_far_longer_than_a_mailbox(on_ranks, hosts):
    def body():
        order = np.random.default_rng(hvd.rank()).permutation(3000).tolist()
        handles = {i: hvd.allreduce_async(i, name=f"{i:0200}", op=hvd.Sum) for i in order}
        assert all(hvd.synchronize(handle) == 3 * i for i, handle in handles.items())

    on_ranks(3, body, hosts=hosts)


def test_a_process_set_through_its_life(on_ranks):
    def body():
        pair = hvd.ProcessSet([2, 0])
        assert (pair.process_set_id, pair.size(), pair.rank()) == (None, None, None)
        assert hvd.add_process_set(pair) is pair
        assert str(pair) == "ProcessSet(process_set_id=1, ranks=[0, 2], mpi_comm=None)"
        other = hvd.add_process_set(range(2))
        if pair.included():
            assert (pair.size(), pair.rank()) == (2, hvd.rank() // 2)
            assert hvd.broadcast(hvd.rank(), root_rank=2, process_set=pair) == 2
        else:
            with pytest.raises(ValueError, match=r"allreduce on rank 1: .* not a member"):
                hvd.allreduce(1, process_set=pair)
        for ranks, problem in [
            ([0, 2], "exists already"),
            ([0, 1, 2], "exists already"),
            ([0, 3], "no set of ranks"),
            ([1, 1], "no set of ranks"),
            ([hvd.rank()], r"the set is \[0\] on rank 0 and \[1\] on rank 1"),
        ]:
            with pytest.raises(ValueError, match=problem):
                hvd.add_process_set(ranks)
        assert hvd.remove_process_set(pair)
        assert not hvd.remove_process_set(pair)
        assert not hvd.remove_process_set(hvd.global_process_set)
        with pytest.raises(ValueError, match="not registered"):
            hvd.allreduce(1, process_set=pair)
        assert (hvd.add_process_set(pair).process_set_id, other.process_set_id) == (1, 2)
        hvd.shutdown()
        assert pair.process_set_id is None

    on_ranks(3, body)


@pytest.mark.parametrize(("size", "hosts"), [(1, None), (3, None), (4, "aabb"), (7, None)])
def test_joined_ranks_add_zeros_and_numbering_realigns(on_ranks, size, hosts):
    def body():
        for _ in range(2):
            for step in range(hvd.rank()):
                for length in (3, 50_000):
                    working = size - 1 - step
                    total = hvd.allreduce(np.full(length, float(size)))
                    np.testing.assert_allclose(total, working)
                    assert not hvd.allreduce(np.ones(length), op=hvd.Min).any()
            assert hvd.join() == size - 1
            assert hvd.allreduce(1, op=hvd.Sum) == size

    on_ranks(size, body, hosts=hosts)


def test_a_joined_rank_gives_the_bits_of_one_that_sends_zeros(on_ranks):
    def body():
        rng = np.random.default_rng(hvd.rank())
        tensors = [rng.standard_normal(n, np.float32) * (hvd.rank() != 1) for n in (9, 50_000)]
        expected = [hvd.allreduce(tensor) for tensor in tensors]
        if hvd.rank() != 1:
            np.testing.assert_equal([hvd.allreduce(tensor) for tensor in tensors], expected)
        hvd.join()

    on_ranks(4, body)


def test_what_a_rank_submitted_before_joining_counts(on_ranks):
    def body():
        handle = hvd.allgather_async(np.array([hvd.rank()]), name="early")
        if hvd.rank() == 0:
            hvd.join()
        assert hvd.synchronize(handle).tolist() == [0, 1, 2]
        if hvd.rank() != 0:
            hvd.join()

    on_ranks(3, body)


def test_an_interrupted_wait_leaves_its_request_with_the_engine(on_ranks):
    def body():
        from mpi4py import MPI

        def interrupt(*_):
            raise KeyboardInterrupt

        if hvd.rank() == 0:
            tensor = np.ones(100_000)
            alive = weakref.ref(tensor)
            previous = signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                hvd.allreduce_(tensor, op=hvd.Sum)
            signal.signal(signal.SIGALRM, previous)
            del tensor
            gc.collect()
            assert alive() is not None
        MPI.COMM_WORLD.Barrier()
        if hvd.rank() == 1:
            assert (hvd.allreduce_(np.ones(100_000), op=hvd.Sum) == 2).all()
        hvd.barrier()
        hvd.barrier()
        assert hvd.rank() == 1 or alive() is None

    on_ranks(2, body)
