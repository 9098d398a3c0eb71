import functools
import os

import pytest

from hvd._arrays import gpu
from tests.gpu.backends import Backend
from tests.gpu.simulator import runtime


@functools.cache
def why_there_is_no_gpu():
    if not gpu.is_built():
        return "hvd was built without its CUDA module"
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        return f"CuPy finds no GPU: {error}"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_there_is_no_gpu()):
        (pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def simulator(request):
    """The path of the simulated GPU's shared object."""
    folder = request.config.rootpath / "build" / "simulator"
    folder.mkdir(parents=True, exist_ok=True)
    return runtime.build(folder)


def runner(on_ranks, backend):
    def run(size, function, *args, env=None, **options):
        # A change of the environment starts hvd afresh, so no device outlives its tests.
        env = {"TESTED_GPU": backend.simulator or "real"} | (env or {})
        return on_ranks(size, lambda: backend.run(function, *args), env=env, **options)

    return run


@pytest.fixture
def on_simulator(on_ranks, simulator):
    """As `on_ranks`, where the function's first argument is the simulated Backend."""
    return runner(on_ranks, Backend(simulator))


@pytest.fixture
def on_real_gpu(on_ranks):
    """The same for tests marked `gpu`."""
    # One test that hangs must not use up `make gpu-check`'s time.
    return functools.partial(runner(on_ranks, Backend(None)), timeout=60)


@pytest.fixture(params=["simulator", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def on_gpus(request, on_ranks):
    """Each of those two in turn. It names `on_ranks` for the sake of the tests' grouping."""
    return request.getfixturevalue(f"on_{request.param}")


@pytest.fixture
def on_devices(on_gpus):
    """As `on_gpus`, for a function of torch and a device."""

    def body(gpu, function):
        import torch

        with gpu.torch_device() as device:
            return function(torch, device)

    return lambda size, function: on_gpus(size, body, function)
