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


def pytest_collection_modifyitems(items):
    items[:] = [x for x in items if not all(map(x.get_closest_marker, ["native", "nccl"]))]


def runner(request, on_ranks):
    """As `on_ranks`, where the function's first argument is the Backend that the marks ask for."""
    real, nccl = (bool(request.node.get_closest_marker(mark)) for mark in ("gpu", "nccl"))
    backend = Backend(None if real else request.getfixturevalue("simulator"))

    def run(size, function, *args, env=None, **options):
        # A change of the environment starts hvd afresh, so no device outlives its tests.
        env = {"TESTED_GPU": backend.simulator or "real", "HVD_GPU": "auto"} | (env or {})
        if nccl:
            env["HVD_GPU"] = "nccl"
            env.setdefault("HVD_NCCL_LIBRARY", backend.simulator or "")
        # One test that hangs must not use up `make gpu-check`'s time.
        options.setdefault("timeout", 60 if real else 180)
        return on_ranks(size, lambda: backend.run(function, *args), env=env, **options)

    return run


def way(*marks):
    name = "-".join(["real_gpu" if "gpu" in marks else "simulator", *({"nccl"} & set(marks))])
    return pytest.param(name, marks=[getattr(pytest.mark, mark) for mark in marks])


@pytest.fixture(params=[way(), way("nccl")])
def on_simulator(request, on_ranks):
    return runner(request, on_ranks)


@pytest.fixture(params=[way("gpu"), way("gpu", "nccl")])
def on_real_gpu(request, on_ranks):
    return runner(request, on_ranks)


@pytest.fixture(params=[way(), way("nccl"), way("gpu"), way("gpu", "nccl")])
def on_gpus(request, on_ranks):
    return runner(request, on_ranks)


@pytest.fixture(params=[way("nccl"), way("gpu", "nccl")])
def on_nccl(request, on_ranks):
    return runner(request, on_ranks)


@pytest.fixture(params=[way("nccl")])
def on_stand_in(request, on_ranks):
    return runner(request, on_ranks)


@pytest.fixture
def on_devices(on_gpus):
    """As `on_gpus`, for a function of torch and a device."""

    def body(gpu, function):
        import torch

        with gpu.torch_device() as device:
            return function(torch, device)

    return lambda size, function, **options: on_gpus(size, body, function, **options)
