"""`out=` of allgather, alltoall and reducescatter."""

import tracemalloc

import numpy as np
import pytest

import hvd
from hvd.exceptions import RankError
from tests.harness.outputs import check_outputs


@pytest.mark.parametrize("hosts", ["a", "aa", "ab", "aaa", "aab", "abab"])
def test_results_equal_numpy_wherever_out_lies(on_ranks, hosts):
    on_ranks(len(hosts), lambda: check_outputs(len(hosts), np.array, np.asarray), hosts=hosts)


def test_torch_tensors(on_ranks):
    def body():
        import torch

        import horovod.torch

        check_outputs(0, torch.tensor, np.asarray, longest=500)

        weight, out = torch.ones(2, requires_grad=True), torch.zeros(4)
        loss = (torch.ones(4, requires_grad=True) * out).sum()
        assert horovod.torch.allgather(weight.detach(), out=out) is out
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        for call in horovod.torch.allgather, horovod.torch.alltoall, horovod.torch.reducescatter:
            with pytest.raises(ValueError, match="no gradient flows through out"):
                call(weight, out=out)

    on_ranks(2, body)


def test_a_plain_out_is_written_where_it_lies(on_ranks):
    def body():
        engine, tensor = hvd.global_process_set._engine, np.ones(1 << 18)
        for call, rows in (
            (hvd.allgather, 2 << 18),
            (hvd.alltoall, 1 << 18),
            (hvd.reducescatter, 1 << 17),
        ):
            out, before = np.zeros(rows), engine.counters["plain_tensors"]
            tracemalloc.start()
            call(tensor, out=out)
            allocated = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert (out == 1).all()
            assert engine.counters["plain_tensors"] == before + 2
            assert allocated < 1 << 16

    on_ranks(2, body)


def test_one_ranks_bad_out_fails_on_all_and_changes_nothing(on_ranks):
    def body():
        def uneven(tensor, out):
            return hvd.alltoall(tensor, [3, 3], out=out)

        tensor, frozen = np.ones((6, 2)), np.zeros((12, 2))
        frozen.flags.writeable = False
        for call, rows, bad, message in [
            (hvd.allgather, 12, np.zeros((11, 2)), "out has 11 rows, and the result 12"),
            (hvd.alltoall, 6, np.zeros((7, 2)), "out has 7 rows, and the result 6"),
            (uneven, 6, np.zeros((5, 2)), "out has 5 rows, and the result 6"),
            (hvd.reducescatter, 3, np.zeros((6, 2)), r"out is float64 \[6, 2\].*float64 \[3, 2\]"),
            (hvd.allgather, 12, np.zeros((12, 2), "f4"), r"out is float32.*float64 \[\*, 2\]"),
            (hvd.allgather, 12, np.zeros(24), r"out is float64 \[24\]"),
            (hvd.allgather, 12, frozen, "out cannot be written.*read-only"),
            (hvd.allgather, 12, [0] * 12, "out cannot be written.*got a list"),
        ]:
            for good in np.zeros((rows, 2)), None, bad:
                out = bad if hvd.rank() else good
                with pytest.raises(
                    RankError, match=f"on rank [{int(good is not bad)}1]: {message}"
                ):
                    call(tensor, out=out)
                assert not np.any(out)
        with pytest.raises(ValueError, match="compressed result"):
            hvd.reducescatter(tensor, compression=hvd.Compression.fp16, out=np.zeros((3, 2)))
        assert hvd.allreduce(1, op=hvd.Sum) == 2

    on_ranks(2, body)
