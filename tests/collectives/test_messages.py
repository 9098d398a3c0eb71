"""send and recv, and the sets that their members make alone."""

import time

import numpy as np
import pytest

import hvd
from hvd._collectives import messages
from hvd.exceptions import MismatchError, PeerLostError, ShutdownError, StallError
from tests.harness import cases


@pytest.mark.quick
@pytest.mark.parametrize("length", [0, 3, 3_000_000])
def test_a_tag_keeps_its_order_and_others_overtake_it(on_ranks, length):
    def body():
        if hvd.rank() == 2:
            sent = [np.broadcast_to(np.int32(value), length) for value in range(4)]  # read-only
            handles = [hvd.send_async(x, 0, tag) for x, tag in zip(sent, [7, 7, 9, 7], strict=True)]
            assert list(map(hvd.synchronize, handles)) == [None] * 4
        elif hvd.rank() == 0:
            for tag, value in (9, 2), (7, 0), (7, 1), (7, 3):
                into = np.full(length, -1, "int32")
                assert hvd.recv(into, 2, tag) is into
                assert (into == value).all()

    on_ranks(3, body)


@pytest.mark.quick
def test_a_ring_of_messages_runs_beside_a_pending_collective(on_ranks):
    def body():
        rank, size = hvd.rank(), hvd.size()
        early = hvd.allreduce_async(1, op=hvd.Sum) if rank == 0 else None
        receiving = hvd.recv_async(np.zeros(100_000), (rank - 1) % size)
        hvd.send(np.full(100_000, float(rank)), (rank + 1) % size)
        received = set(hvd.synchronize(receiving))
        return received, hvd.synchronize(early or hvd.allreduce_async(1, op=hvd.Sum))

    assert on_ranks(4, body) == [({3}, 4), ({0}, 4), ({1}, 4), ({2}, 4)]


def test_process_sets_keep_their_messages_apart_and_end_them(on_ranks):
    def body():
        some = hvd.add_process_set([0, 2])
        if hvd.rank() == 0:
            first = hvd.send_async(np.array(1), 2)
            hvd.send(np.array(2), 2, process_set=some)
            hvd.synchronize(first)
            unanswered = hvd.send_async(np.array(3), 2, process_set=some)
        if hvd.rank() == 2:
            assert hvd.recv(np.array(0), 0, process_set=some) == 2
            assert hvd.recv(np.array(0), 0) == 1
        hvd.remove_process_set(some)
        if hvd.rank() == 0:
            with pytest.raises(ShutdownError, match="its process set was removed"):
                hvd.synchronize(unanswered)

    on_ranks(3, body)


@pytest.mark.quick
def test_a_mismatch_raises_on_both_ends_and_the_next_message_arrives(on_ranks):
    def body():
        def exchange(sent, into):
            return hvd.recv(into, 0, 5) if hvd.rank() else hvd.send(sent, 1, 5)

        into = np.zeros(4)
        shapes = (
            r"shapes in message \d+ from rank 0 to rank 1 with tag 5: \[3\] on rank 0; \[4\] on"
        )
        with pytest.raises(MismatchError, match=shapes):
            exchange(np.ones(3), into)
        with pytest.raises(
            MismatchError, match=r"int64 on rank 0; float64 on rank 1. Receive into"
        ):
            exchange(np.ones(4, "int64"), into)
        assert not into.any()
        exchange(np.ones(4), into)
        return into.sum()

    assert on_ranks(2, body) == [0, 4]


@pytest.mark.quick
def test_bad_arguments_are_refused_at_once(on_ranks):
    def body():
        rank, x = hvd.rank(), np.ones(1)
        for call, what in (hvd.send, "dest_rank"), (hvd.recv_async, "source_rank"):
            for peer in rank, 2, -1:
                with pytest.raises(ValueError, match=f"on rank {rank}: {what} is {peer}. Pass"):
                    call(x, peer)
            with pytest.raises(ValueError, match="tag is -1"):
                call(x, 1 - rank, -1)
            with pytest.raises(TypeError, match="tag is 'a'"):
                call(x, 1 - rank, "a")
        with pytest.raises(
            ValueError, match=r"recv on rank .: the array is read-only. Pass a copy\."
        ):
            hvd.recv(np.broadcast_to(x, 1), 1 - rank)
        return hvd.recv(x, 0).item() if rank else hvd.send(x * 5, 1)

    assert on_ranks(2, body) == [None, 5]


