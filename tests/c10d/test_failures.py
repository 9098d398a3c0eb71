"""Mismatches, bad arguments, timeouts and dead ranks."""

import signal
import sys
import textwrap
from datetime import timedelta

import pytest

import hvd
from hvd.exceptions import MismatchError, RankError, StallError
from tests.c10d.groups import on_group
from tests.harness import mpi

__all__ = ["on_group"]

SHORT = timedelta(milliseconds=300)


def assert_usable(torch, dist):
    dist.all_reduce(tensor := torch.ones(2))
    assert tensor.tolist() == [dist.get_world_size()] * 2


def test_mismatched_calls_name_the_ranks(on_group):
    def body(torch, dist, rank):
        odd, ones, ops = rank == 2, torch.ones(4), dist.ReduceOp
        own = torch.ones(3 if odd else 4)
        calls = {
            "shapes": lambda: dist.all_reduce(own),
            "data types": lambda: dist.broadcast(ones.double() if odd else ones, 0),
            "ops": lambda: dist.all_reduce(ones, ops.MAX if odd else ops.SUM, async_op=True).wait(),
            "root ranks": lambda: dist.reduce(ones, int(odd)),
            "operations": lambda: dist.barrier() if odd else dist.all_reduce(ones),
            "shapes ": lambda: dist.all_gather([own.clone() for _ in range(4)], own),
            "shapes in": lambda: dist.scatter(own, [own] * 4 if rank == 0 else None),
            "shapes i": lambda: dist.gather(own, [own] * 4 if rank == 0 else None),
        }
        for what, call in calls.items():
            with pytest.raises(MismatchError, match=f"Mismatched {what}.* on rank 2"):
                call()
            assert_usable(torch, dist)

    on_group(4, body)


def test_sizes_that_only_add_up_right_are_refused(on_group):
    def body(torch, dist, rank):
        sizes = [1, 3, 2, 4] if rank == 0 else [1, 2, 3, 4]
        parts = [torch.ones(size) for size in sizes]
        with pytest.raises(MismatchError, match="Mismatched shapes of tensor 1"):
            dist.reduce_scatter(torch.ones(rank + 1), parts)
        own = torch.ones(rank + 1)
        for call in (
            lambda: dist.all_gather(parts, own),
            lambda: dist.all_to_all(parts, [own] * 4),
            lambda: dist.all_to_all_single(torch.ones(10), own.repeat(4), sizes),
        ):
            if rank == 0:
                with pytest.raises(MismatchError, match="rank 1 sent 2 elements, and the output"):
                    call()
            else:
                call()
        assert_usable(torch, dist)

    on_group(4, body)


def test_one_ranks_bad_argument_fails_the_call_on_all(on_group):
    def body(torch, dist, rank):
        def pick(bad, good):
            return bad if rank else good

        two, four = torch.ones(2), torch.ones(4)
        calls = {
            r"output has shape \[2\]": lambda: dist.all_gather_into_tensor(pick(two, four), two),
            "list has 1 tensors": lambda: dist.all_gather([two] * pick(1, 2), two),
            "the source is 5": lambda: dist.broadcast(two, pick(5, 0)),
            "split sizes are": lambda: dist.all_to_all_single(two, two, None, pick([1, 2], None)),
            "is expanded": lambda: dist.all_reduce(pick(two[:1].expand(2), two)),
            "float32": lambda: dist.all_reduce(pick(two, two.int()), dist.ReduceOp.BAND),
        }
        for words, call in calls.items():
            with pytest.raises(pick(ValueError, RankError), match=words):
                call()
            assert_usable(torch, dist)

    on_group(2, body)


def test_a_failure_reaches_futures_and_otherwise_the_next_barrier(on_group):
    def body(torch, dist, rank):
        work = dist.all_reduce(torch.ones(2 + rank), async_op=True)
        with pytest.raises(RuntimeError, match="Mismatched shapes"):
            work.get_future().then(lambda future: future.value()).wait()
        assert not work.is_success() and isinstance(work.exception(), MismatchError)
        dist.barrier()
        dist.all_reduce(torch.ones(2 + rank), async_op=True)
        with pytest.raises(MismatchError, match="Mismatched shapes"):
            dist.barrier()
        dist.barrier()

    on_group(2, body)


