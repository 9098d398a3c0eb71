"""hvd's calls of MPI, as a preloaded library sees them and makes them fail."""

import subprocess

import pytest

pytestmark = pytest.mark.mpi

# As a profiler does, it wraps each function and calls the PMPI_ one.
SOURCE = """
#define _GNU_SOURCE
#include <dlfcn.h>
int failing, calls;
void* library;
#define WRAP(name, fails) \\
  int MPI_##name(long a, long b, long c, long d, long e, long f, long g) { \\
    int (*wrapped)(long, long, long, long, long, long, long) = dlsym(library, "PMPI_" #name); \\
    ++calls; \\
    return fails ? 15 : wrapped(a, b, c, d, e, f, g); \\
  }
WRAP(Isend, failing & 1) WRAP(Iprobe, failing & 2) WRAP(Test, failing & 4) WRAP(Improbe, 1)
"""

START = """
        import ctypes, os, sys, time, numpy, mpi4py
        mpi4py.rc.initialize = mpi4py.rc.finalize = False
        from mpi4py import MPI
        import hvd
        shim = ctypes.CDLL(os.environ["LD_PRELOAD"])
        ctypes.c_void_p.in_dll(shim, "library").value = ctypes.CDLL(MPI.__file__)._handle
        failing, calls = (ctypes.c_int.in_dll(shim, name) for name in ("failing", "calls"))
        hvd.init()
"""


@pytest.fixture(scope="module")
def preloaded(tmp_path_factory):
    path = tmp_path_factory.mktemp("shim") / "shim.so"
    build = ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-", "-ldl"]
    subprocess.run(build, input=SOURCE, text=True, check=True)
    return {"LD_PRELOAD": path, "HVD_ALGORITHM": "ring"}


def test_a_profiler_sees_the_calls_and_none_is_a_matched_probe(launch, preloaded):
    source = f"""{START}
        before = calls.value
        time.sleep(hvd.rank() / 10)
        assert hvd.allreduce(numpy.ones(9999), op=hvd.Sum)[-1] == 3
        assert calls.value > before
        """
    result = launch(3, source, env=preloaded)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("failing", "ending"),
    [(7, "pass"), (2, "hvd.shutdown()"), (1, "hvd.shutdown(); hvd.init()"), (4, "MPI.Finalize()")],
)
def test_a_failure_of_mpi_ends_the_job_with_a_message(launch, preloaded, failing, ending):
    source = f"""{START}
        hvd.barrier()
        if hvd.rank() == 0:
            failing.value = {failing}
            try:
                hvd.allreduce(1)
            except hvd.exceptions.PeerLostError:
                print("caught", flush=True)
            {ending}
        else:
            time.sleep(3600)
        """
    result = launch(2, source, env=preloaded)
    assert result.returncode == 1
    assert result.stdout.startswith("caught\n")
    assert "This rank is cut off from the others" in result.stderr
