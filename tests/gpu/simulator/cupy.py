"""The part of CuPy that hvd and its tests use, on the simulated GPU.

NumPy does the computing, but every write is queued on the current stream and happens late.
"""

import contextlib
from types import SimpleNamespace

import numpy as np

from tests.gpu.simulator import runtime


class OutOfMemoryError(MemoryError):
    pass


class _Selectable:
    """Something of which one is current, and another may be for the length of a `with`."""

    def use(self):
        type(self).stack[-1] = self

    def __enter__(self):
        type(self).stack.append(self)
        return self

    def __exit__(self, *exception):
        type(self).stack.pop()


class Device(_Selectable):
    def __init__(self, index=None):
        self.id = Device.stack[-1].id if index is None else index


class Stream(_Selectable):
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else runtime.native.create_stream()

    def synchronize(self):
        runtime.native.synchronize(self.ptr)


Device.stack, Stream.stack = [Device(0)], [Stream(null=True)]
cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=lambda: Stream.stack[-1],
    runtime=SimpleNamespace(getDeviceCount=lambda: 2),
)


class _Allocation:
    def __init__(self, size):
        self.size, self.device, self.stream = size, Device().id, Stream.stack[-1].ptr
        self.address = runtime.native.create_array(self.device, size)

    def __del__(self):
        with contextlib.suppress(AttributeError):  # at the interpreter's exit
            runtime.native.destroy_array(self.stream, self.address)

    def read(self):
        image = np.empty(self.size, np.uint8)
        self._call(runtime.native.download, image.ctypes.data, self.address)
        return image

    def write(self, image):
        self._call(runtime.native.upload, self.address, image.ctypes.data)

    def _call(self, function, to, source):
        assert Device().id == self.device, "the array is not on the current device"
        function(self.device, Stream.stack[-1].ptr, to, source, self.size)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"

    def __init__(self, allocation, layout):
        """`layout` is a NumPy array over the allocation's addresses, and so must not be read."""
        self._allocation, self._layout = allocation, layout
        self.shape, self.strides, self.ndim = layout.shape, layout.strides, layout.ndim
        self.dtype, self.flags = layout.dtype, layout.flags
        self.data = SimpleNamespace(ptr=layout.ctypes.data)
        self.device = Device(allocation.device)

    def _within(self, image):
        if self._layout.size == 0:
            return np.empty(self.shape, self.dtype)
        offset = self.data.ptr - self._allocation.address
        return np.ndarray(self.shape, self.dtype, image, offset, self.strides)

    def get(self):
        return self._within(self._allocation.read()).copy()

    def tolist(self):
        return self.get().tolist()

    def item(self):
        return self.get().item()

    def mean(self):
        return array(self.get().mean())

    def copy(self, order="C"):
        result = empty(self.shape, self.dtype, order)
        result._allocation.write(np.ravel(self.get(), order))
        return result

    def astype(self, dtype, copy=True):
        return array(self.get().astype(dtype))

    def __getitem__(self, key):
        return ndarray(self._allocation, self._layout[key])

    def __array_ufunc__(self, ufunc, method, *operands):
        values = [x.get() if isinstance(x, ndarray) else x for x in operands]
        return array(getattr(ufunc, method)(*values))


exp = np.exp
pool = SimpleNamespace(free_all_blocks=lambda: None)


def get_default_memory_pool():
    return pool


def empty(shape, dtype, order="C"):
    dtype, shape = np.dtype(dtype), tuple(shape)
    size = int(np.prod(shape)) * dtype.itemsize
    if size > runtime.controls.capacity:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
    allocation = _Allocation(size)
    interface = {"shape": (size,), "typestr": "|u1", "data": (allocation.address, False)}
    addresses = np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
    return ndarray(allocation, np.ndarray(shape, dtype, addresses, order=order))


def array(values, order="K"):
    values = np.asarray(values)
    order = "F" if order != "C" and np.isfortran(values) else "C"
    result = empty(values.shape, values.dtype, order)
    result._allocation.write(np.ravel(values, order))
    return result


def copyto(destination, source):
    values, image = source.get(), destination._allocation.read()
    destination._within(image)[...] = values
    destination._allocation.write(image)


def broadcast_to(source, shape):
    return ndarray(source._allocation, np.broadcast_to(source._layout, shape))


def arange(stop, dtype):
    return array(np.arange(stop, dtype=dtype))
