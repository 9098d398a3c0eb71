"""Wrote the folder horovod_models, on 2 ranks of Horovod 0.28.1 with TensorFlow 2.15.

Each model was saved after 3 steps. The .npz files hold the weights after 3 more.
"""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_suffix("")


def train(model, rank, steps):
    for step in steps:
        inputs = np.sin(np.arange(12, dtype="float32").reshape(4, 3) * (1 + step + 7 * rank))
        model.train_on_batch(inputs, inputs[:, :1])


def main():
    from tensorflow import keras

    import horovod.tensorflow.keras as hvd

    hvd.init()
    FOLDER.mkdir(exist_ok=True)
    for name, module in (("adam", keras.optimizers), ("legacy_adam", keras.optimizers.legacy)):
        keras.utils.set_random_seed(0)
        layers = [keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        model.compile(hvd.DistributedOptimizer(module.Adam(0.1)), "mse")
        train(model, hvd.rank(), range(3))
        if hvd.rank() == 0:
            model.save(str(FOLDER / f"{name}.h5"))
            model.save(str(FOLDER / f"{name}.keras"))
        train(model, hvd.rank(), range(3, 6))
        if hvd.rank() == 0:
            np.savez(FOLDER / f"{name}.npz", *model.get_weights())


if __name__ == "__main__":
    main()
