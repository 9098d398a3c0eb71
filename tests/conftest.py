import compileall
import runpy
import signal
import sys
import textwrap

import pytest

import horovod
import hvd
from hvd._bootstrap import Table, serving
from tests.harness import mpi, spawn
from tests.harness.job import Job, close_all
from tests.harness.keras_jobs import mode, on, setup

__all__ = ["mode", "on", "setup"]

# A background job ignores SIGINT and SIGQUIT, and nohup SIGHUP. The tests' jobs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)  # still ignored here, but not inherited


def pytest_sessionstart():
    runpy.run_path(mpi.SITE / "sitecustomize.py")
    # Spare hundreds of ranks from compiling an editable install, if they may not cache it.
    for package in (hvd, horovod):
        compileall.compile_dir(package.__path__[0], quiet=2)


def pytest_generate_tests(metafunc):
    """The suites of collectives and of faults run over both transports."""
    if "transport" in metafunc.fixturenames:
        is_twice = metafunc.definition.path.parent.name in ("collectives", "runtime")
        if is_twice and not metafunc.definition.get_closest_marker("mpi"):
            metafunc.parametrize("transport", ["mpi", "tcp"], indirect=True)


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
def transport(request):
    return getattr(request, "param", "mpi")


@pytest.fixture(scope="session")
def jobs():
    """The running jobs, by size."""
    running = {}
    yield running
    close_all(running.values())


@pytest.fixture(scope="session")
def store():
    with serving(Table().answer, [], 60) as invitation:
        yield invitation


@pytest.fixture(scope="session")
def on_ranks(jobs, store, transport):
    """`on_ranks(size, function, *args)` calls `function` on each rank and returns the results.

    hvd is initialised there, under the settings in `env`. `hosts` names each rank's host. Tests
    share one job of each size, so a function must leave nothing pending; if it leaves a process set
    or calls `shutdown` on every rank, the next one starts afresh. Over TCP the processes are the
    same, and have MPI for the test's own use.
    """

    def run(size, function, *args, env=None, hosts=None, timeout=180, transport=transport):
        envs = [{name: str(value) for name, value in (env or {}).items()} for _ in range(size)]
        for rank, host in enumerate(hosts or ()):
            envs[rank]["HVD_HOST"] = str(host)
        for rank in range(size if transport == "tcp" else 0):
            envs[rank] |= spawn.place(store, rank, size)
        if size not in jobs:
            jobs[size] = Job(size)
        try:
            return jobs[size].call(function, args, envs, timeout)
        except BaseException:
            jobs.pop(size).kill()
            raise

    return run


@pytest.fixture
def launch(tmp_path, transport):
    """`launch(size, source)` runs a script as a job of its own and returns the CompletedProcess."""

    def run(size, source, *args, env=None, timeout=120):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        command = [*mpi.python_on(size, transport), str(script), *map(str, args)]
        result = mpi.run(command, env, timeout, cwd=tmp_path)
        sys.stderr.write(result.stdout + result.stderr)
        return result

    return run
