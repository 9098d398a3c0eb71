"""`out=`, against NumPy, for arrays of any library. It runs on the ranks."""

import numpy as np

import hvd
from tests.harness import cases


def check_outputs(seed, wrap, unwrap, longest=50_000):
    """Random calls whose `out` is apart from the input, strided, overlapping it, or not given."""
    rank, size = hvd.rank(), hvd.size()
    common, own = np.random.default_rng(seed), np.random.default_rng([seed, rank])
    for _ in range(60):
        kind = common.choice(["allgather", "reducescatter", "alltoall", "uneven"])
        row = [(), (3,), (2, 0)][common.choice(3, p=[0.5, 0.45, 0.05])]
        most = int(common.choice([2, 40, longest]))
        splits = common.integers(most // size + 1, size=(size, size))
        if kind == "reducescatter":
            splits[:] = splits[0]
        if kind == "alltoall":
            splits[:] = splits[:, :1]
        inputs = [cases.values(common, (int(sent.sum()), *row), "int32") for sent in splits]
        expected, call = _case(kind, inputs, splits, rank)

        mine, rows = inputs[rank], len(expected)
        layout = own.choice(["apart", "strided", "own rows", "overlapping", "none"])
        shift = {"overlapping": int(own.integers(-2, 3)), "apart": len(mine)}.get(layout, 0)
        if layout == "own rows" and kind == "allgather":
            shift = -sum(map(len, inputs[:rank]))
        if layout == "own rows" and kind == "reducescatter":
            shift = sum(map(len, np.array_split(mine, size)[:rank]))
        start = max(0, -shift)
        values = np.zeros((start + 2 * len(mine) + rows + 2, *row), np.int32)
        values[start : start + len(mine)] = mine
        memory = wrap(values)
        tensor, out = memory[start : start + len(mine)], memory[start + shift :][:rows]
        if layout == "strided":
            out = wrap(np.zeros((2 * rows, *row), np.int32))[::2]

        result = call(tensor, None if layout == "none" else out, own.integers(2))
        assert layout == "none" or result is out
        assert unwrap(result).shape == expected.shape
        np.testing.assert_array_equal(unwrap(result), expected, f"{kind}, {layout}")
        if layout in ("apart", "strided", "none"):
            np.testing.assert_array_equal(unwrap(tensor), mine)


def _case(kind, inputs, splits, rank):
    """NumPy's answer, and a function of the tensor, `out` and whether to go by a handle."""
    name, options = kind, {}
    if kind == "allgather":
        expected = np.concatenate(inputs)
    elif kind == "reducescatter":
        expected = np.array_split(cases.reduced(inputs, hvd.Sum), len(inputs))[rank]
        options = {"op": hvd.Sum}
    else:
        parts = zip(inputs, splits, strict=True)
        expected = np.concatenate([np.split(x, sent.cumsum())[rank] for x, sent in parts])
        name, options = "alltoall", {"splits": splits[rank] if kind == "uneven" else None}

    def call(tensor, out, by_handle):
        result = getattr(hvd, name + "_async" * by_handle)(tensor, out=out, **options)
        result = hvd.synchronize(result) if by_handle else result
        return result[0] if isinstance(result, tuple) else result

    return expected, call
