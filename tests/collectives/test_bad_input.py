"""Mistakes get a clear error, change no buffer, and leave the library usable."""

import re

import numpy as np
import pytest

import hvd
from hvd._common.settings import read_settings

ones = np.ones


def test_ranks_that_disagree_all_get_the_same_error(on_ranks):
    def body():
        odd = hvd.rank() == 1
        calls = {
            "shapes in allreduce.w: [3] on ranks 0, 2; [4] on rank 1": (
                ones(3 + odd),
                lambda x: hvd.allreduce_(x, name="w"),
            ),
            "shapes in allreduce.big: [300, 200] on ranks 0, 2; [200, 300] on rank 1": (
                ones((200, 300) if odd else (300, 200)),
                lambda x: hvd.allreduce_(x, name="big"),
            ),
            "data types in allreduce.w: float32 on ranks 0, 2; int32 on rank 1": (
                ones(3, "i4" if odd else "f4"),
                lambda x: hvd.allreduce_(x, name="w", op=hvd.Sum),
            ),
            "ops in allreduce.w: Sum on ranks 0, 2; Max on rank 1": (
                ones(3),
                lambda x: hvd.allreduce_(x, name="w", op=hvd.Max if odd else hvd.Sum),
            ),
            "prescale factors in allreduce.w: 2 on ranks 0, 2; 0.1 on rank 1": (
                ones(3),
                lambda x: hvd.allreduce_(x, name="w", prescale_factor=0.1 if odd else 2),
            ),
            "root ranks in broadcast.w: 0 on ranks 0, 2; 1 on rank 1": (
                ones(3) * hvd.rank(),
                lambda x: hvd.broadcast_(x, int(odd), name="w"),
            ),
            "shapes in allgather.w: [*, 2] on ranks 0, 2; [*, 3] on rank 1": (
                ones((hvd.rank(), 2 + odd)),
                lambda x: hvd.allgather(x, name="w"),
            ),
            "numbers of tensors in grouped_allreduce.w: 1 on ranks 0, 2; 2 on rank 1": (
                ones(3),
                lambda x: hvd.grouped_allreduce([x] * (1 + odd), name="w"),
            ),
            "allreduce on ranks 0, 2; allgather on rank 1": (
                ones(3),
                hvd.allgather if odd else hvd.allreduce_,
            ),
            r"in allreduce.a\u000a\"b: [1] on": (
                ones(1 + odd),
                lambda x: hvd.allreduce_(x, name='a\n"b'),
            ),
        }
        messages = []
        for expected, (tensor, call) in calls.items():
            before = tensor.copy()
            with pytest.raises(hvd.HorovodInternalError, match=r"^Mismatched ") as caught:
                call(tensor)
            assert expected in str(caught.value)
            np.testing.assert_array_equal(tensor, before)
            assert hvd.allreduce(1, op=hvd.Sum) == 3
            messages.append(str(caught.value))
        return messages

    first, *others = on_ranks(3, body)
    assert others == [first, first]


def test_one_mismatch_does_not_spoil_the_requests_beside_it(on_ranks):
    def body():
        good = hvd.allreduce_async(ones(2), op=hvd.Sum)
        bad = hvd.allreduce_async(ones(1 + hvd.rank()))
        with pytest.raises(hvd.HorovodInternalError):
            hvd.synchronize(bad)
        assert hvd.synchronize(good).tolist() == [2, 2]

    on_ranks(2, body)


def test_only_allreduce_runs_during_a_join(on_ranks):
    def body():
        if hvd.rank() != 0:
            for call in (
                hvd.allgather,
                hvd.reducescatter,
                hvd.alltoall,
                lambda x: hvd.broadcast(x, 1),
            ):
                with pytest.raises(hvd.HorovodInternalError, match="rank 0 called join"):
                    call(ones(3))
            hvd.barrier()
        assert hvd.join() != 0

    on_ranks(3, body)


