import pytest

from tests.harness.launcher import fake_ssh, horovodrun, plain_environment

__all__ = ["fake_ssh", "horovodrun", "plain_environment"]


@pytest.fixture
def no_mpi(monkeypatch):
    """Jobs then run over TCP."""
    monkeypatch.setenv("MPI4PY_LIBMPI", "/absent/libmpi.so")


@pytest.fixture(params=["mpi", "tcp"])
def either(request):
    """Runs a test on each transport, and gives the flag that an elastic job needs for it."""
    if request.param == "tcp":
        request.getfixturevalue("no_mpi")
    return "--mpi" if request.param == "mpi" else "--gloo"
