"""Builds and loads the simulated GPU, which has the stand-in for NCCL in it."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
IMMEDIATE_STREAM = 1

# The sanitiser traps a misaligned access, as a GPU does.
_FLAGS = """-std=c++20 -O1 -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing
    -fsanitize=alignment -fsanitize-undefined-trap-on-error -Wall -Wextra"""
_SIGNATURES = {
    "select_device": (None, c_int),
    "create_stream": (c_size_t,),
    "synchronize": (None, c_size_t),
    "is_idle": (c_bool, c_int, c_size_t),
    "hold": (None, c_size_t),
    "create_array": (c_size_t, c_int, c_size_t),
    "destroy_array": (None, c_size_t, c_size_t),
    "upload": (None, c_int, c_size_t, c_size_t, c_void_p, c_size_t),
    "download": (None, c_int, c_size_t, c_void_p, c_size_t, c_size_t),
}
_DEFAULTS = {
    "capacity": 1 << 30,
    "refuses_sharing": 0,
    "refuses_opening": 0,
    "refuses_pinning": 0,
    "refuses_events": 0,
    "refuses_kernels": 0,
    "fakes_peer_access": 0,
    "driver_version": 13000,
    "finds_no_gpu": 0,
    "reaches_host_memory": 0,
    "holds": 0,
    "nccl_version": 22809,
    "nccl_fails_init": 0,
    "nccl_fails_launch": 0,
    "nccl_network_fault": 0,
    "nccl_withholds_results": 0,
    "nccl_abort_feeds_junk": 0,
    "nccl_abort_blocks": 0,
    "nccl_abort_awaits_peers": 0,
    "nccl_delay_us": 0,
}
_COUNTERS = """launches library_bytes allocations unselected_polls first_peer_read
    nccl_launches nccl_reductions nccl_sends nccl_communicators nccl_aborts"""


class Controls(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in [*_DEFAULTS, *_COUNTERS.split()]),
        ("nccl_sent_bytes_to", c_int64 * 8),
    )


native = controls = None


def build(folder):
    """The shared object, compiled unless `folder` has one from the same sources."""
    headers = [path for part in ("cuda", "device", "reduce") for path in CSRC.glob(f"{part}/*.h")]
    units = sorted(HERE.rglob("*.cpp"))
    sources = sorted([*units, *HERE.rglob("*.h"), *headers])
    digest = hashlib.sha256(_FLAGS.encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()
    library = folder / f"{digest[:16]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor() as pool:
            objects = pool.map(lambda unit: _compile(Path(scratch, unit.stem), "-c", unit), units)
            # It has an exit handler, and so must stay loaded.
            linked = _compile(Path(scratch, "linked"), "-shared", "-Wl,-z,nodelete", *objects)
            linked.replace(library)
    return library


def _compile(output, *arguments):
    compiler = os.environ.get("CXX", "c++").split()
    subprocess.run([*compiler, *_FLAGS.split(), f"-I{CSRC}", *arguments, "-o", output], check=True)
    return output


def load(library):
    """Set `native` and `controls`, with every control at its default."""
    global native, controls
    native = ctypes.CDLL(str(library))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(native, name)
        function.restype, function.argtypes = result, arguments
    controls = Controls.in_dll(native, "controls")
    for name, value in _DEFAULTS.items():
        setattr(controls, name, value)
