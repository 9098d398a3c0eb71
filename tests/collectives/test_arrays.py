"""What the thin API takes, and that it returns the same kind."""

import numpy as np
import pytest

import hvd
from tests.harness import cases


def test_scalars_come_back_as_the_kind_given(on_ranks):
    def body():
        rank = hvd.rank()
        for given, expected in [
            (rank + 1, 6),
            (rank / 2, 1.5),
            (rank * 1j, 3j),
            (rank == 1, True),
            (np.float16(rank), np.float16(3)),
        ]:
            result = hvd.allreduce(given, op=hvd.Sum)
            assert (type(result), result) == (type(expected), expected)
        assert hvd.broadcast(float(rank), 2) == 2.0

    on_ranks(3, body)


@pytest.mark.parametrize("c_exchange", [True, False], ids=["exchange_table", "capsule"])
def test_torch_tensors_equal_numpy(on_ranks, c_exchange):
    def body():
        import torch

        from hvd._arrays import torch as adapter

        def wrap(rng, array):
            if not hasattr(torch, array.dtype.name):  # before 2.3, most unsigned integers
                return array.copy()
            tensor = torch.from_numpy(array.copy())
            if tensor.ndim > 1 and rng.integers(2):
                return tensor.transpose(0, -1).contiguous().transpose(0, -1)
            return tensor

        with pytest.MonkeyPatch.context() as patch:
            if not c_exchange:  # as with an older torch
                patch.setattr(adapter, "_HAS_C_EXCHANGE", False)
                patch.setattr(adapter.ADAPTER, "hold", lambda *_: None)
            cases.check_many(seed=1, wrap=wrap, unwrap=np.asarray)

    on_ranks(3, body)


def test_torch_peculiarities(on_ranks):
    def body():
        import torch

        leaf = torch.nn.Parameter(torch.full((3,), float(hvd.rank())))
        loss = (leaf * leaf).sum()
        assert hvd.allreduce_(leaf, op=hvd.Sum) is leaf
        assert leaf.tolist() == [1, 1, 1]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

        conjugate = torch.tensor([1 + 2j]).conj()
        assert hvd.allreduce(conjugate, op=hvd.Sum).tolist() == [2 - 4j]
        assert hvd.allreduce_(conjugate, op=hvd.Sum).tolist() == [2 - 4j]
        assert hvd.allreduce(torch.ones(1).expand(3), op=hvd.Sum).tolist() == [2, 2, 2]
        with torch.inference_mode():
            assert hvd.allreduce_(torch.ones(2), op=hvd.Sum).tolist() == [2, 2]
        eight_bits = torch.tensor([hvd.rank() + 1.0]).to(torch.float8_e4m3fn)
        assert hvd.allgather(eight_bits).float().tolist() == [1, 2]

        rebound = torch.ones(1 << 20)
        handle = hvd.allreduce_async(rebound, op=hvd.Sum)
        rebound.data = torch.zeros(1)
        assert (hvd.synchronize(handle) == 2).all()

    on_ranks(2, body)


def test_any_fixed_width_dtype_moves(on_ranks):
    def body():
        for dtype in ["S3", "U2", "datetime64[s]", "longdouble", ">i4", "i1,f8"]:
            everyone = np.arange(6).astype(dtype).reshape(2, 3)
            own = everyone[hvd.rank()]
            np.testing.assert_array_equal(hvd.allgather(own), everyone.ravel())
            np.testing.assert_array_equal(hvd.broadcast_(own.copy(), 1), everyone[1])

    on_ranks(2, body)


def test_unaligned_and_byte_swapped_arrays_are_reduced(on_ranks):
    def body():
        unaligned = np.zeros(25, np.uint8)[1:].view(np.float64)
        unaligned[:] = 1.5
        for array in (unaligned, np.full(3, 1.5, ">f4")):
            assert hvd.allreduce_(array, op=hvd.Sum).tolist() == [3, 3, 3]

    on_ranks(2, body)


