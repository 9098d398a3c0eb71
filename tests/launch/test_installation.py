"""Finding the right launcher, refusing the wrong one, and --check-build."""

import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest

from horovod.runner import mpi_run
from hvd import _core
from hvd.launch import cli
from hvd.launch._mpi.installation import Library, find, find_launcher
from tests.harness import mpi

BANNERS = {
    "Open MPI 4": "mpiexec (OpenRTE) 4.1.4",
    "Open MPI 5": "mpiexec (Open MPI) 5.0.11",
    "MPICH 5": "HYDRA build details:",
    "Intel MPI 2021": "Intel(R) MPI Library for Linux* OS, Version 2021.19.2",
}


def launcher(path, flavour):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{BANNERS[flavour]}'\n")
    path.chmod(0o755)
    return path


def library(flavour, folder="lib"):
    vendor, _, major = flavour.rpartition(" ")
    return Library(vendor, (int(major), 0), Path("a/b/c/usr", folder, "libmpi.so").absolute())


@pytest.mark.parametrize("flavour", BANNERS)
def test_only_the_librarys_own_launcher_is_taken(flavour):
    found = {name: launcher(f"{name}/mpiexec", name) for name in BANNERS}
    everywhere = {"PATH": ":".join(BANNERS)}
    assert find_launcher(library(flavour), everywhere).launcher == found[flavour]
    found[flavour].unlink()
    with pytest.raises(RuntimeError, match="Put this MPI's mpiexec on PATH") as error:
        find_launcher(library(flavour), everywhere)
    assert str(error.value).count("does not fit") == 3


def test_the_launcher_beside_the_library_comes_first():
    launcher("elsewhere/mpiexec", "Open MPI 4")
    launcher("a/b/c/usr/bin/mpiexec", "MPICH 5")
    own = launcher("a/b/c/usr/bin/mpiexec.openmpi", "Open MPI 4")
    debian = library("Open MPI 4", "lib/x86_64-linux-gnu")
    assert find_launcher(debian, {"PATH": "elsewhere"}).launcher == own


@pytest.mark.parametrize(
    ("variable", "mend"),
    [("OMPI_COMM_WORLD_SIZE", "horovodrun"), ("SLURM_STEP_NUM_TASKS", "srun --mpi=pmix")],
)
def test_init_refuses_to_train_alone_under_another_launcher(launch, variable, mend):
    result = launch(None, "import hvd; hvd.init(); print('training')", env={variable: 2})
    assert (result.returncode, result.stdout) == (1, "")
    assert re.search(f"started 2 ranks .{variable}.* {mend}", result.stderr)


def test_exactly_one_mpi_is_in_use():
    assert mpi_run.mpi_available()
    kinds = [mpi_run.is_open_mpi, mpi_run.is_mpich, mpi_run.is_intel_mpi, mpi_run.is_spectrum_mpi]
    assert sum(kind() for kind in kinds) == 1
    assert not mpi_run.mpi_available(os.environ | {"MPI4PY_LIBMPI": "/absent"})


def test_check_build(capsys):
    cli.main(["--check-build"])
    text = capsys.readouterr().out
    installation = find(sys.executable)
    assert text.startswith("Horovod v0.28.1:\n\nAvailable Frameworks:\n")
    assert "Available Controllers:\n    [X] MPI\n    [X] Gloo\n" in text
    assert ("[X] PyTorch" in text) == bool(importlib.util.find_spec("torch"))
    assert "[ ] MXNet" in text
    assert str(installation.library.path) in text
    assert str(installation.launcher) in text
    assert f"Vector path: {_core.vector_paths()[0]}" in text
    assert text.endswith("To mend:\n    nothing\n")


def test_a_missing_mpi_is_a_fault_only_where_it_is_asked_for(capsys, monkeypatch, no_mpi):
    monkeypatch.setenv("HVD_ALGORITHM", "fastest")
    cli.main(["-cb"])
    with pytest.raises(SystemExit, match="1"):
        cli.main(["-np", "2", "--mpi", "true"])
    doctor, launch = capsys.readouterr()
    assert "[ ] MPI" in doctor
    assert re.search("To mend:\n.*HVD_ALGORITHM='fastest' is not valid.*\n$", doctor)
    assert re.search("(?s)pip install mpich.*/absent/libmpi.so.*--gloo", launch)


@pytest.mark.own_job
def test_horovods_own_files_are_reported():
    Path("site/horovod/runner").mkdir(parents=True)
    Path("site/horovod/runner/gloo_run.py").touch()
    source = """if True:
        import horovod
        horovod.__path__.append("site/horovod")
        import horovod.common
        from hvd.launch import cli
        cli.main(["--check-build"])
        cli.main(["-np", "1", "true"])
    """
    result = mpi.run([sys.executable, "-c", source])
    report = "Horovod's own files are in site/horovod.*pip uninstall horovod"
    assert re.search(f"To mend:\n +{report}", result.stdout)
    assert re.search(f"RuntimeWarning: {report}", result.stderr)
    assert re.search(f"horovodrun: {report}", result.stderr)
