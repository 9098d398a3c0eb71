"""Fits on 1, 2 and 1 ranks, with steps that span epochs. Each epoch also runs a compiled tape."""

import keras
import numpy as np
import resizing
import tensorflow as tf
from events import log

import horovod.tensorflow as hvd
from horovod.tensorflow import keras as hvd_keras

EPOCHS, BATCH = 4, 4
INPUTS = np.sin(np.arange(3 * BATCH * 2, dtype="float32")).reshape(-1, 2)

hvd.init()
centre = tf.Variable([0.0, 0.0])
start = keras.initializers.Constant(hvd.rank())
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, None, False, start)])
optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
model.compile(hvd_keras.DistributedOptimizer(optimizer, backward_passes_per_step=2), "mse")
state = hvd_keras.elastic.KerasState(model, epoch=0)


@tf.function(input_signature=[tf.TensorSpec([None, 2])])
def gradient_of(inputs):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.reduce_mean(inputs, 0) * centre)
    return hvd.DistributedGradientTape(tape).gradient(loss, [centre])[0]


def own_inputs():
    return INPUTS[hvd.rank() :: hvd.size()]


class Faults(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            resizing.resize(state, 2)
        log("tape", gradient=gradient_of(own_inputs()).numpy().tolist())

    def on_batch_begin(self, batch, logs=None):
        if (state.epoch, batch) == (3, 2):
            resizing.die_once("killed", 0)


callbacks = [
    hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0),
    hvd_keras.callbacks.MetricAverageCallback(),
    Faults(),
    hvd_keras.elastic.UpdateEpochStateCallback(state),
    hvd_keras.elastic.CommitStateCallback(state, batches_per_commit=100),
]


@hvd.elastic.run
def train(state):
    log("start", step=state.epoch)
    inputs, batch = own_inputs(), BATCH // hvd.size()
    options = {"initial_epoch": state.epoch, "shuffle": False}
    model.fit(inputs, inputs[:, :1] ** 2, batch, EPOCHS, 0, callbacks, **options)


train(state)
log("end", weights=model.get_weights()[0].ravel().tolist(), inputs=INPUTS.tolist())