def test_local_mistakes(on_ranks):
    def body():
        frozen = ones(3)
        frozen.flags.writeable = False
        internal = hvd.HorovodInternalError
        for error, text, call in [
            (ValueError, "read-only", lambda: hvd.allreduce_(frozen)),
            (ValueError, "read-only", lambda: hvd.broadcast_(frozen, 0)),
            (ValueError, "1.5 cannot change in place", lambda: hvd.allreduce_(1.5)),
            (ValueError, "holds Python objects", lambda: hvd.allgather(np.array([None]))),
            (TypeError, "got a list", lambda: hvd.allreduce([1, 2])),
            (ValueError, "no arithmetic", lambda: hvd.allreduce(np.array(["a"]))),
            (ValueError, "complex128 has no Min", lambda: hvd.allreduce(1j, op=hvd.Min)),
            (ValueError, "bool cannot be averaged", lambda: hvd.allreduce(True)),
            (ValueError, "op is 'sum'", lambda: hvd.allreduce(1, op="sum")),
            (ValueError, "both average", lambda: hvd.allreduce(1, average=True, op=hvd.Sum)),
            (ValueError, "factor is nan", lambda: hvd.allreduce(1.0, prescale_factor=np.nan)),
            (TypeError, "factor is None", lambda: hvd.allreduce(1.0, prescale_factor=None)),
            (TypeError, "name is 7", lambda: hvd.allreduce(1, name=7)),
            (ValueError, "100000 bytes long", lambda: hvd.allreduce(1, name="x" * 100_000)),
            (ValueError, "root_rank is 3", lambda: hvd.broadcast(1, 3)),
            (ValueError, "root_rank is -1", lambda: hvd.broadcast_object(1, -1)),
            (TypeError, "root_rank is 'first'", lambda: hvd.broadcast(1, "first")),
            (ValueError, "process_set is [0]", lambda: hvd.barrier([0])),
            (ValueError, "4 rows do not divide", lambda: hvd.alltoall(ones(4))),
            (ValueError, "splits is [1, 1]", lambda: hvd.alltoall(ones(4), [1, 1])),
            (ValueError, "splits is [2, 2, 1]", lambda: hvd.alltoall(ones(4), [2, 2, 1])),
            (ValueError, "splits is [2, -1, 1]", lambda: hvd.alltoall(ones(4), [2, -1, 1])),
            (ValueError, "splits is [1.0, 1, 1]", lambda: hvd.alltoall(ones(4), [1.0, 1, 1])),
            (ValueError, "0-d", lambda: hvd.reducescatter(1.0)),
            (NotImplementedError, "power of two", lambda: hvd.allreduce(1.0, op=hvd.Adasum)),
            (internal, "Adasum", lambda: hvd.reducescatter(ones(3), op=hvd.Adasum)),
        ]:
            with pytest.raises(error, match=rf"^\w+ on rank {hvd.rank()}: .*{re.escape(text)}"):
                call()
        with pytest.raises(internal, match="0-d"):
            hvd.allgather(1.0)
        assert hvd.allreduce(frozen, op=hvd.Sum).tolist() == [3, 3, 3]
        assert hvd.allreduce_(ones(1), op=float(hvd.Sum)).tolist() == [3]

    on_ranks(3, body)


def test_a_mask_is_not_lost_in_silence(on_ranks):
    def body():
        with_a_gap = np.ma.array([1.0, 1e20], mask=[False, True])
        for call in hvd.allreduce, hvd.allreduce_, hvd.allgather, lambda x: hvd.broadcast(x, 0):
            with pytest.raises(ValueError, match=r"1 masked elements.* Pass array\.filled"):
                call(with_a_gap)
        whole = np.ma.array([1.0, 2.0], mask=False)
        assert hvd.allreduce(whole, op=hvd.Sum).tolist() == (3 * whole).tolist()

    on_ranks(3, body)


def test_a_masked_array_of_records_is_refused_only_if_a_field_is_masked(on_ranks):
    def body():
        records = np.ma.array(np.ones(2, "i4,f4"))
        assert hvd.allgather(records).tolist() == [(1, 1.0)] * 4
        records.mask[1] = False, True
        with pytest.raises(ValueError, match="1 masked elements"):
            hvd.allgather(records)

    on_ranks(2, body)


