"""The real CUDA module, as far as it goes without a GPU."""

import subprocess

import pytest

from hvd._arrays import gpu
from tests.gpu.simulator import runtime

pytestmark = pytest.mark.skipif(not gpu.is_built(), reason="hvd was built without nvcc")


def test_it_needs_no_cuda_library_to_load():
    needed = subprocess.run(["ldd", gpu._library], capture_output=True, text=True, check=True)
    assert "libc.so" in needed.stdout
    assert "libcuda" not in needed.stdout


def test_without_a_usable_gpu_it_gives_way_to_host_memory_with_cudas_reason(launch):
    source = "import hvd; hvd.init(); assert hvd._arrays.gpu.device_for(0) is None"
    result = launch(None, source, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0
    assert "through host memory, because" in result.stderr
    assert "failed on GPU 0: " in result.stderr


def test_it_refuses_a_driver_of_an_older_cuda(simulator, monkeypatch):
    runtime.load(simulator)
    monkeypatch.setattr(gpu, "_driver", simulator)
    runtime.controls.driver_version = 11080
    assert "the driver is for CUDA 11, and hvd was built for 1" in gpu.probe()
    runtime.controls.driver_version = 99000
    assert gpu.probe() is None


def test_one_that_does_not_load_is_a_reason_and_no_error(simulator, monkeypatch, tmp_path):
    runtime.load(simulator)
    monkeypatch.setattr(gpu, "_driver", simulator)
    monkeypatch.setattr(gpu, "_library", tmp_path / "broken.so")
    gpu._library.write_text("not a library")
    assert "does not load" in gpu.probe()