@pytest.mark.parametrize("way", ["blocking", "future", "recv", "any source", "changed", "own"])
def test_a_timeout_names_the_missing_rank(on_group, way):
    def body(torch, dist, rank):
        group, tensor = dist.new_group(), torch.ones(1)
        if way not in ("changed", "own"):
            dist.barrier()  # so that both start to make it at once
            group = dist.new_group(timeout=SHORT * 3)
        calls = {
            "blocking": lambda: dist.all_reduce(tensor, group=group),
            "future": lambda: (
                dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
            ),
            "recv": lambda: dist.recv(tensor, 1, group),
            "any source": lambda: dist.recv(tensor, group=group),
            "changed": lambda: (group.set_timeout(SHORT), dist.barrier(group)),
            "own": lambda: group.barrier(timeout=SHORT).wait(),
        }
        if rank == 0:
            kind = RuntimeError if way == "future" else StallError
            with pytest.raises(kind, match=r"(?is)(?=.*timed out).*ranks?:? \[?1"):
                calls[way]()
        assert_usable(torch, dist)

    on_group(2, body)


def test_a_calls_timeout_may_be_longer_than_the_groups_and_spares_older_work(on_group):
    def body(torch, dist, rank):
        group, tensor = dist.group.WORLD, torch.ones(1)
        if rank == 1:
            hvd.barrier()
            dist.barrier()
            group.allreduce(tensor).wait()
            dist.send(tensor, 0)
            return tensor.item()
        message = dist.irecv(received := torch.zeros(1), 1)
        with pytest.raises(RuntimeError, match="barrier on rank 0: wait timed out"):
            group.barrier(timeout=SHORT).wait()
        patient = group.allreduce(tensor, timeout=timedelta(hours=1))
        group.set_timeout(SHORT)
        with pytest.raises(RuntimeError, match="still pending"):
            patient.wait(SHORT * 5)
        group.set_timeout(timedelta(minutes=1))
        hvd.barrier()
        assert patient.wait() and message.wait()
        return received.item()

    assert on_group(2, body) == [2, 2]


def test_aborting_a_group_fails_its_work(on_group):
    def body(torch, dist, rank):
        group = dist.new_group()
        if rank == 0:
            works = [dist.barrier(group, async_op=True), dist.irecv(torch.ones(1), group=group)]
            dist.distributed_c10d._abort_process_group(group)
            for work in works:
                with pytest.raises(hvd.HorovodInternalError):
                    work.wait()
        assert_usable(torch, dist)

    on_group(2, body)


@pytest.mark.own_job
def test_a_dead_rank_raises_in_backward_and_in_every_wait(tmp_path):
    source = """
        import os, signal, subprocess, sys
        import torch, torch.distributed as dist

        rank = len(sys.argv) - 1
        victim = rank or subprocess.Popen([sys.executable, __file__, "victim"])
        dist.init_process_group("hvd", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(2):  # DDP's second forward pass has a broadcast of its own
            model(torch.ones(2)).sum().backward()
        loss = model(torch.ones(2)).sum()
        if rank == 0:
            works = [dist.irecv(torch.ones(1), 1), dist.irecv(torch.ones(1))]
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        for call in loss.backward, works[0].wait, works[1].wait, dist.barrier:
            try:
                call()
            except RuntimeError as error:
                print("raised", "rank 1" in str(error))
        dist.destroy_process_group()
        victim.wait()
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    result = mpi.run([sys.executable, "script.py"], None, 120, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "raised True\n" * 4), result.stderr


def test_a_signal_handler_may_use_the_group_while_a_wait_is_interrupted(on_group):
    def body(torch, dist, rank):
        def handler(*_):
            hvd.barrier()
            dist.barrier()

        tensor = torch.ones(1)
        if rank == 1:
            hvd.barrier()
            dist.all_reduce(tensor)
            dist.barrier()
            return tensor.item()
        work = dist.all_reduce(tensor, async_op=True)
        before = signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        work.wait()
        signal.signal(signal.SIGALRM, before)
        return tensor.item()

    assert on_group(2, body) == [2, 2]


def test_destroying_in_a_finally_lets_the_exception_out(on_group):
    def body(torch, dist, rank):
        if rank == 0:
            with pytest.raises(ZeroDivisionError):
                try:
                    dist.isend(torch.ones(1), 1)
                    print(1 / rank)
                finally:
                    dist.destroy_process_group()

    on_group(2, body)


def test_a_new_group_waits_for_its_members_by_its_own_timeout(on_group):
    def body(torch, dist, rank):
        if rank == 0:
            with pytest.raises(StallError, match=r"new_group on rank 0: .*and not by rank 1"):
                dist.new_group([0, 1], timeout=SHORT)
        hvd.barrier()
        assert_usable(torch, dist)

    on_group(2, body)
