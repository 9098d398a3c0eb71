"""Allgathers, alltoalls and broadcasts in which a host's ranks copy between their tensors."""

import ctypes
import os
import platform
from pathlib import Path

import numpy as np
import pytest

import hvd

SCRIPT = """
    import ctypes, errno, struct, sys
    import numpy as np
    import hvd

    def refuse(call):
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
    for step in range(12):
        counts.append(hvd.global_process_set._engine.counters["direct_transfers"])
        if step == 4 and rank == 1:
            refuse(int(sys.argv[1]))
        longest = 20_001 << step // 4  # each power of two begins with a trial of both routes
        splits = rng.choice([0, 1, longest // 5, longest], (size, size))
        splits[:, 1] = longest
        inputs = [rng.random(row.sum(), np.float32) for row in splits]
        parts = [np.split(x, row.cumsum())[rank] for x, row in zip(inputs, splits)]
        blocks = [x[: longest >> 2 * i] for i, x in enumerate(inputs)]
        assert np.array_equal(hvd.alltoall(inputs[rank], splits[rank])[0], np.concatenate(parts))
        assert np.array_equal(hvd.allgather(blocks[rank]), np.concatenate(blocks))
        assert np.array_equal(hvd.broadcast_(inputs[rank][:longest].copy(), 1), inputs[1][:longest])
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


needs_access = pytest.mark.skipif(not siblings_may_read(), reason="this kernel refuses all of it")


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("refused", "served_since"), [("read", 0), ("write", 2)])
def test_all_fall_back_when_the_kernel_starts_refusing_one_rank(
    launch, size, refused, served_since
):
    process_vm_readv = {"x86_64": 310, "aarch64": 270, "ppc64le": 351}[platform.machine()]
    result = launch(size, SCRIPT, process_vm_readv + (refused == "write"))
    assert result.returncode == 0
    if not siblings_may_read():
        pytest.skip("this kernel refused from the start")
    counts = list(map(int, result.stdout.split()))
    assert counts[:5] == [0, 0, 0, 3, 6]
    assert counts[7:] == [6 + served_since] * 5


@needs_access
@pytest.mark.parametrize(("size", "hosts"), [(2, None), (3, None), (4, "abab")])
def test_both_routes_are_tried_and_all_ranks_keep_to_one(on_ranks, size, hosts):
    def body():
        engine = hvd.global_process_set._engine
        expected = np.arange(30_001, dtype=np.int32)
        direct = []
        for step in range(140):
            before = engine.counters["direct_transfers"]
            call = hvd.broadcast_ if step % 2 else hvd.broadcast
            own = expected + hvd.rank() + step
            assert np.array_equal(call(own, step % size), expected + step % size + step)
            direct.append(engine.counters["direct_transfers"] - before)
        return direct

    on_ranks(size, lambda: hvd.shutdown(), hosts=hosts)  # so that the routes have no history
    found = on_ranks(size, body, hosts=hosts)
    assert found[0] == found[2 if size > 2 else 1]
    for direct in found:
        assert direct[:4] == direct[128:132] == [0, 0, 1, 1]
        assert len(set(direct[4:128])) == 1


@needs_access
def test_parts_longer_than_a_stride(on_ranks):
    def body():
        def input_of(rank):
            return np.random.default_rng(rank).integers(0, 256, (40 << 20) + 13 * rank, np.uint8)

        own, engine = input_of(hvd.rank()), hvd.global_process_set._engine
        both = np.concatenate([input_of(0), input_of(1)])
        before = engine.counters["direct_transfers"]
        for _ in range(4):
            assert np.array_equal(hvd.allgather(own), both)
            assert np.array_equal(hvd.broadcast_(own[: 40 << 20].copy(), 0), both[: 40 << 20])
        return engine.counters["direct_transfers"] - before

    on_ranks(2, lambda: hvd.shutdown())
    assert on_ranks(2, body) == [4, 4]
