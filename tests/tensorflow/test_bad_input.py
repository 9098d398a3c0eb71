"""Mistakes raise Horovod's classes, say what to mend, and leave the library usable."""

import os
import signal
import threading

import pytest

from tests.harness.remote import hvd, hvd_keras, keras, oracle, tf


def test_mismatches(on, mode):
    def run():
        rank = hvd.rank()
        calls = {
            "Mismatched shapes": lambda: hvd.allreduce(tf.ones([rank + 1]), name="x"),
            "Mismatched data types": lambda: hvd.allgather([[1], [1.0]][rank], name="x"),
            "Mismatched root ranks": lambda: hvd.broadcast(1, rank, name="x"),
            "Mismatched ops": lambda: hvd.reducescatter([1, 2], op=rank, name="x"),
            "0-d tensor has no rows": lambda: hvd.allgather(1),
        }
        for message, call in calls.items():
            with pytest.raises(tf.errors.FailedPreconditionError, match=message):
                oracle.evaluate(mode, call)
            assert oracle.evaluate(mode, lambda: hvd.allreduce(1, op=hvd.Sum, name="x")) == 2

    on("tensorflow", 2, run)


def test_local_mistakes(on, mode):
    def run():
        other = [hvd.add_process_set([rank]) for rank in (0, 1)][1 - hvd.rank()]
        invalid = tf.errors.InvalidArgumentError
        calls = [
            (invalid, "root_rank is 2", lambda: hvd.broadcast(1, 2)),
            (invalid, r"splits is \[2, 2\]", lambda: hvd.alltoall([1, 2], [2, 2])),
            (invalid, "one integer for each rank", lambda: hvd.alltoall([1, 2], [0.5, 1])),
            (invalid, "3 rows do not divide", lambda: hvd.alltoall([1, 2, 3])),
            (invalid, "not a member", lambda: hvd.allreduce(1, process_set=other)),
            (invalid, "no process set has the id 9", lambda: hvd.size_op(9)),
            (invalid if mode == "eager" else ValueError, "0-d", lambda: hvd.reducescatter(1)),
            (invalid if mode == "eager" else TypeError, "string", lambda: hvd.allgather(["a"])),
            (tf.errors.AbortedError, "Adasum", lambda: hvd.reducescatter([1.0], op=hvd.Adasum)),
            (tf.errors.UnknownError, "int32", lambda: hvd.allreduce(1, op=hvd.Adasum)),
            (ValueError, "both average", lambda: hvd.allreduce(1, average=True, op=hvd.Sum)),
            (ValueError, "process_set is", lambda: hvd.allgather([1], process_set=[0, 1])),
            (ValueError, "Pass variables", lambda: hvd.broadcast_([tf.ones(1)], 0)),
        ]
        for error, message, call in calls:
            with pytest.raises(error, match=message):
                oracle.evaluate(mode, call)
        assert oracle.evaluate(mode, lambda: hvd.allreduce(1, op=hvd.Sum)) == 2

    on("tensorflow", 2, run)


def test_a_rank_that_leaves_fails_the_others(on, mode):
    def run():
        if hvd.rank() == 0:
            with pytest.raises(tf.errors.UnknownError, match=r"rank 1.*HorovodAllreduce"):
                oracle.evaluate(mode, lambda: hvd.allreduce(1))

    on("tensorflow", 2, run)


def test_allgather_during_a_join(on):
    def run():
        if hvd.rank():
            with pytest.raises(tf.errors.FailedPreconditionError, match="rank 0 called join"):
                hvd.allgather([1])
        return int(hvd.join())

    assert on("tensorflow", 2, run) == [1, 1]


