"""Middling allgathers and alltoalls, in which the ranks of a host read each other's memory."""

import ctypes
import os
import platform
from pathlib import Path

import pytest

SCRIPT = """
    import ctypes, errno, struct, sys
    import numpy as np
    import hvd

    def refuse_to_read_other_processes(call):
        "A seccomp filter, as a container would have."
        steps = [(0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x50000 | errno.EPERM),
                 (6, 0, 0, 0x7FFF0000)]
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in steps))
        libc, zero = ctypes.CDLL(None), ctypes.c_long(0)
        assert libc.prctl(38, ctypes.c_long(1), zero, zero, zero) == 0
        described = struct.pack("HP", len(steps), ctypes.addressof(program))
        assert libc.prctl(22, ctypes.c_long(2), described, zero, zero) == 0

    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    rng = np.random.default_rng(0)
    counts = []
    for step in range(25):
        if step % 12 == 0:
            counts.append(hvd.global_process_set._engine.counters["direct_reads"])
        if step == 12 and rank == 1:
            refuse_to_read_other_processes(int(sys.argv[1]))
        splits = rng.choice([0, 1, 20_000, 100_001], (size, size))
        inputs = [rng.random(row.sum(), np.float32) for row in splits]
        parts = [np.split(x, row.cumsum())[rank] for x, row in zip(inputs, splits)]
        assert np.array_equal(hvd.alltoall(inputs[rank], splits[rank])[0], np.concatenate(parts))
        assert np.array_equal(hvd.allgather(inputs[rank]), np.concatenate(inputs))
    if rank == 0:
        print(*counts)
"""


def siblings_may_read():
    """Asks the kernel, and not hvd: Yama and container profiles each can forbid it."""
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if os.geteuid() != 0 and scope.exists() and int(scope.read_text()) > 0:
        return False
    nothing = ctypes.c_ulong(0)
    return (
        ctypes.CDLL(None).process_vm_readv(os.getpid(), None, nothing, None, nothing, nothing) == 0
    )


@pytest.mark.parametrize("size", [2, 3])
def test_all_fall_back_when_the_kernel_starts_refusing_one_rank(launch, size):
    process_vm_readv = {"x86_64": 310, "aarch64": 270, "ppc64le": 351}[platform.machine()]
    result = launch(size, SCRIPT, process_vm_readv)
    assert result.returncode == 0
    at_first, before_refusal, at_last = map(int, result.stdout.split())
    assert at_last == before_refusal
    if not siblings_may_read():
        pytest.skip("this kernel refused from the start")
    assert before_refusal >= at_first + 6
