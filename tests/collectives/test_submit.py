"""`Engine.submit`, which reads a plain tensor itself and asks the adapter for any other."""

import queue
import sys
import threading

import numpy as np
import pytest
import torch

import hvd
from hvd.exceptions import MismatchError
from tests.harness import cases


def check_every_blocking_form(inputs, wrap):
    rank, size = hvd.rank(), hvd.size()
    total = cases.reduced(inputs, hvd.Sum)
    for call, expected in [
        (lambda x: hvd.allreduce(x, op=hvd.Sum), total),
        (lambda x: hvd.allreduce_(x, op=hvd.Sum), total),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum), np.array_split(total, size)[rank]),
        (lambda x: hvd.broadcast(x, 1), inputs[1]),
        (lambda x: hvd.broadcast_(x, 1), inputs[1]),
        (hvd.allgather, np.concatenate(inputs)),
        (hvd.alltoall, np.concatenate([np.split(x, size)[rank] for x in inputs])),
    ]:
        result = call(wrap(inputs[rank].copy()))
        if isinstance(result, torch.Tensor):
            result = result.detach().resolve_conj().resolve_neg().numpy()
        assert result.shape == expected.shape
        np.testing.assert_array_equal(result, expected)


def unaligned(array):
    result = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), offset=1)
    result[...] = array
    return result


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_agree_whichever_path_each_takes(on_ranks, size):
    def body():
        forms = [
            np.asarray,
            np.asfortranarray,
            unaligned,
            lambda x: x.astype(x.dtype.newbyteorder("S")),
            lambda x: x.view(np.recarray),
            torch.from_numpy,
            lambda x: torch.nn.Parameter(torch.from_numpy(x), x.dtype.kind == "f"),
            lambda x: torch.from_numpy(np.asfortranarray(x)),
            lambda x: torch._neg_view(torch.from_numpy(-x)),
            lambda x: torch.from_numpy(x.conj()).conj(),
        ]
        rng = np.random.default_rng(0)
        for dtype in ("int16", "float32", "complex64"):
            for shape in [(0, 2), (6,), (6, 1, 5), (600, 7)]:
                inputs = [cases.values(rng, shape, dtype) for _ in range(size)]
                for index in range(len(forms)):
                    check_every_blocking_form(inputs, forms[(index + hvd.rank()) % len(forms)])

    on_ranks(size, body)


def test_only_plain_tensors_are_read_without_their_adapter(on_ranks):
    def body():
        def read_directly(call, tensor):
            before = hvd.global_process_set._engine.counters["plain_tensors"]
            call(tensor)
            return hvd.global_process_set._engine.counters["plain_tensors"] - before

        array = np.ones((4, 4), np.float32)
        of_torch = int(hasattr(torch.Tensor, "__dlpack_c_exchange_api__"))
        for call in [
            hvd.allreduce,
            hvd.allreduce_,
            hvd.reducescatter,
            hvd.allgather,
            hvd.alltoall,
            lambda x: hvd.broadcast(x, 1),
            lambda x: hvd.broadcast_(x, 1),
            lambda x: hvd.grouped_allreduce([x]),
            lambda x: hvd.synchronize(hvd.allreduce_async_(x)),
            lambda x: hvd.alltoall(x, [1, 3]),
        ]:
            assert read_directly(call, array) == 1
            assert read_directly(call, torch.tensor(array)) == of_torch
            assert read_directly(call, torch.nn.Parameter(torch.tensor(array))) == of_torch
            for other in array.T, unaligned(array), torch._neg_view(torch.tensor(array)):
                assert read_directly(call, other) == 0

        def gather_later(x):
            hvd.synchronize(hvd.alltoall_async(x, [1, 3]))

        assert read_directly(gather_later, array) == 1
        assert read_directly(gather_later, torch.tensor(array)) == 0  # its dtype could change

    on_ranks(2, body)


def test_a_gathered_result_has_the_dtype_that_was_submitted(on_ranks):
    def body():
        layer = torch.nn.Linear(4, 2)
        torch.nn.init.constant_(layer.weight, hvd.rank())
        handle = hvd.allgather_async(layer.weight)
        layer.half()
        result = hvd.synchronize(handle)
        assert result.dtype == torch.float32
        assert result.tolist() == [[0] * 4] * 2 + [[1] * 4] * 2

    on_ranks(2, body)


def test_a_result_in_place_follows_a_tensor_that_got_other_memory(on_ranks):
    def body():
        for start, expected in [
            (lambda x: hvd.grouped_allreduce_async_([x], op=hvd.Sum), 3),
            (lambda x: hvd.broadcast_async_(x, 1), 2),
        ]:
            tensor = torch.full((5,), hvd.rank() + 1.0)
            handle = start(tensor)
            tensor.data = torch.zeros(5)
            hvd.synchronize(handle)
            assert tensor.tolist() == [expected] * 5

            tensor = torch.full((1 << 16,), hvd.rank() + 1.0)
            handle = start(tensor)
            while not hvd.poll(handle):
                pass
            tensor.share_memory_()  # which frees the memory that the result went to
            hvd.synchronize(handle)
            assert (tensor == expected).all()

    on_ranks(2, body)


def test_work_gives_the_same_results_to_every_wait(on_ranks):
    def body():
        work = hvd.global_process_set._engine.submit(
            "allgather", [np.full(2, hvd.rank()), np.ones(1)]
        )
        first, second = work.wait()
        assert (first.tolist(), second.tolist()) == ([0, 0, 1, 1], [1, 1])
        assert work.done()
        assert work.wait()[0] is first

    on_ranks(2, body)


def test_callbacks_run_on_their_own_thread_though_nobody_waits(on_ranks):
    def body():
        engine, heard = hvd.global_process_set._engine, queue.SimpleQueue()

        def note(work):
            try:
                heard.put((threading.current_thread().name, work.wait()[0].tolist()))
            except MismatchError as error:
                heard.put(type(error))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "unraisablehook", lambda report: heard.put(report.exc_type))
            unmatched = engine.submit("allreduce", [np.ones(1)], name=f"of {hvd.rank()}")
            unmatched.then(note)
            work = engine.submit("allreduce", [np.ones(2)], name="common")
            work.then(note)
            assert heard.get(timeout=60) == ("hvd callbacks", [2, 2])
            work.then(lambda _: 1 / 0)
            work.then(note)
            assert heard.get(timeout=60) is ZeroDivisionError
            assert heard.get(timeout=60) == ("hvd callbacks", [2, 2])
            hvd.barrier()
            engine.submit("allreduce", [np.ones(5)], name=f"of {1 - hvd.rank()}")
            assert heard.get(timeout=60) is MismatchError
            hvd.barrier()

    on_ranks(2, body)


def test_a_read_only_array_is_read_and_never_written(on_ranks):
    def body():
        array = np.ones(4)
        array.flags.writeable = False
        assert (hvd.allreduce(array, op=hvd.Sum) == 2).all()
        for call in (hvd.allreduce_, hvd.allreduce_async_, lambda x: hvd.broadcast_(x, 0)):
            with pytest.raises(ValueError, match="read-only"):
                call(array)

    on_ranks(2, body)


def test_large_results_never_share_the_memory_that_is_kept_for_reuse(on_ranks):
    def body():
        held = []
        for value, mebibytes in enumerate([17, 17, 17, 20, 17, 40, 17]):
            result = hvd.allgather(np.full(mebibytes << 20, value, np.uint8))
            held = [*held[-1:], (value, result)]
            assert all((earlier == expected).all() for expected, earlier in held)

    on_ranks(2, body)
