import compileall
import runpy
import signal
import sys
import textwrap

import pytest

import horovod
import hvd
from tests.harness import mpi
from tests.harness.job import Job, close_all
from tests.harness.keras_jobs import mode, on, setup

__all__ = ["mode", "on", "setup"]

# A shell starts a background command with Ctrl-C ignored, which the jobs here would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart():
    runpy.run_path(mpi.SITE / "sitecustomize.py")
    # Spare hundreds of ranks from compiling an editable install, if they may not cache it.
    for package in (hvd, horovod):
        compileall.compile_dir(package.__path__[0], quiet=2)


@pytest.hookimpl(tryfirst=True)  # before `-m` and xdist read the markers
def pytest_collection_modifyitems(items):
    for item in items:
        if {"launch", "horovodrun"} & set(item.fixturenames):
            item.add_marker("own_job")
        if item.path.is_relative_to(mpi.ROOT / "tests" / "unit"):
            item.add_marker("quick")
        # Tests that share jobs go to one worker, or each worker would start those jobs.
        for fixture in {"on_ranks", "on"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(fixture))


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(size, function, *args)` calls `function` on each rank and returns the results.

    hvd is initialised there, under the settings in `env`. `hosts` names each rank's host. Tests
    share one job of each size, so a function must leave nothing pending; if it leaves a process set
    or calls `shutdown` on every rank, the next one starts afresh.
    """
    jobs = {}

    def run(size, function, *args, env=None, hosts=None, timeout=180):
        envs = [{name: str(value) for name, value in (env or {}).items()} for _ in range(size)]
        for rank, host in enumerate(hosts or ()):
            envs[rank]["HVD_HOST"] = str(host)
        if size not in jobs:
            jobs[size] = Job(size)
        try:
            return jobs[size].call(function, args, envs, timeout)
        except BaseException:
            jobs.pop(size).kill()
            raise

    yield run
    close_all(jobs.values())


@pytest.fixture
def launch(tmp_path):
    """`launch(size, source)` runs a script as a job of its own and returns the CompletedProcess."""

    def run(size, source, *args, env=None, timeout=120):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        command = [*mpi.python_on(size), str(script), *map(str, args)]
        result = mpi.run(command, env, timeout, cwd=tmp_path)
        sys.stderr.write(result.stdout + result.stderr)
        return result

    return run
