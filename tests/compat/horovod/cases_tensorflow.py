"""Cases for horovod.tensorflow and its Keras. Those on which Horovod hangs cannot be here.

Horovod has Keras 2, and hvd whichever Keras `tf.keras` stands for.
"""

import numpy as np
import tensorflow as tf

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
from tests.compat.horovod.cases import Cases

cases = Cases()
keras, v1 = tf.keras, tf.compat.v1

DTYPES = ["int32", "int64", "float16", "float32", "float64"]
OPS = ["Average", "Sum", "Min", "Max", "Product"]
MODES = ["eager", "function"]
CALLS = {
    "allreduce": lambda x: hvd.allreduce(x),
    "scaled_sum": lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, postscale_factor=0.3),
    "grouped_allreduce": lambda x: hvd.grouped_allreduce([x, x * 2], op=hvd.Sum)[1],
    "allgather": lambda x: hvd.allgather(x[: hvd.rank() + 1]),
    "grouped_allgather": lambda x: tf.concat(hvd.grouped_allgather([x, x[:2]]), 0),
    "broadcast": lambda x: hvd.broadcast(x, 1),
    "alltoall": lambda x: hvd.alltoall(x),
    "uneven_alltoall": lambda x: hvd.alltoall(x, [7 - hvd.size()] + [1] * (hvd.size() - 1))[0],
    "reducescatter": lambda x: hvd.reducescatter(x[:5]),
    "summed_reducescatter": lambda x: hvd.reducescatter(x, op=hvd.Sum, prescale_factor=2),
    "grouped_reducescatter": lambda x: tf.concat(hvd.grouped_reducescatter([x, x[:5]]), 0),
}


def plain(tensor):
    if isinstance(tensor, tf.IndexedSlices):
        return ["slices", plain(tensor.values), plain(tensor.indices), plain(tensor.dense_shape)]
    array = np.asarray(tensor)
    return [str(array.dtype), list(array.shape), array.tolist()]


def data(*shape, dtype="float32", seed=0):
    """Small whole numbers that differ between ranks, so that every dtype holds results exactly."""
    values = (np.arange(np.prod(shape)) * (3 + hvd.rank()) + seed + 2 * hvd.rank()) % 7 - 3
    return tf.constant(values.reshape(shape).astype(dtype))


def run(mode, function, *args):
    return (function if mode == "eager" else tf.function(function, autograph=False))(*args)


# Collectives


@cases(dtype=DTYPES, op=OPS)
def allreduce(dtype, op):
    return hvd.allreduce(data(2, 3, dtype=dtype) * 3, op=getattr(hvd, op))


@cases(dtype=["uint8", "int16", "bool"], call=["allgather", "broadcast", "alltoall"])
def narrow_types(dtype, call):
    return CALLS[call](data(6, 2, dtype=dtype))


