"""The two GPUs on which the same tests run: the simulated one, and a real one. For the ranks."""

import contextlib
import functools
import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import hvd
from hvd._arrays import gpu
from tests.gpu.simulator import runtime

_SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


@dataclass
class Backend:
    simulator: Path | None

    def run(self, function, *args):
        """Call `function(self, *args)`, with this rank's GPU as the current one."""
        with pytest.MonkeyPatch.context() as patch:
            setting = hvd._runtime.current_world().settings.gpu
            self.nccl = setting == "nccl"
            patch.setattr(gpu, "_library", self.simulator or gpu._library)
            if self.simulator:
                runtime.load(self.simulator)
                patch.setattr(gpu, "_driver", self.simulator)
                cupy = importlib.import_module("tests.gpu.simulator.cupy")
                patch.setitem(sys.modules, "cupy", cupy)
                patch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 8 if self.nccl else 2)
            gpu.reset(setting, None)
            self.cupy = importlib.import_module("cupy")
            adapter = importlib.import_module("hvd._arrays.cupy")
            patch.setattr(adapter, "cupy", self.cupy)
            patch.setattr(adapter.ADAPTER, "types", (self.cupy.ndarray,))
            self.count = self.cupy.cuda.runtime.getDeviceCount()
            self.index = hvd.rank() % self.count
            self.cupy.cuda.Device(self.index).use()
            if self.nccl and self.count < hvd.size():
                # NCCL lets ranks share a GPU if it takes them for different hosts.
                patch.setenv("NCCL_HOSTID", f"rank-{hvd.rank()}")
                patch.setenv("NCCL_SOCKET_IFNAME", "lo")
            return function(self, *args)

    def late(self, values):
        """An array that will hold `values` once the current stream has caught up."""
        source = self.cupy.array(values)
        if self.simulator:
            return source
        result = self.cupy.empty_like(source)
        _spin_kernel(self.cupy)((1,), (1,), (np.int64(20_000_000),))
        self.cupy.copyto(result, source)
        return result

    def scattered(self, rng, values):
        """The values on the GPU: strided, in Fortran order, or off a 16-byte boundary."""
        layout = rng.integers(5) if values.ndim else None
        if layout == 0:
            return self.cupy.array(np.repeat(values, 2, axis=-1))[..., ::2]
        if layout == 1:
            return self.cupy.array(np.asfortranarray(values))
        if layout in (2, 3) and len(values):
            skipped = int(rng.integers(1, 16))
            return self.cupy.array(np.concatenate([values[:1]] * skipped + [values]))[skipped:]
        return self.cupy.array(values)

    @contextlib.contextmanager
    def torch_device(self):
        """The device for torch's tensors. Under simulation, all CPU tensors pass for a GPU's."""
        import torch

        if not self.simulator:
            torch.cuda.set_device(self.index)
            yield torch.device("cuda", self.index)
            return
        runtime.controls.reaches_host_memory = 1
        stream = SimpleNamespace(cuda_stream=runtime.IMMEDIATE_STREAM)
        disguise = {
            "is_cpu": False,
            "is_cuda": True,
            "get_device": lambda _: self.index,
            "record_stream": lambda *_: None,
        }
        launches = _launches()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in disguise.items():
                patch.setattr(torch.Tensor, name, value)
            # The core turns down a real GPU's tensors, but would see through the disguise.
            patch.setattr(
                importlib.import_module("hvd._arrays.torch").ADAPTER, "hold", lambda *_: None
            )
            patch.setattr(torch.cuda, "current_stream", lambda _: stream)
            yield torch.device("cpu")
        assert _launches() > launches, "the tensors did not reach the GPU"


def restart():
    hvd.shutdown()
    hvd.init()


def _launches():
    return runtime.controls.launches + runtime.controls.nccl_launches


@functools.cache
def _spin_kernel(cupy):
    return cupy.RawKernel(_SPIN, "spin")
