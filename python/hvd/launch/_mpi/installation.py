"""Finding the MPI library that mpi4py loads, and the launcher that belongs to it."""

import enum
import json
import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# Both questions take a fraction of a second, but far longer from a cold network file system.
_ANSWER_SECONDS = 120

# It runs in the ranks' interpreter, which need not be ours, and leaves MPI uninitialised.
_PROBE = """
import json, re, sys
sys.path = [entry for entry in sys.path if entry]
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
paths = [line.split(None, 5)[-1].strip() for line in open("/proc/self/maps", errors="replace")]
libraries = [path for path in paths if re.search(r"/libmpi(ch|_ibm)?[.]so[^/]*$", path)]
print(json.dumps([*MPI.get_vendor(), (libraries or [MPI.__file__])[0]]))
"""

# The suffixed names come first: Debian installs several MPIs side by side under them.
_NAMES = ("mpiexec.openmpi", "mpiexec.mpich", "mpiexec.hydra", "mpiexec", "mpirun")


class Family(enum.Enum):
    """A launcher starts only the libraries of its own family."""

    OPEN_MPI = "Open MPI"
    MPICH = "MPICH"  # with its descendants that keep its launcher, such as MVAPICH
    INTEL = "Intel MPI"


@dataclass(frozen=True)
class Library:
    vendor: str
    version: tuple[int, ...]
    path: Path

    @property
    def family(self) -> Family:
        return next((family for family in Family if family.value == self.vendor), Family.MPICH)

    def __str__(self) -> str:
        return f"{self.vendor} {'.'.join(map(str, self.version))} ({self.path})"


@dataclass(frozen=True)
class Installation:
    library: Library
    launcher: Path
    banner: str  # the launcher's answer to --version


def find(python: str, env: Mapping[str, str] | None = None) -> Installation:
    """The MPI that the interpreter `python` would use. A RuntimeError says how to get one."""
    return find_launcher(find_library(python, env), env)


def find_library(python: str, env: Mapping[str, str] | None = None) -> Library:
    succeeded, output = _ask([python, "-c", _PROBE], env)
    if not succeeded:
        causes = re.split(r"^\w+Error: ", output, flags=re.MULTILINE)[-1].strip().splitlines()
        raise RuntimeError(
            f"{python} can load no MPI library. Load your cluster's MPI, or run "
            "`pip install mpich`. The attempt ended with:\n  " + "\n  ".join(causes)
        )
    vendor, version, path = json.loads(re.findall(r'^\[".*"\]$', output, re.MULTILINE)[-1])
    return Library(vendor, tuple(version), Path(path))


def find_launcher(library: Library, env: Mapping[str, str] | None = None) -> Installation:
    """The first launcher that fits `library`: beside it, or else on PATH."""
    refused = ""
    for candidate in _candidates(library, env):
        banner = _ask([str(candidate), "--version"], env)[1]
        if _fits(banner, library):
            return Installation(library, candidate, banner)
        refused += f"\n  {candidate} does not fit: {banner.strip().splitlines()[:1]}"
    raise RuntimeError(
        f"found no launcher for {library}. Another MPI's would start ranks that each work alone. "
        "Put this MPI's mpiexec on PATH, or run `pip install mpich` to get both from one "
        f"package.{refused}"
    )


def open_mpi_setting(mpi: Installation, framework: str, component: str, name: str) -> str | None:
    """A parameter's value, if the environment or one of Open MPI's files sets it."""
    program = str(mpi.launcher.with_name("ompi_info"))
    _, listing = _ask(
        [program, "--parsable", "--level", "9", "--param", framework, component], None
    )
    facts = dict(re.findall(rf":{framework}_{component}_{name}:(value|source):(.*)", listing))
    return None if facts.get("source", "default") == "default" else facts["value"].strip('"')


def _candidates(library: Library, env: Mapping[str, str] | None) -> Iterator[Path]:
    # The library is in lib, lib/x86_64-linux-gnu, lib/release or lib/x86_64-linux-gnu/openmpi/lib.
    beside = [folder / "bin" for folder in library.path.parents[1:5]]
    seen = set()
    for folder in [*beside, *map(Path, os.get_exec_path(env))]:
        for path in (folder / name for name in _NAMES):
            if os.path.isfile(path) and os.access(path, os.X_OK) and path.resolve() not in seen:
                seen.add(path.resolve())
                yield path.absolute()


def _fits(banner: str, library: Library) -> bool:
    if library.family is Family.OPEN_MPI:
        return bool(re.search(rf"\((Open MPI|OpenRTE)\) {library.version[0]}\.|Spectrum", banner))
    return ("Intel(R) MPI" if library.family is Family.INTEL else "HYDRA") in banner


def _ask(command: Sequence[str], env: Mapping[str, str] | None) -> tuple[bool, str]:
    """Whether `command` succeeded, and what it said."""
    try:
        result = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return result.returncode == 0, result.stdout + result.stderr
