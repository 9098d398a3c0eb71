"""What pin.py stores for TensorFlow and Keras 3. Add recipes, and change none."""

import keras
import numpy as np

import hvd.keras
import hvd.tensorflow

COMPRESSORS = "none", "fp16", "bf16"
INPUTS = np.sin(np.arange(12, dtype="float32")).reshape(4, 3)


def compressors():
    found = {name: getattr(hvd.tensorflow.Compression, name) for name in COMPRESSORS}
    return found | {"compression": hvd.tensorflow.Compression}


def model(distributed=True):
    norm = hvd.tensorflow.SyncBatchNormalization if distributed else keras.layers.BatchNormalization
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    built = keras.Sequential([keras.Input((3,)), norm(momentum=0.5), dense])
    optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
    optimizer = hvd.keras.DistributedOptimizer(optimizer) if distributed else optimizer
    built.compile(optimizer, "mse", run_eagerly=True)
    return built


def trained(built, steps):
    """All ranks pass the same batch, so they do what one process does."""
    for _ in range(steps):
        built.train_on_batch(INPUTS, INPUTS[:, :1])
    return built
