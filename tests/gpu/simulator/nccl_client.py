"""Calls the stand-in for NCCL directly, for the tests of the stand-in itself."""

import contextlib
import ctypes
from ctypes import byref, c_int, c_size_t, c_uint

import numpy as np

from tests.gpu.simulator import runtime

SUCCESS, CUDA_ERROR, SYSTEM_ERROR, REMOTE_ERROR, IN_PROGRESS = 0, 1, 2, 6, 7
SUM, PRODUCT, MAX, MIN = range(4)
TYPES = [*map(np.dtype, ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])]
FLOAT32, BFLOAT16 = 7, 9


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


class Client:
    """One rank, with a stream and a current communicator. `share(value, root)` broadcasts."""

    def __init__(self, library, rank, size, share):
        runtime.load(library)
        self.native, self.controls = runtime.native, runtime.controls
        self.native.ncclGetLastError.restype = ctypes.c_char_p
        self.rank, self.size, self.share = rank, size, share
        self.stream = self.native.create_stream()
        self.select(rank)

    def select(self, device):
        self.device = device
        self.native.select_device(device)

    def new_id(self, root=0):
        made = UniqueId()
        if self.rank == root:
            self.native.ncclGetUniqueId(byref(made))
        return UniqueId.from_buffer_copy(self.share(bytes(made), root))

    def start_init(self, unique_id=None, ranks=None, **fields):
        ranks, self.comm = ranks or range(self.size), c_size_t()
        config = Config(**{"size": 24, "magic": 0xCAFEBEEF, "version": 21400} | fields)
        arguments = len(ranks), unique_id or self.new_id(), ranks.index(self.rank), byref(config)
        return self.native.ncclCommInitRankConfig(byref(self.comm), *arguments)

    def init(self, *arguments, **fields):
        assert self.start_init(*arguments, **fields) == IN_PROGRESS
        assert self.settle() == SUCCESS
        return self.comm

    def poll(self):
        state = c_int()
        assert self.native.ncclCommGetAsyncError(self.comm, byref(state)) == SUCCESS
        return state.value

    def settle(self):
        while (state := self.poll()) == IN_PROGRESS:
            pass
        return state

    def abort(self, comm=None):
        assert self.native.ncclCommAbort(comm or self.comm) == SUCCESS

    def call(self, name, *arguments):
        """The communicator and the stream are implied."""
        words = map(c_size_t, [*arguments, self.comm.value, self.stream])
        return getattr(self.native, f"nccl{name}")(*words)

    def launch(self, name, *arguments):
        assert self.call(name, *arguments) == IN_PROGRESS
        assert self.settle() == SUCCESS

    @contextlib.contextmanager
    def group(self):
        self.native.ncclGroupStart()
        yield
        assert self.native.ncclGroupEnd() == IN_PROGRESS
        assert self.settle() == SUCCESS

    def put(self, values):
        address = self.native.create_array(self.device, values.nbytes)
        self.native.upload(self.device, self.stream, address, values.ctypes.data, values.nbytes)
        return address

    def ones(self, count=8):
        return self.put(np.ones(count, np.float32))

    def sum(self, count=8):
        """Launch an allreduce of ones, and return where the result will be."""
        data = self.ones(count)
        self.launch("AllReduce", data, data, count, FLOAT32, SUM)
        return data

    def get(self, address, count=8, dtype=np.float32):
        values = np.empty(count, dtype)
        self.native.download(self.device, self.stream, values.ctypes.data, address, values.nbytes)
        return values

    def wait(self):
        self.native.synchronize(self.stream)

    def is_stuck(self):
        return not any(self.native.is_idle(self.device, self.stream) for _ in range(200))
