import pytest


@pytest.fixture(params=["keras3", "keras3-torch", "keras2"])
def setup(request):
    """Each Keras in turn."""
    return request.param


@pytest.fixture(params=["eager", "function", "v1"])
def mode(request):
    """Each way to run TensorFlow in turn, for `oracle.evaluate`."""
    return request.param
