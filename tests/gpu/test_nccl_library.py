"""The real NCCL, as far as it goes without a GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.simulator.runtime import CSRC

API = Path("backends/nccl/api.h")


@pytest.fixture(scope="module")
def nccl_package():
    """The folder of NVIDIA's wheel, with `include` and `lib`."""
    for folder in (Path(entry, "nvidia", "nccl") for entry in sys.path):
        if (folder / "include" / "nccl.h").exists():
            return folder
    pytest.skip("the nvidia.nccl package is not installed")


@pytest.fixture(scope="module")
def cuda_headers():
    """As flags. Only nvcc knows where they are, since the one on the PATH may be a wrapper."""
    if not shutil.which("nvcc"):
        pytest.skip("nccl.h needs CUDA's headers, and there is no nvcc on the PATH")
    command = ["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull]
    plan = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return sorted(set(re.findall(r'"(-I[^"]+)"', plan)))


@pytest.fixture
def check_header(nccl_package, cuda_headers):
    """Compiles nccl_header.cpp with the api.h under a folder."""

    def run(sources):
        command = [
            *os.environ.get("CXX", "c++").split(),
            *["-std=c++20", "-fsyntax-only", "-Werror=switch"],
            *[f"-I{sources}", f"-I{nccl_package / 'include'}", *cuda_headers],
            Path(__file__).with_name("nccl_header.cpp"),
        ]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return run


def test_our_declarations_agree_with_nvidias_header(check_header):
    result = check_header(CSRC)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("struct Api {", "struct Api { Result (*CommDestroy)(Comm*);", "is not checked"),
        ("Type, RedOp, int root", "RedOp, Type, int root", "checked_member"),
        ("kMax, kMin", "kMin, kMax", "ncclMax"),
        ("kBFloat16,", "kBFloat16, kFloat8,", "kFloat8"),
    ],
    ids=["new function", "parameters", "values", "new value"],
)
def test_a_declaration_that_is_wrong_or_unchecked_fails(
    check_header, tmp_path, right, wrong, complaint
):
    (tmp_path / API).parent.mkdir(parents=True)
    (tmp_path / API).write_text((CSRC / API).read_text().replace(right, wrong))
    result = check_header(tmp_path)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_the_copy_in_pythons_packages_is_found_and_then_one_that_is_loaded(launch, nccl_package):
    source = """
        import sys, hvd
        from hvd._runtime import nccl

        def version():
            return nccl.places(hvd._common.read_settings()).version()

        first = version()
        sys.path.clear()
        print(first, version())
        """
    header = (nccl_package / "include" / "nccl.h").read_text()
    version = re.search(r"#define NCCL_VERSION_CODE (\d+)", header)[1]
    assert launch(None, source).stdout.split() == [version, version]


def test_a_failed_init_raises_on_all_ranks_with_nccls_reason(launch, nccl_package, simulator):
    source = """
        import pathlib, sys, numpy as np, hvd
        from tests.gpu.backends import Backend

        def body(gpu):  # the real library, which cannot see the simulated GPU
            try:
                hvd.allreduce(gpu.cupy.array(np.ones(3)))
            except hvd.HorovodInternalError as error:
                print(f"{error}\\n", end="")  # one write, or the ranks may share a line
            hvd.shutdown()
            hvd.init()
            assert hvd.allreduce(1, op=hvd.Sum) == 2

        hvd.init()
        Backend(pathlib.Path(sys.argv[1])).run(body)
        """
    env = {"HVD_GPU": "nccl", "NCCL_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = launch(2, source, simulator, env=env)
    assert result.returncode == 0
    assert (
        len(re.findall(r"NCCL failed in nccl\w+: unhandled cuda error.*: \w", result.stdout)) == 2
    )