def test_a_masked_destination_is_told_to_be_a_plain_array(on_ranks):
    def body():
        with pytest.raises(hvd.HorovodInternalError, match=r"hide the result\. Write into a plain"):
            hvd.allgather(np.ones(1), out=np.ma.masked_all(2))

    on_ranks(2, body)


def test_a_pending_name_is_refused_and_the_first_request_stays_valid(on_ranks):
    def body():
        if hvd.rank() == 0:
            first = hvd.allreduce_async(1, name="twice", op=hvd.Sum)
            with pytest.raises(ValueError, match=r"allreduce\.twice .* still pending"):
                hvd.allreduce_async(5, name="twice", op=hvd.Sum)
        assert hvd.broadcast(hvd.rank(), 0, name="twice") == 0  # another kind's name
        if hvd.rank() == 1:
            first = hvd.allreduce_async(1, name="twice", op=hvd.Sum)
        assert hvd.synchronize(first) == 2
        assert hvd.allreduce(ones(2), name="twice").tolist() == [1, 1]

    on_ranks(2, body)


def test_an_object_that_cannot_be_pickled_fails_on_every_rank(on_ranks):
    def body():
        given = (x for x in ()) if hvd.rank() == 0 else None
        error = TypeError if hvd.rank() == 0 else hvd.HorovodInternalError
        for call in (hvd.broadcast_object, hvd.allgather_object):
            with pytest.raises(error, match="pickle"):
                call(given)
        assert hvd.allgather_object(hvd.rank()) == [0, 1]

    on_ranks(2, body)


def test_calls_before_init():
    for query in (
        hvd.rank,
        hvd.size,
        hvd.local_rank,
        hvd.local_size,
        hvd.cross_rank,
        hvd.cross_size,
        hvd.mpi_threads_supported,
        hvd.global_process_set.size,
    ):
        with pytest.raises(ValueError, match="Horovod has not been initialized"):
            query()
    with pytest.raises(hvd.HorovodInternalError, match=r"allreduce: .* call hvd\.init"):
        hvd.allreduce(1)
    assert (hvd.is_initialized(), hvd.global_process_set.ranks) == (False, [])


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HVD_ALGORITHM", "rnig"),
        ("HVD_SEGMENT_BYTES", "8"),
        ("HVD_SEGMENT_BYTES", "128k"),
        ("HVD_VECTOR_PATH", "mmx"),
        ("HOROVOD_FUSION_THRESHOLD", "-1"),
        ("HOROVOD_STALL_CHECK_TIME_SECONDS", "nan"),
        ("HOROVOD_STALL_CHECK_DISABLE", "perhaps"),
        ("HOROVOD_LOG_LEVEL", "loud"),
    ],
)
def test_a_malformed_setting(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"init: {variable}='{value}' is not valid. Set it to "):
        hvd.init()
    assert not hvd.is_initialized()


def test_settings_as_people_write_them(monkeypatch):
    monkeypatch.setenv("HVD_ALGORITHM", " Ring\r")
    monkeypatch.setenv("HVD_SEGMENT_BYTES", "")
    monkeypatch.setenv("HOROVOD_FUSION_THRESHOLD", "1e6")
    monkeypatch.setenv("HOROVOD_TIMELINE_MARK_CYCLES", "True")
    settings = read_settings()
    assert (settings.algorithm, settings.segment_bytes) == ("ring", 128 << 10)
    assert (settings.fusion_bytes, settings.timeline_marks_rounds) == (1_000_000, True)


def test_types_without_arithmetic_are_told_apart(on_ranks):
    def body():
        dates = np.zeros(2, ("M8[D]", "M8[s]")[hvd.rank()])
        with pytest.raises(hvd.HorovodInternalError, match=r"64\[D\]\) on rank 0.*64\[s\]"):
            hvd.broadcast(dates, 0)

    on_ranks(2, body)
