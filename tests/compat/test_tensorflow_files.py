"""What each release wrote for TensorFlow and Keras opens, and training goes on from it."""

import pickle
import pkgutil

import numpy as np
import pytest

from tests.compat.releases import WRITERS, resume
from tests.harness.remote import hvd, hvd_keras, tf


def test_pickled_compressors(on, release):
    def run():
        from tests.compat import samples_tensorflow as samples

        found = pickle.loads((release / "tensorflow-values.pickle").read_bytes())
        assert found == samples.compressors()
        return [found[name].compress(tf.ones(1))[0].dtype.name for name in samples.COMPRESSORS]

    assert on("tensorflow", 1, run) == [["float32", "float16", "bfloat16"]]


def test_a_commit_of_a_tensorflow_state(on, release):
    def run():
        variable = tf.Variable([0.0, 0.0])
        state = hvd.elastic.TensorFlowState([variable], names=None)
        resume(state, release / "tensorflow-state.commit")
        assert state.names["hvd.tensorflow:allreduce"] is hvd.allreduce
        assert state.names == {path: pkgutil.resolve_name(path) for path in state.names}
        return variable.numpy().tolist()

    assert on("tensorflow", WRITERS, run) == [[1.0, 2.0]] * WRITERS


@pytest.mark.parametrize("file", ["keras-state.commit", "model.keras"])
def test_a_keras_model_goes_on(on, release, file):
    def run():
        from tests.compat import samples_tensorflow as samples

        if file == "model.keras":
            custom = {"SyncBatchNormalization": hvd.SyncBatchNormalization}
            model = hvd_keras.load_model(release / file, custom_objects=custom)
            assert type(model.layers[0]) is hvd.SyncBatchNormalization
        else:
            model = samples.model()
            assert resume(hvd_keras.elastic.KerasState(model, epoch=0), release / file).epoch == 3
        expected = samples.trained(samples.model(distributed=False), 2).get_weights()
        for pair in zip(samples.trained(model, 1).get_weights(), expected, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-5)

    on("keras3", WRITERS, run)
