"""send and recv."""

import threading

import pytest

import hvd
from tests.c10d.groups import on_group, soon

__all__ = ["on_group"]


def test_messages_pair_by_tag_and_keep_their_order(on_group):
    def body(torch, dist, rank):
        if rank == 0:
            works = [dist.isend(torch.tensor(n), 1, tag=n % 2) for n in range(4)]
            return all(work.wait() for work in works)
        received = torch.zeros(4, dtype=torch.int64)
        assert [dist.recv(received[n], 0, tag=int(n < 2)) for n in range(4)] == [0] * 4
        return received.tolist()

    assert on_group(2, body) == [True, [1, 3, 0, 2]]


def test_a_barrier_does_not_wait_for_messages(on_group):
    def body(torch, dist, rank):
        work = dist.irecv(received := torch.zeros(1), 1 - rank)
        dist.barrier()
        dist.send(torch.tensor([rank + 1.0]), 1 - rank)
        work.wait()
        return received.item()

    assert on_group(2, body) == [2, 1]


def test_messages_that_share_memory_run_in_order(on_group):
    def body(torch, dist, rank):
        tensor = torch.full((100_000,), rank + 1.0)
        dist.isend(tensor, 1 - rank)
        dist.irecv(tensor, 1 - rank)
        dist.broadcast(tensor, 0)
        return tensor.unique().tolist()

    assert on_group(2, body) == [[2], [2]]


def test_a_halo_exchange_between_columns(on_group):
    def body(torch, dist, rank):
        grid = torch.full((3, 4), rank + 1.0)
        ops = [dist.P2POp(dist.irecv, grid[:, column], 1 - rank) for column in (0, 3)]
        ops += [dist.P2POp(dist.isend, grid[:, column], 1 - rank) for column in (2, 1)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        return grid.unique(dim=0).tolist()

    assert on_group(2, body) == [[[2, 1, 1, 2]], [[1, 2, 2, 1]]]


def test_coalesced_and_functional_messages(on_group):
    def body(torch, dist, rank):
        own, received = torch.tensor([rank + 1.0]), torch.zeros(2, 1)
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.irecv(received[0], 1 - rank)
            dist.isend(own, 1 - rank)
        assert received[0] == 2 - rank
        ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
        if hasattr(ops, "batch_p2p_ops"):
            arguments = ["irecv", "isend"], [1 - rank] * 2, [0, 0], [received[1], own]
            for result in ops.batch_p2p_ops(*arguments, name):
                ops.wait_tensor(result)
            assert received[1] == 2 - rank

    on_group(2, body)


def test_receiving_from_any_rank(on_group):
    def body(torch, dist, rank):
        group = dist.new_group([1, 2, 3])
        tensor = torch.tensor([rank])
        if rank == 2:
            sources = []
            for _ in range(4):
                sources.append(dist.recv(tensor, group=group, tag=5))
                assert tensor == sources[-1]
            assert sorted(sources) == [1, 1, 3, 3]
        elif rank != 0:
            dist.send(tensor, 2, group, tag=5)
            dist.send(tensor, 2, group, tag=5)

    on_group(4, body)


def test_receives_from_any_rank_are_served_in_order_with_nobody_waiting(on_group):
    def body(torch, dist, rank):
        received = torch.zeros(2, 4, dtype=torch.int64)
        if rank == 0:
            other_tag = dist.irecv(received[:, 3], tag=1)
            for column in range(3):
                dist.irecv(received[:, column])
            hvd.barrier()
            soon(lambda: received[1].tolist() == [1, 2, 3, 4])
            assert other_tag._source_rank() == 1
            soon(lambda: "hvd recv" not in [thread.name for thread in threading.enumerate()])
        else:
            hvd.barrier()
            for value in 1, 2, 3, 4:
                dist.send(torch.tensor([value, value]), 0, tag=value // 4)

    on_group(2, body)


def test_bad_messages(on_group):
    def body(torch, dist, rank):
        tensor = torch.zeros(2 + rank)
        with pytest.raises(RuntimeError, match=r"\[2\] on rank 0; \[3\] on rank 1"):
            (dist.recv if rank else dist.send)(tensor, 1 - rank)
        with pytest.raises(ValueError, match=f"send on rank {rank}: the peer is this rank itself"):
            dist.isend(tensor, rank)
        with pytest.raises(ValueError, match="the peer is 2"):
            dist.irecv(tensor, 2)
        with pytest.raises(ValueError, match="the tag is -1"):
            dist.irecv(tensor, tag=-1)
        (dist.recv if rank else dist.send)(tensor := torch.tensor([rank + 7]), 1 - rank)
        return tensor.item()

    assert on_group(2, body) == [7, 7]
