"""TensorFlow's collectives and their gradients against NumPy, eagerly and in graphs."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.harness import cases
from tests.harness.remote import hvd, oracle, tf


def draw(rng):
    """A random call, and its result."""
    size, rank = hvd.size(), hvd.rank()
    kind = rng.choice(["allreduce", "reducescatter", "allgather", "broadcast", "alltoall"])
    dtype = rng.choice(cases.REDUCIBLE)
    tail = tuple(rng.integers(4, size=rng.integers(3)))
    rows = rng.choice([0, 1, 5, 9000], size if kind in ("allgather", "alltoall") else 1)
    inputs = [cases.values(rng, (count, *tail), dtype) for count in np.resize(rows, size)]
    own = inputs[rank]
    if kind == "allgather":
        return lambda name: hvd.allgather(own, name), np.concatenate(inputs)
    if kind == "broadcast":
        root = rng.integers(size)
        return lambda name: hvd.broadcast(own, root, name), inputs[root]
    if kind == "alltoall":
        splits = [rng.multinomial(len(x), [1 / size] * size) for x in inputs]
        parts = [np.split(x, s.cumsum())[rank] for x, s in zip(inputs, splits, strict=True)]
        return lambda name: hvd.alltoall(own, splits[rank], name)[0], np.concatenate(parts)
    op = hvd.Sum if dtype == "bool" else int(rng.choice([hvd.Average, hvd.Sum, hvd.Product]))
    if np.dtype(dtype).kind in "iuf" and rng.random() < 0.3:
        op = int(rng.choice([hvd.Min, hvd.Max]))
    pre, post = (2, 0.5) if op == hvd.Average and rng.random() < 0.5 else (1, 1)
    terms = {"op": op, "prescale_factor": pre, "postscale_factor": post}
    total = cases.reduced(inputs, op, pre, post)
    if kind == "reducescatter":
        total = np.array_split(total, size)[rank]
    return lambda name: getattr(hvd, kind)(own, name=name, **terms), total


@pytest.mark.parametrize("size", [1, 2, 3])
def test_random_calls_which_graphs_make_in_any_order(on, size, mode):
    def run():
        rng = np.random.default_rng([size, len(mode)])
        calls, expected = zip(*(draw(rng) for _ in range(60)), strict=True)
        seed = 0 if mode == "eager" else hvd.rank()
        order = np.random.default_rng(seed).permutation(len(calls)).tolist()
        results = oracle.evaluate(mode, lambda: {i: calls[i](f"call_{i}") for i in order})
        for i, value in enumerate(expected):
            assert_array_equal(results[i], value, f"call {i}", strict=True)

    on("tensorflow", size, run)


def test_groups_compression_scalars_and_equal_splits(on, mode):
    def run():
        rank = hvd.rank()

        def compute():
            mixed = [tf.fill([3], rank + 0.5), tf.fill([3, 1], rank)]
            return {
                "allreduce": hvd.grouped_allreduce(mixed, op=hvd.Sum),
                "allgather": hvd.grouped_allgather([tensor[:rank] for tensor in mixed]),
                "reducescatter": hvd.grouped_reducescatter(mixed),
                "alltoall": [hvd.alltoall(tf.range(3) + 10 * rank)],
                "splits": hvd.alltoall(tf.zeros([9]), [rank, 0, 1])[1:],
                "fp16": [
                    hvd.allreduce(2049.0, compression=hvd.Compression.fp16, device_dense="/CPU:0")
                ],
                "bfloat16": [hvd.allreduce(tf.constant(rank, tf.bfloat16), op=hvd.Sum)],
                "empty": hvd.grouped_allreduce([]) + hvd.grouped_reducescatter([]),
            }

        results = oracle.evaluate(mode, compute)
        assert {key: [x.tolist() for x in value] for key, value in results.items()} == {
            "allreduce": [[4.5] * 3, [[3]] * 3],
            "allgather": [[1.5, 2.5, 2.5], [[1], [2], [2]]],
            "reducescatter": [[1.5], [[1]]],
            "alltoall": [[rank, rank + 10, rank + 20]],
            "splits": [[[0, 1, 2], [0, 0, 0], [1, 1, 1]][rank]],
            "fp16": [2048],
            "bfloat16": [3],
            "empty": [],
        }

    on("tensorflow", 3, run)


def test_indexed_slices_are_gathered(on, mode):
    def run():
        def compute():
            rows = tf.range(hvd.rank() + 1)
            slices = tf.IndexedSlices(tf.ones([hvd.rank() + 1, 2]) * 4, rows, tf.constant([5, 2]))
            average = hvd.allreduce(slices, device_sparse="/CPU:0")
            with pytest.warns(DeprecationWarning):
                total, dense = hvd.grouped_allreduce([slices, 1.0], average=False)
            with pytest.raises(NotImplementedError, match="IndexedSlices take Sum or Average"):
                hvd.allreduce(slices, op=hvd.Max)
            return average.indices, average.values, average.dense_shape, total.values, dense

        results = [np.array(x).tolist() for x in oracle.evaluate(mode, compute)]
        assert results == [[0, 0, 1], [[2, 2]] * 3, [5, 2], [[4, 4]] * 3, 2]

    on("tensorflow", 2, run)


def test_gradients_follow_horovods_rules(on, mode):
    def run():
        rank = hvd.rank()
        calls = {
            "allreduce": lambda x: hvd.allreduce(x, op=hvd.Sum, postscale_factor=0.5),
            "grouped": lambda x: hvd.grouped_allreduce([x, x * 2, tf.constant(1)])[1],
            "allgather": lambda x: hvd.allgather(x[: rank + 1]),
            "broadcast": lambda x: hvd.broadcast(x, 1),
            "alltoall": lambda x: hvd.alltoall(x, [1, 0, 2])[0],
            "reducescatter": lambda x: hvd.reducescatter(x, op=hvd.Sum, prescale_factor=2),
        }

        def gradient(call):
            x = tf.ones([4])
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = call(x)
                loss = tf.reduce_sum(y * tf.cast(tf.range(tf.size(y)) + 10 * rank, y.dtype))
            return tf.gradients(loss, x)[0] if mode == "v1" else tape.gradient(loss, x)

        results = oracle.evaluate(mode, lambda: {name: gradient(c) for name, c in calls.items()})
        mean = np.arange(6) + 10
        expected = {
            "allreduce": mean[:4] * 1.5,
            "grouped": mean[:4] * 2,
            "allgather": [[10, 0, 0, 0], [11, 12, 0, 0], [13, 14, 15, 0]][rank],
            "broadcast": mean[:4] * (rank == 1),
            "alltoall": [rank, 20 + 2 * rank, 21 + 2 * rank, 0],
            "reducescatter": np.array([0, 1, 10, 20]) * 6,
        }
        for name, value in expected.items():
            assert_allclose(results[name], value, err_msg=name)

    on("tensorflow", 3, run)


def test_second_derivatives_pass_through_a_function(on):
    def run():
        x = tf.Variable(hvd.rank() + 1.0)
        cube = tf.function(lambda value: hvd.allreduce(value**3), autograph=False)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                y = cube(x)
            slope = inner.gradient(y, x)
        return float(slope), float(outer.gradient(slope, x))

    assert on("tensorflow", 2, run) == [(3, 6), (12, 12)]


def test_static_shapes(on):
    def run():
        with tf.Graph().as_default():
            known = tf.compat.v1.placeholder(tf.float32, [4, None, 3])
            unknown = tf.compat.v1.placeholder(tf.float32)
            for call in (hvd.allreduce, lambda x: hvd.broadcast(x, 0)):
                assert call(known).shape.as_list() == [4, None, 3]
            for call in (hvd.allgather, hvd.alltoall, hvd.reducescatter):
                assert call(known).shape.as_list() == [None, None, 3]
                assert call(unknown).shape.rank is None
            assert hvd.alltoall(known, [1, 3])[1].shape.rank == 1
            assert hvd.join().shape == hvd.size_op().shape == ()

    on("tensorflow", 1, run)


def test_loops_whose_iterations_could_overlap(on, mode):
    def run():
        def inner(i, j, total):
            return i, j + 1, total + hvd.allreduce((i * 5 + j) * hvd.rank(), op=hvd.Sum)

        def outer(i, total):
            return i + 1, total + tf.while_loop(lambda i, j, _: j < 5, inner, (i, 0, 0))[2]

        return oracle.evaluate(mode, lambda: tf.while_loop(lambda i, _: i < 20, outer, (0, 0))[1])

    assert on("keras2", 3, run) == [3 * sum(range(100))] * 3  # a job with several executor threads


def test_a_collective_on_a_result_of_groups_that_were_traced_in_any_order(on):
    def run():
        @tf.function(autograph=False)
        def sums():
            values = {"a": 1.0, "b": 10.0}
            groups = {
                name: hvd.grouped_allreduce([values[name]] * 2, op=hvd.Sum, name=name)
                for name in sorted(values, reverse=hvd.rank() == 1)
            }
            return [hvd.allreduce(groups[name][0], op=hvd.Sum) for name in values]

        return [float(each) for each in sums()]

    assert on("tensorflow", 2, run) == [[4, 40]] * 2


def test_ignore_name_scope(on):
    def run():
        def compute():
            with tf.name_scope(f"rank{hvd.rank()}"):
                return hvd.allreduce(1, op=hvd.Sum, name="any: text", ignore_name_scope=True)

        return oracle.evaluate("function", compute)

    assert on("tensorflow", 2, run) == [2, 2]


def test_process_sets(on, mode):
    def run():
        ends = hvd.add_process_set([0, 2])
        number = ends.process_set_id

        def compute():
            results = [hvd.size_op(number), hvd.process_set_included_op(number)]
            if ends.included():
                results.append(hvd.allreduce(hvd.rank() * 3, process_set=ends))
                results.append(hvd.broadcast(hvd.rank(), 2, process_set=ends))
            return results

        return oracle.evaluate(mode, compute)

    assert on("tensorflow", 3, run) == [[2, 1, 3, 2], [2, 0], [2, 1, 3, 2]]


def test_a_graph_survives_a_resize(on):
    def run():
        @tf.function(autograph=False)
        def numbers():
            ops = hvd.rank_op, hvd.size_op, hvd.local_rank_op, hvd.local_size_op
            return tf.stack([*(op() for op in ops), hvd.allreduce(hvd.rank_op(), op=hvd.Sum)])

        rank, before = hvd.rank(), numbers().numpy().tolist()
        hvd.shutdown()
        with pytest.raises(tf.errors.FailedPreconditionError, match="has not been initialized"):
            numbers()
        hvd.init([2, 1] if rank else [0])
        return before, numbers().numpy().tolist()

    before, after = zip(*on("tensorflow", 3, run), strict=True)
    assert before == tuple([rank, 3, rank, 3, 3] for rank in range(3))
    assert after == ([0, 1, 0, 1, 0], [1, 2, 1, 2, 1], [0, 2, 0, 2, 1])


def test_join(on, mode):
    def run():
        totals = [oracle.evaluate(mode, lambda: hvd.allreduce(6.0)) for _ in range(hvd.rank() + 1)]
        return totals, oracle.evaluate(mode, hvd.join)

    assert on("tensorflow", 3, run) == [([6], 2), ([6, 4], 2), ([6, 4, 2], 2)]


def test_a_join_waits_for_the_loop_before_it(on):
    def run():
        total = tf.Variable(0.0)

        def step(i):
            total.assign_add(hvd.allreduce(6.0))
            return (i + 1,)

        @tf.function(autograph=False)
        def train(steps):
            tf.while_loop(lambda i: i < steps, step, (0,))
            return hvd.join()

        return int(train(tf.constant(2 + hvd.rank()))), float(total)

    assert on("tensorflow", 2, run) == [(1, 12), (1, 15)]


def test_objects_and_variables(on):
    def run():
        rank = hvd.rank()
        assert hvd.broadcast_object({"rank": rank}, 1) == {"rank": 1}
        assert hvd.broadcast_object_fn(root_rank=1)("x" * rank) == "x"
        assert hvd.allgather_object([rank]) == [[0], [1]]

        variables = [tf.Variable([rank + 0.5] * 2), tf.Variable(rank), tf.Variable(rank == 1)]
        hvd.broadcast_variables([], 0)
        tf.function(lambda: hvd.broadcast_variables(variables[:2], 1), autograph=False)()
        assert [value.numpy() for value in hvd.broadcast_(variables[2:], 1)] == [True]
        assert [v.numpy().tolist() for v in variables] == [[1.5, 1.5], 1, True]

    on("tensorflow", 2, run)


def test_torch_and_tensorflow_share_a_process(on):
    pytest.importorskip("torch")

    def run():
        import torch

        import horovod.torch as hvd_torch

        handle = hvd_torch.allreduce_async(torch.ones(2), name="torch", op=hvd.Sum)
        total = oracle.evaluate("function", lambda: hvd.allreduce([2, 3], op=hvd.Sum))
        return total.tolist(), hvd_torch.synchronize(handle).tolist()

    assert on("tensorflow", 2, run) == [([4, 6], [2, 2])] * 2


def test_string_variables(on, mode):
    def run():
        texts = [[b"", b"a"], [b"\xff\x00 longer", "é".encode()]]

        def variables():
            return [tf.Variable(texts[hvd.rank()]), tf.Variable(hvd.rank()), tf.Variable("")]

        if mode == "v1":
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                own = variables()
                session.run(tf.compat.v1.global_variables_initializer())
                session.run(hvd.broadcast_global_variables(1))
                values = session.run(own)
        else:
            own = variables()
            oracle.evaluate(mode, lambda: hvd.broadcast_(own, 1))
            values = [variable.numpy() for variable in own]
        assert (values[0].tolist(), values[1], values[2]) == (texts[1], 1, b"")

    on("tensorflow", 2, run)


@pytest.mark.parametrize("setup", ["tensorflow", "keras2"])  # with one executor thread, and several
def test_a_join_keeps_its_place_among_inner_functions(on, setup):
    def run():
        before, after = tf.Variable(0.0), tf.Variable(0.0)
        function = functools.partial(tf.function, autograph=False)
        join = function(hvd.join)
        join.get_concrete_function()  # traced before it has any caller

        def step(i):
            before.assign_add(hvd.allreduce(6.0))
            return (i + 1,)

        @function
        def train(steps):
            tf.while_loop(lambda i: i < steps, step, (0,))
            last = function(lambda: tf.cond(steps > 0, join, lambda: -1))()
            function(lambda: after.assign(hvd.allreduce(6.0, name="after")))()
            return last, hvd.allgather([hvd.rank()])

        last, ranks = train(tf.constant(20 + 10 * hvd.rank()))
        return int(last), float(before), float(after), ranks.numpy().tolist()

    assert on(setup, 2, run) == [(1, 120, 6, [0, 1]), (1, 150, 6, [0, 1])]
