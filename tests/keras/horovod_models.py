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
    new, legacy = keras.optimizers, keras.optimizers.legacy
    schedule = new.schedules.ExponentialDecay(0.1, 2, 0.5)
    optimizers = {
        "adam": new.Adam(0.1),
        "legacy_adam": legacy.Adam(0.1),
        "sgd": new.SGD(0.1),
        "adafactor": new.Adafactor(0.1),
        "ftrl": legacy.Ftrl(0.1),
        "nadam": new.Nadam(0.1),
        "legacy_nadam": legacy.Nadam(0.1),
        "decaying_adam": legacy.Adam(0.1, decay=0.3, amsgrad=True),
        "decaying_sgd": legacy.SGD(schedule, momentum=0.9, decay=0.3),
    }
    for name, optimizer in optimizers.items():
        keras.utils.set_random_seed(0)
        layers = [keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        # Traced, Keras 2's new Nadam advances its schedule once for each variable, not each step.
        model.compile(hvd.DistributedOptimizer(optimizer), "mse", run_eagerly=name == "nadam")
        train(model, hvd.rank(), range(3))
        if hvd.rank() == 0:
            model.save(str(FOLDER / f"{name}.h5"))
        if hvd.rank() == 0 and name in ("adam", "legacy_adam", "nadam"):
            model.save(str(FOLDER / f"{name}.keras"))
        train(model, hvd.rank(), range(3, 6))
        if hvd.rank() == 0:
            np.savez(FOLDER / f"{name}.npz", *model.get_weights())


if __name__ == "__main__":
    main()