def test_ctrl_c_ends_a_wait(on, mode):
    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a launcher may have it ignored
        others = hvd.add_process_set([0, 1])

        def interrupt_soon():
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            return 1.0

        def compute():
            value = tf.numpy_function(interrupt_soon, [], tf.float64)
            return hvd.allreduce(value, process_set=others)

        if hvd.rank() == 0:
            with pytest.raises((KeyboardInterrupt, RuntimeError)) as raised:
                oracle.evaluate(mode, compute)
            assert "KeyboardInterrupt" in raised.exconly()  # TensorFlow may wrap it
        return int(hvd.allreduce(1, op=hvd.Sum))

    assert on("tensorflow", 3, run) == [3] * 3


def test_xla_is_refused_at_once_by_the_settings_name(on):
    def run():
        weight = tf.Variable(1.0)

        @tf.function(autograph=False)
        def gradient():
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = weight * hvd.rank()
            return tape.gradient(loss, weight)

        assert gradient() == 0.5
        with pytest.raises(tf.errors.InvalidArgumentError, match="Pass jit_compile=False"):
            tf.function(lambda: gradient(), jit_compile=True, autograph=False)()  # traced already
        model = oracle.build_model()
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse", jit_compile=True)
        with pytest.raises(tf.errors.InvalidArgumentError, match="Pass jit_compile=False"):
            oracle.fit(model, oracle.own, [0])

    on("tensorflow", 2, run)


def test_the_wrappers_arguments(on):
    def run():
        weight = tf.Variable(1.0)
        mistakes = {
            "with op=Sum. Use Average": {"op": hvd.Sum, "gradient_predivide_factor": 2},
            "finite divisor": {"gradient_predivide_factor": 0},
            "groups is -1": {"groups": -1},
            "list of lists": {"groups": [weight]},
            "a group holds a str": {"groups": [["weight"]]},
            "twice": {"groups": [[weight], [weight]]},
            "Pass a ProcessSet": {"process_set": [0]},
            "local_layers is": {"local_layers": [weight]},
        }
        for message, options in mistakes.items():
            with pytest.raises(ValueError, match=message):
                hvd.PartialDistributedGradientTape(tf.GradientTape(), **options)
        with pytest.warns(DeprecationWarning, match="num_groups") as caught:
            hvd.DistributedGradientTape(tf.GradientTape(), num_groups=2)
        assert caught[0].filename == run.__code__.co_filename
        v1, sgd = tf.compat.v1.train.GradientDescentOptimizer(1), keras.optimizers.SGD()
        calls = {
            "Pass a tf.GradientTape": lambda: hvd.DistributedGradientTape(None),
            "got a str": lambda: hvd.DistributedOptimizer("sgd"),
            "Pass a Keras optimizer": lambda: hvd_keras.DistributedOptimizer(v1),
            "Average or Sum": lambda: hvd.DistributedOptimizer(sgd, op=hvd.Adasum),
            "is 0.5": lambda: hvd.DistributedOptimizer(sgd, backward_passes_per_step=0.5),
            "needs a graph": lambda: hvd.DistributedOptimizer(v1, backward_passes_per_step=2),
            "fused is None": lambda: hvd.SyncBatchNormalization(fused=None),
        }
        for message, call in calls.items():
            with pytest.raises(ValueError, match=message):
                call()
        with pytest.raises(NotImplementedError, match="power of two"):
            hvd.DistributedOptimizer(v1, op=hvd.Adasum)
        for front_end in (hvd, hvd_keras):
            with pytest.raises(RuntimeError, match="global variables"):
                front_end.broadcast_global_variables(0)
        with pytest.raises(ImportError, match=r"horovod\.tensorflow\.data is not provided"):
            import horovod.tensorflow.data  # noqa: F401

    on("tensorflow", 3, run)


def test_another_keras_backend_is_refused_by_name(on):
    def run():
        optimizer = keras.optimizers.SGD()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(keras.backend, "backend", lambda: "jax")
            with pytest.raises(ImportError, match=r"jax backend\. Set KERAS_BACKEND"):
                hvd_keras.DistributedOptimizer(optimizer)

    on("keras3", 1, run)