def test_grouped_calls_mix_kinds_and_return_horovods_containers(on_ranks):
    def body():
        import torch

        def group():
            return [np.ones((2, 3), np.int16), torch.ones(4000), np.ones(2, np.float16)]

        def totals(tensors):
            return [float(tensor.sum()) for tensor in tensors]

        reduced = hvd.grouped_allreduce(group(), op=hvd.Sum)
        assert (type(reduced), totals(reduced)) == (list, [12, 8000, 4])
        assert list(map(type, reduced)) == list(map(type, group()))
        given = group()
        in_place = hvd.grouped_allreduce_(given, op=hvd.Sum)
        assert all(a is b for a, b in zip(in_place, given, strict=True))
        assert totals(given) == [12, 8000, 4]
        gathered = hvd.grouped_allgather(group())
        assert (type(gathered), totals(gathered)) == (tuple, [12, 8000, 4])
        scattered = hvd.synchronize(hvd.grouped_reducescatter_async(group(), op=hvd.Sum))
        assert (type(scattered), totals(scattered)) == (tuple, [6, 4000, 2])
        assert hvd.grouped_allreduce([]) == []

    on_ranks(2, body)


def test_compression_narrows_floats_only(on_ranks):
    def body():
        fine, whole = np.array([1 + 2**-15]), np.array([4097])
        results = hvd.grouped_allreduce([fine, whole], compression=hvd.Compression.fp16)
        assert [(r.dtype, r[0]) for r in results] == [(fine.dtype, 1), (whole.dtype, 4097)]

    on_ranks(2, body)


def test_numpy_has_no_bfloat16_to_compress_to(launch):
    source = "import hvd, numpy; hvd.Compression.bf16.compress(numpy.ones(2))"
    assert "NumPy has no bfloat16. Use Compression.fp16." in launch(None, source).stderr


def test_sparse_tensors_are_gathered(on_ranks):
    def body():
        import torch

        rows = [[0, 2, 2], [], [2]][hvd.rank()]
        indices, values = np.array(rows, np.int64), np.full((len(rows), 2), 3.0)
        slices = hvd.allreduce(hvd.IndexedSlices(values, indices, (4, 2)))
        assert slices.indices.tolist() == [0, 2, 2, 2]
        assert slices.values.tolist() == [[1, 1]] * 4
        assert slices.dense_shape == (4, 2)

        sparse = torch.sparse_coo_tensor(indices[None], values, (4, 2), check_invariants=True)
        total = hvd.synchronize(hvd.allreduce_async(sparse, op=hvd.Sum))
        assert total.is_sparse
        assert total.to_dense().tolist() == [[3, 3], [0, 0], [9, 9], [0, 0]]

        with pytest.raises(hvd.HorovodInternalError, match="Mismatched shapes"):
            hvd.allreduce(hvd.IndexedSlices(values, indices, (4 + hvd.rank(), 2)))

    on_ranks(3, body)


def test_objects(on_ranks):
    def body():
        rank = hvd.rank()
        given = {"f": lambda x: x + rank, "blob": bytes(300_000)} if rank == 1 else None
        shared = hvd.broadcast_object(given, root_rank=1)
        assert (shared["f"](1), len(shared["blob"])) == (2, 300_000)
        assert (shared is given) == (rank == 1)
        assert hvd.allgather_object([None, "é", 2.5][rank], name="mixed") == [None, "é", 2.5]

    on_ranks(3, body)


def test_broadcast_global_variables(on_ranks):
    def body():
        import torch

        def state(seed):
            torch.manual_seed(seed)
            model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + seed)
            model(torch.randn(4, 2)).square().sum().backward()
            optimizer.step()
            arrays = {key: np.full(2, seed + ord(key)) for key in ("ab", "ba")[seed % 2]}
            return arrays, model, optimizer

        arrays, model, optimizer = state(hvd.rank())
        hvd.broadcast_global_variables(1, [arrays, {"model": model}, (optimizer,)])
        expected = state(1)
        np.testing.assert_equal(arrays, expected[0])
        torch.testing.assert_close(model.state_dict(), expected[1].state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(optimizer.state_dict(), expected[2].state_dict(), rtol=0, atol=0)

    on_ranks(2, body)


def test_broadcast_global_variables_covers_what_was_registered(launch):
    result = launch(
        2,
        """
        import numpy as np, pytest, torch, hvd
        hvd.init()
        with pytest.raises(ValueError, match="nothing to broadcast"):
            hvd.broadcast_global_variables()
        array = np.full(2, hvd.rank())
        weight = torch.nn.Parameter(torch.full((2,), hvd.rank() + 5.0))
        hvd.register_variables({"array": array})
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        hvd.broadcast_global_variables()
        assert (array.tolist(), weight.tolist()) == ([0, 0], [5, 5])
        """,
    )
    assert result.returncode == 0
