"""--check-build: Horovod's table of what is available, then what was found and what to mend."""

import importlib.metadata
import sys
import textwrap
from collections.abc import Iterator

from hvd import _compat, _core, _runtime
from hvd._common import settings
from hvd._compat import API_VERSION, find_conflict
from hvd.launch._mpi import installation

_FRAMEWORKS = {"TensorFlow": "tensorflow", "PyTorch": "torch", "MXNet": "mxnet"}


def report() -> str:
    """The whole text. Starts no MPI and imports no framework."""
    found, problems = _examine_mpi()
    has_mpi = "Launcher" in found
    has_nccl = False
    try:
        found["Vector path"] = _describe_vector_path(settings.read_settings().vector_path)
        has_nccl = bool(_runtime.nccl_built())
    except ValueError as error:
        problems.append(str(error))
    found["CUDA"] = "kernels built" if _runtime.cuda_built() else "no kernels in this build"
    found["NCCL"] = "will carry GPU tensors" if has_nccl else "not in use; see HVD_GPU"
    found.update(_describe_frameworks())
    if conflict := find_conflict():
        problems.append(conflict)

    frameworks = {name: _compat.extension_available(module) for name, module in _FRAMEWORKS.items()}
    # What Horovod does with Gloo, hvd does with its own TCP transport.
    operations = {"NCCL": has_nccl, "DDL": False, "CCL": False, "MPI": has_mpi, "Gloo": True}
    sections = {
        "Available Frameworks": _boxes(frameworks),
        "Available Controllers": _boxes({"MPI": has_mpi, "Gloo": True}),
        "Available Tensor Operations": _boxes(operations),
        f"Found by hvd {_core.__version__}": [f"{k + ':':<13}{v}" for k, v in found.items()],
        "To mend": problems or ["nothing"],
    }
    parts = [
        f"{title}:\n" + textwrap.indent("\n".join(lines), "    ")
        for title, lines in sections.items()
    ]
    return "\n\n".join([f"Horovod v{API_VERSION}:", *parts])


def _boxes(items: dict[str, bool]) -> list[str]:
    return [f"[{'X' if present else ' '}] {name}" for name, present in items.items()]


def _examine_mpi() -> tuple[dict[str, str], list[str]]:
    found = {"Python": f"{sys.version.split()[0]} ({sys.executable})"}
    try:
        library = installation.find_library(sys.executable)
    except RuntimeError:
        found["MPI"] = "none, so jobs run over TCP; for why, try `horovodrun --mpi -np 1 true`"
        return found, []
    found["MPI"] = str(library)
    try:
        found["Launcher"] = str(installation.find_launcher(library).launcher)
    except RuntimeError as error:
        return found, [str(error)]
    return found, []


def _describe_vector_path(setting: str) -> str:
    paths = _core.vector_paths()
    return f"{paths[0] if setting == 'auto' else setting} (this CPU has {', '.join(paths)})"


def _describe_frameworks() -> Iterator[tuple[str, str]]:
    distributions = importlib.metadata.packages_distributions()
    for name, module in _FRAMEWORKS.items():
        if not _compat.has_front_end(module):
            yield name, "not supported yet"
        elif not _compat.extension_available(module):
            yield name, f"not installed; `pip install {module}` is all that it takes"
        else:
            versions = map(importlib.metadata.version, distributions.get(module, ()))
            yield name, next(versions, "installed")
