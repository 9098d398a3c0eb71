"""Work, futures and the order of calls. `hvd.barrier` holds a rank back, outside of the group."""

import datetime
import gc
import time
import weakref

import pytest

import hvd
from tests.c10d.groups import on_group, soon

__all__ = ["on_group"]


def test_work_is_pending_until_all_have_called(on_group):
    def body(torch, dist, rank):
        tensor = torch.ones(3)
        if rank == 1:
            hvd.barrier()
        work = dist.all_reduce(tensor, async_op=True)
        future = work.get_future()
        if rank == 0:
            with pytest.raises(RuntimeError, match="all_reduce on rank 0: wait timed out after"):
                work.wait(datetime.timedelta(milliseconds=10))
            assert not (work.is_completed() or future.done())
            hvd.barrier()
        assert work.wait() and work.is_completed() and work.is_success()
        assert future.value()[0] is work.result()[0] is tensor
        assert tensor.tolist() == [2, 2, 2]

    on_group(2, body)


def test_a_callback_may_wait_for_another_future(on_group):
    def body(torch, dist, rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

        if rank == 1:
            hvd.barrier()
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).then(again)
        if rank == 0:
            hvd.barrier()
        return future.wait()[0].item()

    assert on_group(2, body) == [8, 8]


def test_a_hooks_callbacks_make_their_calls_before_the_next_buckets(on_group):
    def body(torch, dist, rank):
        order = []

        def start(tensor):
            work = dist.all_reduce(tensor, dist.ReduceOp.AVG, async_op=True)
            order.append(len(tensor))
            return work.get_future()

        def hook(_, bucket):
            def then(future):
                time.sleep(0.005 * rank)
                start(torch.ones(1)).wait()
                return future.value()[0]

            return start(bucket.buffer()).then(then)

        layers = torch.nn.Sequential(*(torch.nn.Linear(9, 9, bias=False) for _ in range(4)))
        model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-6)
        model.register_comm_hook(None, hook)
        for _ in range(3):
            order.clear()
            model(torch.ones(9)).sum().backward()
        return order

    assert on_group(2, body) == [[81, 1] * 4] * 2


def test_calls_that_share_memory_run_in_order(on_group):
    def body(torch, dist, rank):
        for length in 4, 100_000:
            whole, last = torch.full((2, length), rank + 1.0), torch.empty(length)
            copies = [torch.empty(length), torch.empty(length)]
            dist.all_reduce(whole, async_op=True)
            dist.all_reduce(whole[1], async_op=True)
            dist.all_gather(copies, whole[1], async_op=True)
            dist.reduce(whole.t(), 0, async_op=True)
            dist.broadcast(whole, 0, async_op=True)
            dist.all_reduce(copies[0], async_op=True)
            dist.reduce_scatter_tensor(last, whole)
            dist.barrier()
            assert last.unique().tolist() == [24 if rank else 12]
            assert [copy.unique().tolist() for copy in copies] == [[12], [6]]

    on_group(2, body)


def test_calls_that_share_none_or_only_read_wait_for_nobody(on_group):
    def body(torch, dist, rank):
        matrix, source, outputs = torch.ones(3, 2), torch.ones(1), torch.empty(2, 2)
        if rank == 1:
            hvd.barrier()
        works = [dist.all_reduce(column, async_op=True) for column in matrix.t()]
        works += [dist.all_gather_into_tensor(row, source, async_op=True) for row in outputs]
        works.append(dist.barrier(async_op=True))
        if rank == 0:
            hvd.barrier()
        works[-1].get_future().wait()
        assert (matrix.sum(), outputs.sum()) == (12, 4)

    on_group(2, body)


def test_work_that_nobody_awaits_arrives_and_is_released(on_group):
    def body(torch, dist, rank):
        dense, columns, outputs = torch.ones(2), torch.ones(2, 3).t(), list(torch.zeros(2, 1))
        dist.all_reduce(dense, async_op=True)
        dist.all_reduce(columns, async_op=True)
        dist.all_gather(outputs, torch.ones(1), async_op=True)
        soon(lambda: (dense.sum(), columns.sum(), sum(outputs)) == (4, 12, 2))
        reference = weakref.ref(dense)
        dense = None
        for _ in range(5):
            dist.all_reduce(torch.ones(1))
        assert reference() is None

    on_group(2, body)


def test_destroying_a_group_completes_its_work(on_group):
    def body(torch, dist, rank):
        tensor, received = torch.ones(100_000), torch.zeros(2)
        dist.all_reduce(tensor, async_op=True)
        dist.irecv(received, 1 - rank)
        dist.isend(torch.ones(2), 1 - rank)
        dist.destroy_process_group()
        return tensor.sum().item(), received.tolist()

    assert on_group(2, body) == [(200_000, [1, 1])] * 2


def test_a_callback_may_wait_for_a_later_future(on_group):
    def body(torch, dist, rank):
        def start():
            return dist.all_reduce(torch.ones(1), async_op=True).get_future()

        if rank == 1:
            hvd.barrier()  # so that rank 0's futures end only once its callback is in place
        first, second = start(), start()
        both = first.then(lambda done: done.value()[0] + second.wait()[0])
        if rank == 0:
            hvd.barrier()
        return both.wait().item()

    assert on_group(2, body) == [4, 4]


def test_a_summed_loss_does_not_keep_its_graph(on_group):
    def body(torch, dist, rank):
        leaf = torch.ones(3, requires_grad=True)
        alive = weakref.ref(leaf)
        dist.all_reduce(leaf.sum(), async_op=True).wait()
        del leaf
        gc.collect()
        return alive() is None

    assert on_group(2, body) == [True, True]
