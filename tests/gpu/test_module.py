"""The real CUDA module, as far as it goes without a GPU."""

import subprocess

import pytest

from hvd._arrays import gpu

pytestmark = pytest.mark.skipif(not gpu.is_built(), reason="hvd was built without nvcc")


def test_it_needs_no_cuda_library_to_load():
    needed = subprocess.run(["ldd", gpu._library], capture_output=True, text=True, check=True)
    assert "libc.so" in needed.stdout
    assert "libcuda" not in needed.stdout


def test_without_a_usable_gpu_every_rank_gets_cudas_reason(launch):
    result = launch(
        2,
        """
        import numpy as np, hvd
        hvd.init()
        array = np.ones(4, np.float32)
        hvd._arrays.gpu.device_for(0)
        buffer = hvd._arrays.gpu.Buffer(array, array.ctypes.data, "float32", 4, array.shape, 0)
        adapter = hvd._arrays.find_adapter(array.view(np.recarray))
        adapter.exported = lambda _: buffer
        try:
            hvd.allreduce_(array.view(np.recarray))
        except hvd.HorovodInternalError as error:
            print(error)
        assert hvd.allreduce(array, op=hvd.Sum).tolist() == [2, 2, 2, 2]
        """,
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    assert result.returncode == 0
    assert result.stdout.count("failed on GPU 0: ") == 2
