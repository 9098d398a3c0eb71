"""Random collective calls, each with the answer that NumPy gives. Runs on the ranks.

Every rank draws the same case from the same seed, and so knows the inputs of all the others.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import hvd

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "float32", "float64"]
REDUCIBLE = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]
MOST_FACTORS = 12  # a product of more floats would round, and so depend on its order
UFUNCS = {
    hvd.Average: np.add,
    hvd.Sum: np.add,
    hvd.Min: np.minimum,
    hvd.Max: np.maximum,
    hvd.Product: np.multiply,
}
BITWISE = {
    hvd.BitwiseAnd: np.bitwise_and,
    hvd.BitwiseOr: np.bitwise_or,
    hvd.BitwiseXor: np.bitwise_xor,
}


@dataclass
class Case:
    description: str
    own: np.ndarray  # this rank's input
    start: Callable  # (tensor, name) -> handle
    expected: np.ndarray | None
    in_place: bool = False
    received_splits: list | None = None


def values(rng, shape, dtype):
    """Small whole numbers, so that the order of a sum or a product cannot change it."""
    dtype = np.dtype(dtype)
    numbers = rng.integers(0 if dtype.kind in "ub" else -2, 3, shape)
    if dtype.kind == "c":
        numbers = numbers + 1j * rng.integers(-1, 2, shape)
    return np.array(numbers, dtype)


def strided(rng, array):
    """The same values, laid out in one of the ways that an array can be."""
    layout = rng.integers(5)
    if layout == 0 and array.ndim:
        return np.repeat(array, 2, axis=-1)[..., ::2]
    if layout == 1 and array.ndim:
        return array[::-1].copy()[::-1]
    return array.copy(order="F" if layout == 2 else "C")


def reduced(inputs, op, prescale=1, postscale=1):
    dtype = inputs[0].dtype
    if op in BITWISE:
        return np.array(functools.reduce(BITWISE[op], inputs))
    if dtype.kind == "b":
        return np.array(functools.reduce(UFUNCS[op], inputs))
    with np.errstate(over="ignore"):
        total = functools.reduce(UFUNCS[op], [np.array(x * prescale, dtype) for x in inputs])
    divisor = len(inputs) if op == hvd.Average else 1
    if dtype.kind in "iu":
        return np.array(np.trunc(total.astype(float) * postscale / divisor), dtype)
    precision = np.float64 if dtype in (np.float64, np.complex128) else np.float32
    return np.array(total * np.full(total.shape, postscale / divisor, precision), dtype)


def adasum(vectors):
    if len(vectors) == 1:
        return vectors[0]
    a, b = adasum(vectors[: len(vectors) // 2]), adasum(vectors[len(vectors) // 2 :])
    return sum((1 - a @ b / (2 * (v @ v))) * v for v in (a, b) if v.any())


def draw(rng, process_set=hvd.global_process_set, longest=40_000):
    size, rank = process_set.size(), process_set.rank()
    dtype = np.dtype(rng.choice(REDUCIBLE))
    tail = tuple(rng.choice([0, 1, 2, 3, 5], rng.integers(3), p=[0.05, 0.2, 0.25, 0.25, 0.25]))

    def rows():
        return int(np.exp(rng.uniform(0, np.log(longest / max(1, np.prod(tail)))))) - 1

    whole = [_allreduce] * 3 + [_broadcast, _reduce] + [_message] * (size > 1)
    ragged = [_allgather, _alltoall, _gather, _scatter]
    make = rng.choice([*whole, _reducescatter, *ragged])
    shape = () if make in whole and rng.random() < 0.1 else (rows(), *tail)
    inputs = [values(rng, (rows(), *tail) if make in ragged else shape, dtype) for _ in range(size)]
    case = make(rng, inputs, rank, process_set)
    case.description = f"{make.__name__} {case.description} of {dtype}{[x.shape for x in inputs]}"
    return case


def _reduction(rng, inputs):
    dtype = inputs[0].dtype
    if dtype.kind in "biu" and rng.random() < 0.25:
        return int(rng.choice(list(BITWISE))), 1, 1
    ops = {
        "b": [hvd.Sum, hvd.Min, hvd.Max, hvd.Product],
        "c": [hvd.Average, hvd.Sum, hvd.Product],
    }.get(dtype.kind, list(UFUNCS))
    op = int(rng.choice(ops))
    if op == hvd.Product and dtype.kind in "fc" and len(inputs) > MOST_FACTORS:
        for rank in rng.permutation(len(inputs))[MOST_FACTORS:]:
            inputs[rank][...] = (-1) ** rank
    if dtype.kind == "b" or op == hvd.Product or rng.random() < 0.5:
        return op, 1, 1
    return op, float(rng.choice([0.5, 1, 2])), float(rng.choice([0.3, 1, 2]))


def _allreduce(rng, inputs, rank, process_set):
    op, pre, post = _reduction(rng, inputs)
    in_place = bool(rng.integers(2))
    call = hvd.allreduce_async_ if in_place else hvd.allreduce_async
    return Case(
        f"{op=} {pre=} {post=} {in_place=}",
        inputs[rank],
        lambda x, name: call(x, None, name, op, pre, post, process_set),
        reduced(inputs, op, pre, post),
        in_place,
    )


def _reducescatter(rng, inputs, rank, process_set):
    op, pre, post = _reduction(rng, inputs)
    return Case(
        f"{op=} {pre=} {post=}",
        inputs[rank],
        lambda x, name: hvd.reducescatter_async(x, name, op, process_set, pre, post),
        np.array_split(reduced(inputs, op, pre, post), len(inputs))[rank],
    )


def _reduce(rng, inputs, rank, process_set):
    root, (op, pre, post) = rng.integers(len(inputs)), _reduction(rng, inputs)
    return Case(
        f"{root=} {op=} {pre=} {post=}",
        inputs[rank],
        lambda x, name: hvd.reduce_async(
            x, process_set.ranks[root], name, op, pre, post, process_set
        ),
        reduced(inputs, op, pre, post) if rank == root else None,
    )


def _gather(rng, inputs, rank, process_set):
    root = rng.integers(len(inputs))
    return Case(
        f"{root=}",
        inputs[rank],
        lambda x, name: hvd.gather_async(x, process_set.ranks[root], name, process_set),
        np.concatenate(inputs) if rank == root else None,
    )


def _scatter(rng, inputs, rank, process_set):
    root = rng.integers(len(inputs))
    return Case(
        f"{root=}",
        inputs[rank],
        lambda x, name: hvd.scatter_async(x, process_set.ranks[root], name, process_set),
        np.array_split(inputs[root], len(inputs))[rank],
    )


def _message(rng, inputs, rank, process_set):
    (source, dest), tag = rng.permutation(len(inputs))[:2], rng.integers(1 << 40)

    def start(x, _):
        if rank == source:
            return hvd.send_async(x, process_set.ranks[dest], tag, process_set)
        if rank == dest:
            return hvd.recv_async(x, process_set.ranks[source], tag, process_set)
        return None

    expected = inputs[source].copy() if rank == dest else None
    return Case(f"{source=} {dest=}", inputs[rank], start, expected, in_place=rank == dest)


def _allgather(rng, inputs, rank, process_set):
    return Case(
        "",
        inputs[rank],
        lambda x, name: hvd.allgather_async(x, name, process_set),
        np.concatenate(inputs),
    )


def _broadcast(rng, inputs, rank, process_set):
    root, in_place = rng.integers(len(inputs)), bool(rng.integers(2))
    call = hvd.broadcast_async_ if in_place else hvd.broadcast_async
    return Case(
        f"{root=} {in_place=}",
        inputs[rank],
        lambda x, name: call(x, process_set.ranks[root], name, process_set),
        inputs[root].copy(),
        in_place,
    )


def _alltoall(rng, inputs, rank, process_set):
    size = len(inputs)
    explicit = rng.random(size) < rng.choice([0, 0.7, 1])
    splits = []
    for sender, x in enumerate(inputs):
        if explicit[sender]:  # the last share is left unsent
            splits.append(rng.multinomial(len(x), rng.dirichlet([0.5] * (size + 1)))[:size])
        else:
            splits.append(np.full(size, len(x) // size))
            inputs[sender] = x[: splits[-1].sum()]
    own_splits = splits[rank] if explicit[rank] else None
    return Case(
        f"{splits=}",
        inputs[rank],
        lambda x, name: hvd.alltoall_async(x, own_splits, name, process_set),
        np.concatenate(
            [np.split(x, s.cumsum())[rank] for x, s in zip(inputs, splits, strict=True)]
        ),
        received_splits=[s[rank] for s in splits],
    )


def check(cases, rng, shuffled, prefix="case", wrap=strided, unwrap=np.asarray):
    """Submit all the cases, in an order of this rank's own if `shuffled`, and check each result.

    `wrap(rng, array)` makes the tensor that is passed, and `unwrap` a result into an array.
    """
    order = rng.permutation(len(cases)) if shuffled else range(len(cases))
    started = []
    for index in order:
        tensor = wrap(rng, cases[index].own)
        name = f"{prefix}.{index}" if shuffled else None
        started.append((cases[index], tensor, cases[index].start(tensor, name)))
    for case, tensor, handle in started:
        result = hvd.synchronize(handle)
        if case.received_splits is not None:
            result, splits = result
            assert splits.tolist() == case.received_splits, case.description
        assert (result is tensor) == case.in_place, case.description
        if case.expected is None:
            assert result is None, case.description
        else:
            assert type(result) is type(tensor), case.description
            got = unwrap(result)
            np.testing.assert_array_equal(got, case.expected, case.description, strict=True)
        if not case.in_place:
            np.testing.assert_array_equal(unwrap(tensor), case.own, case.description)


def check_many(seed, batches=12, longest=40_000, process_set=hvd.global_process_set, **options):
    """Batches of one case to a dozen: alone, fused, in the same order everywhere and not."""
    common, own = np.random.default_rng(seed), np.random.default_rng([seed, hvd.rank()])
    for batch in range(batches):
        cases = [draw(common, process_set, longest) for _ in range((1, 1, 12, 12)[batch % 4])]
        check(cases, own, shuffled=batch % 2 == 1, prefix=f"seed{seed}", **options)
