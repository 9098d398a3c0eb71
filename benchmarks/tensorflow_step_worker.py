"""One rank of tensorflow_step.py. Also runs on Horovod's Python 3.9, where Keras is Keras 2.

Usage: tensorflow_step_worker.py SECONDS CASE... LIBRARY
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from paired import Ranks, time_steps

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras

MODELS = {"100 x Dense(64)": (100, 64), "4 x Dense(2048)": (4, 2048)}  # layers and width
RATE = 1e-3

Step = Callable[[], object]
# A distributed step, a plain one, and their variables. They share those, since where a large
# matrix lies in memory changes the time of its products.
Trainee = tuple[Step, Step, list[Any]]


# Kernels start as the identity, or a deep stack's gradients would dwindle into slow subnormals.
def with_tape(layers: int, width: int) -> Trainee:
    pairs = [(tf.Variable(tf.eye(width)), tf.Variable(tf.zeros(width))) for _ in range(layers)]
    variables = tf.nest.flatten(pairs)
    batch = tf.Variable(tf.random.normal([32, width]), trainable=False)

    def traced(wrap: Callable[[Any], Any]) -> Step:
        @tf.function(autograph=False)
        def step() -> None:
            with tf.GradientTape() as tape:
                values = batch
                for kernel, bias in pairs:
                    values = tf.nn.bias_add(values @ kernel, bias)
                loss = tf.reduce_mean(tf.square(values))
            for index, gradient in enumerate(wrap(tape).gradient(loss, variables)):
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=variables[index].handle, alpha=RATE, delta=gradient
                )

        return step

    return traced(hvd.DistributedGradientTape), traced(lambda tape: tape), variables


def with_keras(layers: int, width: int) -> Trainee:
    stack = [keras.layers.Dense(width, kernel_initializer="identity") for _ in range(layers)]
    batch, targets = tf.random.normal([32, width]), tf.zeros([32, width])

    def compiled(optimizer: Any) -> Step:
        model = keras.Sequential([keras.Input([width]), *stack])
        model.compile(optimizer, "mse")
        return lambda: model.train_on_batch(batch, targets)

    distributed = compiled(hvd_keras.DistributedOptimizer(keras.optimizers.SGD(RATE)))
    plain = compiled(keras.optimizers.SGD(RATE))
    return distributed, plain, [weight for layer in stack for weight in layer.weights]


STYLES = {"Tape": with_tape, "Keras": with_keras}


def check_reduction(ranks: Ranks, step: Step, variables: list[Any]) -> None:
    """From equal weights, a step on different batches must end in other equal weights."""

    def weights() -> Any:
        return np.concatenate([variable.numpy().ravel() for variable in variables])

    hvd.broadcast_variables(variables, 0)
    before = weights()
    step()
    change = weights() - before
    assert change.any(), "the step has trained nothing"
    assert np.allclose(ranks.total(change), change * ranks.size), "the replicas have drifted apart"


def measure(ranks: Ranks, case: str, seconds: float) -> dict[str, float]:
    style, model = case.split(", ")
    distributed, plain, variables = STYLES[style](*MODELS[model])
    check_reduction(ranks, distributed, variables)
    figures = time_steps(ranks, distributed, plain, seconds)
    return {f"{case}: {figure}": value for figure, value in figures.items()}


def main() -> None:
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    hvd.init()
    tf.random.set_seed(hvd.rank())
    ranks = Ranks(hvd.rank(), hvd.size(), lambda x: hvd.allreduce(tf.constant(x), op=hvd.Sum))
    seconds, *cases, _ = sys.argv[1:]
    figures = {k: v for case in cases for k, v in measure(ranks, case, float(seconds)).items()}
    if hvd.rank() == 0:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
