"""One rank of tensorflow_step.py. Also runs on Horovod's Python 3.9."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from paired import Ranks, time_steps

import horovod.tensorflow as hvd

MODELS = {"100 x Dense(64)": (100, 64), "4 x Dense(2048)": (4, 2048)}  # layers and width


def training_step(layers: int, width: int, wrap: Callable[[Any], Any]) -> Callable[[], None]:
    # The identity, or a deep stack's gradients would dwindle into slow subnormals.
    pairs = [(tf.Variable(tf.eye(width)), tf.Variable(tf.zeros(width))) for _ in range(layers)]
    variables = tf.nest.flatten(pairs)
    batch = tf.Variable(tf.random.normal([32, width]), trainable=False)

    @tf.function(autograph=False)
    def step() -> None:
        with tf.GradientTape() as tape:
            values = batch
            for kernel, bias in pairs:
                values = tf.nn.bias_add(values @ kernel, bias)
            loss = tf.reduce_mean(tf.square(values))
        for index, gradient in enumerate(wrap(tape).gradient(loss, variables)):
            tf.raw_ops.ResourceApplyGradientDescent(
                var=variables[index].handle, alpha=1e-3, delta=gradient
            )

    return step


def main() -> None:
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    hvd.init()
    ranks = Ranks(hvd.rank(), hvd.size(), lambda x: hvd.allreduce(tf.constant(x), op=hvd.Sum))
    figures = {}
    for label, shape in MODELS.items():
        distributed = training_step(*shape, hvd.DistributedGradientTape)
        times = time_steps(ranks, distributed, training_step(*shape, lambda tape: tape))
        figures.update({f"{label}: {figure}": value for figure, value in times.items()})
    if hvd.rank() == 0:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
