"""TensorFlow 1 programs against one process on the joined batch."""

import contextlib

import numpy as np
import pytest

import hvd as thin
from tests.harness.remote import hvd, oracle, tf


@contextlib.contextmanager
def program(seed=0, use_resource=True):
    """A new graph's weights and loss, and `run(session, op, batches)`, which gives the weights."""
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        weights = [v1.Variable(w, use_resource=use_resource) for w in oracle.initial_weights(seed)]
        inputs = v1.placeholder(tf.int32, [None, 2]), v1.placeholder(tf.float32, [None, 1])

        def run(session, op, batches):
            for batch in batches:
                session.run(op, {inputs: batch})
            return session.run(weights)

        yield weights, oracle.loss_of(weights, *inputs), run


def train(make_op, batches, **options):
    with program(**options) as (weights, loss, run), tf.compat.v1.Session() as session:
        op = make_op(loss, weights)
        session.run(tf.compat.v1.global_variables_initializer())
        return run(session, op, batches)


def momentum(rate=0.1):
    return tf.compat.v1.train.MomentumOptimizer(rate, 0.9)


@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize("size", [2, 3])
def test_a_monitored_session_equals_one_process(on, size, use_resource):
    def run():
        v1 = tf.compat.v1
        with program(hvd.rank(), use_resource) as (weights, loss, steps):
            adam = v1.train.AdamOptimizer(0.1)
            optimizer = hvd.DistributedOptimizer(adam)
            with oracle.no_warning_of_ranks_apart():
                op = optimizer.minimize(loss, v1.train.get_or_create_global_step())
            assert optimizer._optimizer is adam and optimizer.get_slot_names() == ["m", "v"]
            assert optimizer.get_slot(weights[1], "m") is adam.get_slot(weights[1], "m")
            assert len(optimizer.variables()) == 12
            hooks = [hvd.BroadcastGlobalVariablesHook(root_rank=1)]
            with v1.train.MonitoredTrainingSession(hooks=hooks) as session:
                actual = steps(session, op, map(oracle.own, range(4)))
        alone = v1.train.AdamOptimizer(0.1)
        expected = train(lambda loss, _: alone.minimize(loss), map(oracle.joined, range(4)), seed=1)
        oracle.assert_replicated(actual, expected)

    on("tensorflow", size, run)


@pytest.mark.parametrize("old_control_flow", [False, True])
def test_accumulation(on, old_control_flow):
    def run():
        v1 = tf.compat.v1
        options = {"average_aggregated_gradients": True, "sparse_as_dense": True}
        with contextlib.ExitStack() as stack:
            if old_control_flow:
                v1.disable_control_flow_v2()
                stack.callback(v1.enable_control_flow_v2)
            _, loss, steps = stack.enter_context(program(use_resource=not old_control_flow))
            count = v1.train.get_or_create_global_step()
            with pytest.raises(ValueError, match="Pass sparse_as_dense=True"):
                hvd.DistributedOptimizer(momentum(), backward_passes_per_step=2).minimize(loss)
            optimizer = hvd.DistributedOptimizer(momentum(), backward_passes_per_step=2, **options)
            op = optimizer.minimize(loss, count)
            session = stack.enter_context(v1.Session())
            session.run(v1.global_variables_initializer())
            actual = steps(session, op, map(oracle.own, range(7)))
            assert session.run(count) == 7

        def dense_step(loss, weights):
            gradients = map(tf.convert_to_tensor, tf.gradients(loss, weights))
            return momentum().apply_gradients(zip(gradients, weights, strict=True))

        expected = train(dense_step, [oracle.joined(step, step + 1) for step in (0, 2, 4)])
        oracle.assert_replicated(actual, expected)

    on("tensorflow", 3, run)


def test_gradients_from_any_source_are_reduced_once(on):
    def run():
        def raw(loss, weights):
            pairs = zip(tf.gradients(loss, weights), weights, strict=True)
            return hvd.DistributedOptimizer(momentum()).apply_gradients(pairs)

        def by_hand(loss, weights):
            sums = [hvd.allreduce(g, op=hvd.Sum) for g in tf.gradients(loss, weights)]
            optimizer = hvd.DistributedOptimizer(momentum(0.05), op=hvd.Sum)
            return optimizer.apply_gradients(zip(sums, weights, strict=True))

        def clipped(loss, weights):
            optimizer = hvd.DistributedOptimizer(momentum())
            gradients, _ = zip(*optimizer.compute_gradients(loss), strict=True)
            gradients, _ = tf.clip_by_global_norm(gradients, 1e9)
            return optimizer.apply_gradients(zip(gradients, weights, strict=True))

        def by_allgather(loss, weights):
            rows = [hvd.allgather([tf.convert_to_tensor(g)]) for g in tf.gradients(loss, weights)]
            sums = [tf.reduce_sum(each, axis=0) for each in rows]
            optimizer = hvd.DistributedOptimizer(descent(0.05), op=hvd.Sum)
            return optimizer.apply_gradients(zip(sums, weights, strict=True))

        descent = tf.compat.v1.train.GradientDescentOptimizer
        expected = train(lambda loss, _: descent(0.1).minimize(loss), map(oracle.joined, range(3)))
        oracle.assert_replicated(train(by_allgather, map(oracle.own, range(3))), expected)
        expected = train(lambda loss, _: momentum().minimize(loss), map(oracle.joined, range(3)))
        for make_op in (raw, by_hand, clipped):
            oracle.assert_replicated(train(make_op, map(oracle.own, range(3))), expected)

    on("tensorflow", 2, run)


@pytest.mark.parametrize("passes", [1, 2])
def test_adasum_combines_the_changes(on, passes):
    def run():
        def descent():
            return tf.compat.v1.train.GradientDescentOptimizer(0.1)

        def distributed(loss, _):
            options = {"op": hvd.Adasum, "backward_passes_per_step": passes}
            return hvd.DistributedOptimizer(descent(), **options).minimize(loss)

        batches = [oracle.own(step) for step in range(passes)]
        ends = hvd.allgather_object(train(lambda loss, _: descent().minimize(loss), batches))
        expected = []
        for start, *both in zip(oracle.initial_weights(), *ends, strict=True):
            a, b = (end - start for end in both)
            dot = np.vdot(a, b)
            change = (1 - dot / 2 / np.vdot(a, a)) * a + (1 - dot / 2 / np.vdot(b, b)) * b
            expected.append(start + change)
        oracle.assert_replicated(train(distributed, batches), expected)

    on("tensorflow", 2, run)


def test_the_thin_api(on):
    def run():
        with program(hvd.rank()) as (_, loss, steps), tf.compat.v1.Session() as session:
            op = thin.DistributedOptimizer(momentum()).minimize(loss)
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(thin.broadcast_global_variables(0))
            actual = steps(session, op, map(oracle.own, range(3)))
        expected = train(lambda loss, _: momentum().minimize(loss), map(oracle.joined, range(3)))
        oracle.assert_replicated(actual, expected)

        module, loose = tf.Module(), tf.Variable(hvd.rank())
        module.weight = tf.Variable(hvd.rank() + 2.0)
        thin.broadcast_global_variables(1, {"module": module, "loose": [loose]})
        assert (module.weight.numpy(), loose.numpy()) == (3, 1)

    on("tensorflow", 2, run)
