"""Starting and ending MPI jobs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

# It holds `tests` and no `hvd`, so on PYTHONPATH it leaves an installed hvd the one tested.
ROOT = Path(__file__).parents[2]
SITE = Path(__file__).with_name("site")

# Far beyond any launch's time limit, so a job that ends did not wait for this.
FOREVER = "__import__('time').sleep(3600)"


def environment(extra=None):
    """The environment of a test's job, free of the developer's own hvd settings."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HVD_", "HOROVOD_"))}
    env |= {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", "")]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), str(SITE), env.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
        # Open MPI needs leave to run as root, and with more ranks than cores.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        # Otherwise a rank that waits in MPICH spins, on a core that the rank it waits for needs.
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    }
    return env | {name: str(value) for name, value in (extra or {}).items()}


def python_on(size, transport="mpi"):
    """The command that starts `size` interpreters; with None, one without a launcher."""
    if size is None:
        return [sys.executable]
    if transport == "tcp":
        return [sys.executable, "-m", "tests.harness.spawn", str(size), sys.executable]
    return [shutil.which("mpiexec", path=environment()["PATH"]), "-n", str(size), sys.executable]


def end(process):
    """Stop a launcher, giving it the chance to take its ranks along."""
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def run(command, env=None, timeout=120, cwd=None):
    """Run a command to its end, or fail the test at the time limit. Returns a CompletedProcess."""
    with subprocess.Popen(
        command,
        env=environment(env),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as expired:
            end(process)
            output = (expired.stdout or b"") + (expired.stderr or b"")
            raise AssertionError(
                f"{command} ran for over {timeout} s:\n{output.decode(errors='replace')}"
            ) from None
    return subprocess.CompletedProcess(command, process.returncode, out, err)
