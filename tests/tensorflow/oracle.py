"""A small model with an embedding, its data, and the means to compare with one process.

Runs on the ranks.
"""

import contextlib
import warnings

import numpy as np

import hvd
from tests.harness.remote import default_keras

keras = default_keras()

BATCH = 4  # on each rank
WORDS = 11


def evaluate(mode, compute):
    """The NumPy values of the nest of tensors that `compute()` makes."""
    import tensorflow as tf

    if mode == "v1":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            return session.run(compute())
    tensors = compute() if mode == "eager" else tf.function(compute, autograph=False)()
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), tensors)


def initial_weights(seed=0):
    rng = np.random.default_rng(seed)
    shapes = [(WORDS, 3), (6, 5), (5,), (5, 1), (1,)]
    return [rng.normal(0, 0.5, shape).astype("float32") for shape in shapes]


def build_model(seed=0):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((2,), dtype="int32"),
            layers.Embedding(WORDS, 3),
            layers.Flatten(),
            layers.Dense(5, activation="tanh"),
            layers.Dense(1),
        ]
    )
    model.set_weights(initial_weights(seed))
    return model


def loss_of(weights, words, targets):
    """The same model's mean squared error, without Keras."""
    import tensorflow as tf

    table, first, first_bias, second, second_bias = weights
    hidden = tf.tanh(tf.reshape(tf.gather(table, words), [-1, 6]) @ first + first_bias)
    return tf.reduce_mean(tf.square(hidden @ second + second_bias - targets))


def data(steps, ranks):
    """Words and targets: for each of the `steps`, the batch of each of the `ranks`."""
    rngs = [np.random.default_rng([step, rank]) for step in steps for rank in ranks]
    words = np.concatenate([rng.integers(WORDS, size=(BATCH, 2), dtype="int32") for rng in rngs])
    return words, np.concatenate([rng.normal(size=(BATCH, 1)) for rng in rngs]).astype("float32")


def own(*steps):
    return data(steps, [hvd.rank()])


def joined(*steps):
    return data(steps, range(hvd.size()))


def fit(model, source, steps, steps_per_batch=1, **options):
    """One epoch over those steps of `source`, which is `own` or `joined`."""
    batch_size = len(source(0)[0]) * steps_per_batch
    return model.fit(*source(*steps), batch_size=batch_size, shuffle=False, verbose=0, **options)


def arrays(variables):
    return [np.array(v if isinstance(v, np.ndarray) else v.numpy()) for v in variables]


def assert_close(actual, expected, tolerance=2e-5):
    for mine, theirs in zip(arrays(actual), arrays(expected), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance)


def assert_replicated(actual, expected, tolerance=2e-5):
    """`actual` is close to `expected`, and has the same bits on every rank."""
    assert_close(actual, expected, tolerance)
    assert len(set(hvd.allgather_object(b"".join(a.tobytes() for a in arrays(actual))))) == 1


@contextlib.contextmanager
def no_warning_of_ranks_apart():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*train apart")
        yield
