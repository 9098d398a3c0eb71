"""reduce, gather, scatter and the bitwise ops, beyond what the random calls cover."""

import numpy as np
import pytest

import hvd
from hvd.exceptions import MismatchError, RankError
from tests.harness import cases

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("hosts", ["aaa", "aab", "abc"])
def test_blocking_forms_and_out(on_ranks, hosts):
    def body():
        rank, long = hvd.rank(), 300_000
        noise = np.random.default_rng(rank).standard_normal(long).astype("float32")
        reduced, everywhere = hvd.reduce(noise, 1), hvd.allreduce(noise)
        assert reduced.tobytes() == everywhere.tobytes() if rank == 1 else reduced is None

        whole = np.arange(3 * long).reshape(-1, 2)
        out = np.zeros_like(whole)
        gathered = hvd.gather(np.split(whole, 3)[rank], 2, out=out)
        assert gathered is (out if rank == 2 else None)
        np.testing.assert_array_equal(out, whole * (rank == 2))

        share = np.zeros((long // 2, 2), int)
        assert hvd.scatter(out if rank == 2 else out[:0], 2, out=share) is share
        np.testing.assert_array_equal(share, np.split(whole, 3)[rank])

    on_ranks(3, body, hosts=hosts)


def test_only_the_roots_parts_travel(on_ranks):
    def body():
        def sent(call):
            before = hvd.global_process_set._engine.counters["data_bytes"]
            call(np.zeros(300_000, "uint8"), 0)
            return hvd.global_process_set._engine.counters["data_bytes"] - before

        return sent(hvd.gather), sent(hvd.scatter)

    assert on_ranks(3, body, hosts="abc") == [(0, 200_000), (300_000, 0), (300_000, 0)]


def test_mistakes_raise_on_all_ranks_and_the_set_goes_on(on_ranks):
    def body():
        rank, x = hvd.rank(), np.ones((3, 2))
        for call in (hvd.reduce, hvd.gather, hvd.scatter):
            with pytest.raises(MismatchError, match=r"root ranks.*0 on ranks 0, 2; 1 on rank 1"):
                call(x, rank % 2)
            with pytest.raises(MismatchError, match="data types"):
                call(x.astype("float32") if rank == 2 else x, 0)
            with pytest.raises(ValueError, match=f"{call.__name__} on rank {rank}: root_rank is 3"):
                call(x, 3)
        with pytest.raises(MismatchError, match="reduce on rank 0; allreduce on ranks 1, 2"):
            hvd.allreduce(x) if rank else hvd.reduce(x, 0)
        with pytest.raises(RankError, match="gather on rank 1: out has 8 rows, and the result 9"):
            hvd.gather(x, 1, out=np.ones((8, 2)))
        with pytest.raises(RankError, match="scatter on rank 2: out has 2 rows, and the result 1"):
            hvd.scatter(x, 0, out=np.ones((1 + (rank == 2), 2)))
        with pytest.raises(ValueError, match="a 0-d tensor has no rows to gather"):
            hvd.gather(np.array(1), 0)
        return hvd.reduce(rank, 0, op=hvd.Sum)

    assert on_ranks(3, body) == [3, None, None]


def test_bitwise_ops_take_whole_integers_and_nothing_else(on_ranks):
    def body():
        values = np.random.default_rng(0).integers(-(2**63), 2**63, (3, 5000))
        for op, ufunc in cases.BITWISE.items():
            result = hvd.allreduce(values[hvd.rank()], op=op)
            np.testing.assert_array_equal(result, ufunc.reduce(values))
        with pytest.raises(ValueError, match="float32 has no BitwiseOr"):
            hvd.allreduce(np.ones(1, "float32"), op=hvd.BitwiseOr)
        with pytest.raises(ValueError, match="bits cannot be scaled"):
            hvd.allreduce(np.ones(1, int), op=hvd.BitwiseXor, prescale_factor=2)

    on_ranks(3, body)
