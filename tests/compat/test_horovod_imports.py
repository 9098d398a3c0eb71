"""What importing parts of the `horovod` package loads."""

import sys
from unittest import mock

import pytest

from tests.harness import mpi


@pytest.mark.own_job
def test_importing_horovod_loads_nothing_and_run_starts_no_mpi():
    source = """if True:
        import sys, horovod
        assert not {"hvd", "numpy"} & set(sys.modules)
        assert callable(horovod.run)
        assert not {"mpi4py.MPI", "torch"} & set(sys.modules)
    """
    result = mpi.run([sys.executable, "-c", source])
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("front_end", ["torch", "tensorflow", "keras"])
def test_a_front_end_brings_the_common_modules_as_attributes(on, front_end):
    def run():
        hvd = __import__(f"hvd.{front_end}")  # first, so that the framework stays loaded
        with mock.patch.dict(sys.modules):
            for name in [name for name in sys.modules if name.split(".")[0] == "horovod"]:
                del sys.modules[name]
            horovod = __import__(f"horovod.{front_end}")
            assert horovod.common.exceptions.HorovodInternalError is hvd.HorovodInternalError
            assert horovod.common.elastic.ObjectState is hvd.elastic.ObjectState
            assert horovod.common.basics.ProcessSet is horovod.common.process_sets.ProcessSet
            assert horovod.common.util.mpi_built()
            assert horovod.runner.run is horovod.run

    on("keras3-torch" if front_end == "torch" else "tensorflow", 1, run)