def test_an_unmatched_message_is_in_the_stall_report(launch):
    source = """
        import numpy as np, hvd
        hvd.init()
        if hvd.rank() == 0:
            hvd.send(np.ones(1), 1, tag=3)
        if hvd.rank() == 1:
            hvd.recv(np.ones(1), 0, tag=4)
        """
    env = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "1", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "2"}
    result = launch(3, source, env=env)
    assert result.returncode != 0
    sent, awaited = (f"message 1 from rank 0 to rank 1 with tag {tag}" for tag in (3, 4))
    assert f"{sent} was submitted by rank 0 and not by rank 1" in result.stderr
    assert f"rank 1: waiting for {awaited}" in result.stderr


def test_a_last_message_arrives_and_a_later_one_names_who_left(on_ranks):
    def body():
        if hvd.rank() == 0:
            hvd.send(np.ones(1_000_000), 1)
        elif hvd.rank() == 1:
            assert hvd.recv(np.zeros(1_000_000), 0).all()
            for gone in 0, 2:  # with the second, it has exchanged nothing
                with pytest.raises(PeerLostError, match=f"shut down on rank {gone}"):
                    hvd.recv(np.zeros(1), gone)
        hvd.shutdown()

    on_ranks(3, body)


def test_a_send_to_a_receiver_that_has_given_up_fails(on_ranks):
    def body():
        some, _ = among_members((0, 1))
        if hvd.rank() == 1:
            some._engine.set_timeout(0.1)
            with pytest.raises(StallError):
                hvd.recv(np.zeros(1), 0, process_set=some)
        hvd.barrier()
        if hvd.rank() == 0:
            time.sleep(0.1)  # the news and the barrier take different ways
            with pytest.raises(StallError, match="rank 1 gave up"):
                hvd.send(np.ones(1), 1, process_set=some)
        hvd.barrier()
        hvd.shutdown()

    on_ranks(2, body)


def test_an_offer_is_seen_until_it_is_received(on_ranks):
    def body():
        engine = hvd.global_process_set._engine
        if hvd.rank() == 0:
            hvd.send(np.ones(1), 1, 8)
        else:
            while not messages.is_offered(engine, 0, 8):
                time.sleep(0.001)
            assert not messages.is_offered(engine, 0, 9)
            receiving = hvd.recv_async(np.zeros(1), 0, 8)
            assert not messages.is_offered(engine, 0, 8)
            assert hvd.synchronize(receiving) == 1

    on_ranks(2, body)


def among_members(ranks):
    world = hvd._runtime.current_world()
    registered = world.add_set_among_members(ranks, hvd.global_process_set._engine)
    return registered.bind(hvd.ProcessSet(ranks)), lambda: world.remove_set(registered)


@pytest.mark.parametrize("hosts", ["aaaa", "abab", "abcd"])
def test_members_make_a_set_alone_and_in_any_order(on_ranks, hosts):
    def body():
        for seed, ranks in enumerate([(3, 0, 2), (1, 0), (2, 3), (2, 1, 3, 0), (1,)]):
            if hvd.rank() in ranks:
                some, remove = among_members(ranks)
                gathered = hvd.allgather(np.array([hvd.rank()]), process_set=some)
                assert tuple(gathered) == ranks
                cases.check_many(seed, batches=4, process_set=some)
                remove()
        hvd.shutdown()  # at once: the others may still be finishing a set that this rank removed

    on_ranks(4, body, hosts=hosts)


def test_a_timeout_ends_requests_and_messages_without_a_caller(on_ranks):
    def body():
        some, _ = among_members((1, 0))
        some._engine.set_timeout(0.2)
        if hvd.rank() == 0:
            handles = hvd.allreduce_async(1, process_set=some), hvd.send_async(1, 1, 0, some)
            for handle in handles:
                while not hvd.poll(handle):
                    time.sleep(0.01)
                with pytest.raises(StallError, match=r"(?s)not by rank 1.*timeout of 0.2 s"):
                    hvd.synchronize(handle)
        hvd.barrier()
        hvd.shutdown()

    on_ranks(2, body)
