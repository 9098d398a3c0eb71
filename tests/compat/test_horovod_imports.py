"""What importing parts of the `horovod` package loads, in a fresh interpreter."""

import sys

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


@pytest.mark.own_job
def test_a_front_end_brings_the_common_modules_as_attributes():
    """`horovod` is forgotten between front ends, while the frameworks, which are slow, stay."""
    source = """if True:
        import sys
        for front_end in ("torch", "tensorflow", "keras"):
            print(front_end, file=sys.stderr)
            for name in [name for name in sys.modules if name.split(".")[0] == "horovod"]:
                del sys.modules[name]
            horovod, hvd = __import__(f"horovod.{front_end}"), __import__("hvd")
            assert horovod.common.exceptions.HorovodInternalError is hvd.HorovodInternalError
            assert horovod.common.elastic.ObjectState is hvd.elastic.ObjectState
            assert horovod.common.basics.ProcessSet is horovod.common.process_sets.ProcessSet
            assert horovod.common.util.mpi_built()
            assert horovod.runner.run is horovod.run
    """
    result = mpi.run([sys.executable, "-c", source])
    assert result.returncode == 0, result.stderr
