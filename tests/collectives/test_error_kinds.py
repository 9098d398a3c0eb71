"""The class with which a request fails, and failing on all ranks together."""

import pickle
import time
import traceback

import numpy as np
import pytest

import hvd
from hvd._collectives import all_or_none, require_same
from hvd.exceptions import MismatchError, PeerLostError, RankError, ShutdownError, StallError


def test_each_kind_is_a_horovod_internal_error():
    for kind in MismatchError, RankError, PeerLostError, StallError, ShutdownError:
        copy = pickle.loads(pickle.dumps(kind("why")))
        assert type(copy) is kind
        assert isinstance(copy, hvd.HorovodInternalError)
        assert "HorovodInternalError" in traceback.format_exception_only(copy)[0]


def test_a_mismatch_or_a_ranks_own_error_leaves_the_set_usable(on_ranks):
    def body():
        with pytest.raises(MismatchError):
            hvd.allreduce(np.ones(1 + hvd.rank()))
        engine = hvd.global_process_set._engine
        with pytest.raises(RankError, match=r"^no luck é$"):
            if hvd.rank() == 1:
                engine.run("allreduce", [], error=("ValueError", "no luck é"))
            hvd.allreduce(np.ones(3))
        return hvd.allreduce(1, op=hvd.Sum)

    assert on_ranks(3, body) == [3] * 3


def test_a_rank_that_shuts_down_is_lost_to_the_others(on_ranks):
    def body():
        rank = hvd.rank()
        handle = hvd.allreduce_async(np.ones(1), name=str(rank))
        if rank == 1:
            hvd.shutdown()
        with pytest.raises(ShutdownError if rank else PeerLostError):
            hvd.synchronize(handle)
        if rank == 0:
            with pytest.raises(PeerLostError):
                hvd.barrier()
            hvd.shutdown()

    on_ranks(2, body)


def test_a_stall_that_one_rank_gives_up_on_is_a_stall_on_all(on_ranks):
    def body():
        if hvd.rank() == 1:
            time.sleep(0.3)
        with pytest.raises(StallError):
            hvd.allreduce(np.ones(1), name=str(hvd.rank()))
        hvd.shutdown()

    # They bind `init` too, which a busy machine delays.
    limits = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 2, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 2}
    on_ranks(2, body, env=limits)


@pytest.mark.parametrize(
    ("raised", "heard"),
    [(FileNotFoundError, FileNotFoundError), (UnicodeError, ValueError), (KeyError, Exception)],
)
def test_all_raise_what_one_rank_did(on_ranks, raised, heard):
    def body():
        with pytest.raises(Exception, match="cause") as caught, all_or_none("step"):
            if hvd.rank() == 2:
                raise raised("cause")
        assert caught.type is (raised if hvd.rank() == 2 else heard)
        assert hvd.rank() == 2 or f"step on rank {hvd.rank()}: rank 2 failed." in str(caught.value)
        with all_or_none("step") as same:
            same["the size"] = 4

    on_ranks(3, body)


def test_values_that_differ_are_named_on_all_ranks(on_ranks):
    def body():
        message = "the size is 0 on rank 0 and 1 on rank 2"
        with pytest.raises(ValueError, match=message), all_or_none("step") as same:
            same["the size"] = hvd.rank() // 2
        with pytest.raises(TypeError, match=f"{message}. Mend it."):
            require_same("step", "the size", hvd.rank() // 2, "Mend it.", TypeError)

    on_ranks(3, body)


def test_ranks_in_different_calls_on_process_sets_do_not_wait_for_each_other(on_ranks):
    def body():
        first = hvd.add_process_set([0])
        with pytest.raises(ValueError, match=r"add_process_set.* on rank 0.*remove_process_set"):
            hvd.remove_process_set(first) if hvd.rank() else hvd.add_process_set([1])
        assert hvd.remove_process_set(first)

    on_ranks(2, body)
