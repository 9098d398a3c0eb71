"""Train on scikit-learn's digits with a gradient tape, the data shared out among the ranks.

mpiexec -n 2 python examples/tensorflow_tape.py
"""

import tensorflow as tf
from sklearn.datasets import load_digits

import horovod.tensorflow as hvd

BATCH, EPOCHS, HELD_OUT = 32, 10, 360


def main():
    hvd.init()
    # The ranks start apart, and the broadcast unites them.
    tf.keras.utils.set_random_seed(hvd.rank())

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    dataset = tf.data.Dataset.from_tensor_slices((images[HELD_OUT:], labels[HELD_OUT:]))
    steps = len(dataset) // (BATCH * hvd.size())  # the same number on every rank
    dataset = dataset.shard(hvd.size(), hvd.rank()).shuffle(1000).batch(BATCH).take(steps)

    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [tf.keras.Input((64,)), layers.Dense(128, "relu"), layers.Dense(10)]
    )
    cross_entropy = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = tf.keras.optimizers.Adam(0.01)
    hvd.broadcast_variables(model.weights, root_rank=0)

    @tf.function
    def train_step(inputs, targets):
        with tf.GradientTape() as tape:
            loss = cross_entropy(targets, model(inputs, training=True))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    for epoch in range(EPOCHS):
        loss = hvd.allreduce(tf.reduce_mean([train_step(*batch) for batch in dataset]))
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1:2}  loss {loss:.4f}")

    accuracy = (model(images[:HELD_OUT]).numpy().argmax(1) == labels[:HELD_OUT]).mean()
    print(f"rank {hvd.rank()}: held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