@cases(call=CALLS, mode=MODES)
def value_and_gradient(call, mode):
    if (call, mode) == ("broadcast", "function"):
        return run(mode, CALLS[call], data(6, 2))  # Horovod hangs in this one's gradient

    def compute(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = CALLS[call](x)
            loss = tf.reduce_sum(tf.square(y)) * (hvd.rank() + 1)
        return y, tf.convert_to_tensor(tape.gradient(loss, x))

    return run(mode, compute, data(6, 2))


# Those that take all of x, and pass on options.
WHOLE = {
    "allreduce": hvd.allreduce,
    "grouped_allreduce": lambda x, **options: hvd.grouped_allreduce([x], **options)[0],
    "allgather": hvd.allgather,
    "grouped_allgather": lambda x, **options: hvd.grouped_allgather([x], **options)[0],
    "broadcast": lambda x, **options: hvd.broadcast(x, 1, **options),
    "alltoall": hvd.alltoall,
    "uneven_alltoall": lambda x, **options: hvd.alltoall(
        x, [7 - hvd.size()] + [1] * (hvd.size() - 1), **options
    )[0],
    "reducescatter": hvd.reducescatter,
    "grouped_reducescatter": lambda x, **options: hvd.grouped_reducescatter([x], **options)[0],
}


@cases(call=WHOLE, mode=MODES)
def narrower_output_gradient(call, mode):
    if (call, mode) == ("broadcast", "function"):
        return None  # Horovod hangs

    def compute(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = WHOLE[call](x)
        return tape.gradient(y, x, output_gradients=tf.cast(y, tf.float32))

    return run(mode, compute, data(6, 2, dtype="float64"))


@cases(call=WHOLE)
def second_derivative(call):
    x = data(6, 1)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            loss = tf.reduce_sum(WHOLE[call](x) ** 3)
        penalty = tf.reduce_sum(tf.square(inner.gradient(loss, x)))
    return outer.gradient(penalty, x)


def rows_of(x):
    return tf.IndexedSlices(x, tf.range(x.shape[0]))


ON_A_SET = {
    **WHOLE,
    "sum": lambda x, **options: hvd.allreduce(x, op=hvd.Sum, **options),
    "grouped_sum": lambda x, **options: hvd.grouped_allreduce([x], op=hvd.Sum, **options),
    "slices": lambda x, **options: hvd.allreduce(rows_of(x), **options),
    "summed_slices": lambda x, **options: hvd.allreduce(rows_of(x), op=hvd.Sum, **options),
    "grouped_slices": lambda x, **options: hvd.grouped_allreduce([rows_of(x)], **options),
}


@cases(call=ON_A_SET, mode=MODES)
def unknown_process_set(call, mode):
    unknown = hvd.ProcessSet(range(hvd.size()))
    unknown.process_set_id = 9
    return run(mode, lambda: ON_A_SET[call](data(6, 2), process_set=unknown))


@cases(call=CALLS)
def static_shape(call):
    with tf.Graph().as_default():
        return CALLS[call](v1.placeholder(tf.float32, [6, None, 2])).shape.as_list()


@cases(op=["Average", "Sum", "Max"], dtype=["int32", "float32"])
def indexed_slices(op, dtype):
    rows = tf.range(hvd.rank() + 1)
    slices = tf.IndexedSlices(data(len(rows), 2, dtype=dtype), rows, tf.constant([5, 2]))
    return hvd.allreduce(slices, op=getattr(hvd, op))


@cases(mode=MODES)
def numbers(mode):
    ops = hvd.rank_op, hvd.size_op, hvd.local_rank_op, hvd.local_size_op
    return run(mode, lambda: [op() for op in (*ops, hvd.process_set_included_op)])


@cases()
def objects_and_variables():
    variables = [tf.Variable(data(2)), tf.Variable(data(3, seed=1))]
    hvd.broadcast_variables(variables[:1], 1)
    results = list(hvd.broadcast_(variables[1:], 0))
    return variables, results, hvd.broadcast_object(hvd.rank(), 1), hvd.allgather_object(hvd.rank())


@cases()
def join():
    totals = [hvd.allreduce(data(2)) for _ in range(1 + hvd.rank())]
    return totals, hvd.join()


MISTAKES = {
    "shapes": lambda: hvd.allreduce(data(hvd.rank() + 1)),
    "roots": lambda: hvd.broadcast(data(1), hvd.rank()),
    "absent root": lambda: hvd.broadcast(data(1), 9),
    "scalar allgather": lambda: hvd.allgather(tf.constant(1.0)),
    "long splits": lambda: hvd.alltoall(data(2), [2] * hvd.size()),
    "indivisible": lambda: hvd.alltoall(data(7)),
    "op and average": lambda: hvd.allreduce(data(1), average=True, op=hvd.Sum),
    "global variables": lambda: hvd.broadcast_global_variables(0),
    "fused": lambda: hvd.SyncBatchNormalization(fused=True),
    "predivided sum": lambda: hvd.DistributedGradientTape(
        tf.GradientTape(), op=hvd.Sum, gradient_predivide_factor=2
    ),
    "Keras Adasum": lambda: hvd.DistributedOptimizer(keras.optimizers.SGD(), op=hvd.Adasum),
}


@cases(name=MISTAKES)
def mistake(name):
    return MISTAKES[name]()


@cases(differs="ValueError, where Horovod trips over a missing attribute")
def no_optimizer():
    return hvd.DistributedOptimizer("sgd")


# Training

TAPES = {
    "plain": {},
    "sum": {"op": hvd.Sum},
    "dense": {"sparse_as_dense": True, "gradient_predivide_factor": 2.0},
    "fp16": {"compression": hvd.Compression.fp16},
    "groups": {"groups": 2},
    "unscaled": {"scale_local_gradients": False},
}


@cases(options=TAPES, mode=MODES)
def tape(options, mode):
    table, shared, local, unused = (tf.Variable(tf.ones([4, 2]) * i) for i in range(1, 5))

    def compute():
        with tf.GradientTape() as recording:
            loss = tf.gather(table, [0, hvd.rank(), 3, 3]) * shared * local * data(4, 2)
        distributed = hvd.DistributedGradientTape(recording, **TAPES[options])
        distributed.register_local_source(local)
        return distributed.gradient(loss, [table, shared, local, unused])

    return run(mode, compute)


@cases(passes=[1, 2], average=[False, True])
def v1_optimizer(passes, average):
    inputs = data(3).numpy()
    with tf.Graph().as_default(), v1.Session() as session:
        weight, step = v1.Variable(inputs), v1.train.get_or_create_global_step()
        optimizer = hvd.DistributedOptimizer(
            v1.train.AdamOptimizer(0.1),
            backward_passes_per_step=passes,
            average_aggregated_gradients=average,
        )
        op = optimizer.minimize(tf.reduce_sum(tf.square(weight - inputs)), step)
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        session.run(hvd.broadcast_global_variables(0))
        for _ in range(5):
            session.run(op)
        return session.run([weight, step])


def normalized(rows):
    layer, x = hvd.SyncBatchNormalization(), data(rows, 3)
    with tf.GradientTape() as recording:
        recording.watch(x)
        y = layer(x, training=True)
        loss = y * data(rows, 3, seed=3)
    return y, tf.round(recording.gradient(loss, x) * 1e3), layer.get_weights()


@cases(differs="Horovod weighs ranks equally, whatever the sizes of their batches")
def sync_batch_normalization():
    return normalized(2 + hvd.rank())


@cases()
def sync_batch_normalization_of_equal_batches():
    return normalized(3)


@cases(passes=[1, 2], average=[False, True])
def fit(passes, average):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    optimizer = hvd_keras.DistributedOptimizer(
        keras.optimizers.SGD(0.01),
        backward_passes_per_step=passes,
        average_aggregated_gradients=average,
    )
    model.compile(optimizer, "mse")
    callbacks = [
        hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd_keras.callbacks.MetricAverageCallback(),
        hvd_keras.callbacks.LearningRateWarmupCallback(0.01, 2, momentum_correction=False),
        hvd_keras.callbacks.LearningRateScheduleCallback(0.01, 0.5, 2, momentum_correction=False),
    ]
    options = {"batch_size": 2, "epochs": 4, "shuffle": False, "verbose": 0}
    history = model.fit(data(6, 3), data(6, 1), callbacks=callbacks, **options).history
    logs = {name: [float(value) for value in history[name]] for name in ("loss", "lr")}
    return model.get_weights(), logs, int(optimizer.iterations.numpy())


@cases()
def keras_collectives():
    rank = hvd.rank()
    return [
        hvd_keras.allreduce(rank * 1.0),
        hvd_keras.allgather(np.array([rank])),
        hvd_keras.broadcast(rank, 1),
        hvd_keras.reducescatter(data(6).numpy(), op=hvd.Sum),
    ]
