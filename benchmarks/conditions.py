"""Circumstances that a worker can put itself in. Also runs on Horovod's Python 3.9."""

from __future__ import annotations

import atexit
import ctypes
import errno
import os
import platform
import struct
import subprocess
import sys

import numpy as np
from libraries import Library

# process_vm_readv; process_vm_writev is the next.
FIRST_DIRECT_CALL = {"x86_64": 310, "aarch64": 270, "ppc64le": 351}
SPIN = "import os, sys\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10_000))"


def refuse_direct_access() -> None:
    """Install a seccomp filter, as a container would. Call it before MPI starts."""
    # MPICH would fail, and Open MPI complain at each call.
    os.environ.update(MPIR_CVAR_CH4_CMA_ENABLE="0", OMPI_MCA_smsc="^cma")
    first = FIRST_DIRECT_CALL[platform.machine()]
    load, jump_if_equal, answer = 0x20, 0x15, 6
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 1, 0, first),
        (jump_if_equal, 0, 1, first + 1),
        (answer, 0, 0, 0x50000 | errno.EPERM),
        (answer, 0, 0, 0x7FFF0000),  # allowed
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_long(0)
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    assert prctl(no_new_privileges, ctypes.c_long(1), zero, zero, zero) == 0
    assert prctl(set_seccomp, ctypes.c_long(by_filter), program, zero, zero) == 0


def occupy_cores(library: Library) -> None:
    """Keep a process busy on each core that any rank may use, until this one exits.

    They are the ranks' children, as a data loader's workers are: Linux may share a core fairly
    among sessions first, and a stranger would then take little from a rank that yields.
    """
    users = np.zeros((library.size, os.cpu_count() or 1), np.float32)
    users[library.rank, list(os.sched_getaffinity(0))] = 1
    library.sum_in_place(library.wrap(users.reshape(-1)))
    for core in np.flatnonzero(users.any(0))[library.rank :: library.size]:
        child = subprocess.Popen([sys.executable, "-c", SPIN])
        os.sched_setaffinity(child.pid, {int(core)})
        atexit.register(child.kill)
