"""The framework-independent parts of the `horovod` package."""

import importlib
import os
import re
import sys
from pathlib import Path

import pytest

import horovod
import horovod.runner
import hvd
from horovod.common import basics, process_sets, util
from horovod.runner import launch
from horovod.runner.common.util.env import get_env_rank_and_size
from horovod.runner.util.threads import in_thread


def test_run_is_a_function_and_no_package():
    with pytest.raises(ImportError):
        importlib.import_module("horovod.run.runner")
    assert horovod.run is horovod.runner.run
    assert not hasattr(horovod, "walk")


def test_absent_integrations_say_so():
    with pytest.raises(ImportError, match=r"horovod\.mxnet is not provided yet"):
        importlib.import_module("horovod.mxnet")


@pytest.mark.parametrize("package", ["horovod", "hvd"])
@pytest.mark.parametrize(("extra", "library"), [("ray", "ray"), ("spark", "pyspark")])
def test_an_executor_without_its_engine_names_the_extra(monkeypatch, package, extra, library):
    for name in list(sys.modules):
        if name.startswith((f"horovod.{extra}", f"hvd.{extra}")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"needs {library}.*\.\[{extra}\]"):
        importlib.import_module(f"{package}.{extra}")


def test_one_version_everywhere(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["horovodrun", "--version"])
    launch.run_commandline()
    assert capsys.readouterr().out == f"{horovod.__version__}\n" == "0.28.1\n"
    stand_in = (Path(__file__).parents[2] / "packaging/horovod/pyproject.toml").read_text()
    assert re.search(r'\nversion = "(.*)\+hvd"', stand_in)[1] == horovod.__version__


def test_common_modules_share_hvds_objects():
    assert process_sets.global_process_set is hvd.global_process_set
    assert process_sets.add_process_set is hvd.add_process_set
    assert basics.HorovodBasics(__file__, "mpi_lib_v2").rank is hvd.rank


def test_probes_need_no_init():
    assert util.mpi_built(verbose=True) and util.gloo_built()
    assert not any(probe() for probe in (util.ddl_built, util.ccl_built))
    assert util.extension_available("torch") == bool(importlib.util.find_spec("torch"))
    assert not any(map(util.extension_available, ["mxnet", "numpy", "launch"]))
    assert not util.gpu_available("mxnet")


def test_env_restores_what_it_changed(monkeypatch):
    monkeypatch.setenv("KEPT", "1")
    monkeypatch.setenv("CHANGED", "1")
    with pytest.raises(KeyError), util.env(KEPT=None, CHANGED="2", ADDED="3"):
        inside = [os.environ.get(name) for name in ("KEPT", "CHANGED", "ADDED")]
        raise KeyError
    assert inside == ["1", "2", "3"]
    assert [os.environ.get(name) for name in ("KEPT", "CHANGED", "ADDED")] == ["1", "1", None]


def test_small_helpers_answer_as_horovods_do():
    assert util.split_list([1, 2, 3, 4, 5], 3) == [[1, 2], [3, 4], [5]]
    assert util.split_list((1,), 3) == [(1,), (), ()]
    assert [n for n in range(-2, 9) if util.num_rank_is_power_2(n)] == [1, 2, 4, 8]
    assert [util.is_iterable(x) for x in ("a", 1, [])] == [True, False, True]
    versions = ["2.1.0+cpu", "2.1.0rc1", "2.1", "2.10.0", "2.0.9"]
    newer = [v for v in versions if util.is_version_greater_equal_than(v, "2.1.0")]
    assert newer == ["2.1.0+cpu", "2.1", "2.10.0"]
    for wrong in [("2.1", "2.1"), (2, "2.1.0"), ("abc", "2.1.0")]:
        with pytest.raises(ValueError, match=str(wrong[0])):
            util.is_version_greater_equal_than(*wrong)


def test_rank_and_size_before_init(monkeypatch):
    assert get_env_rank_and_size() == (0, 1)
    for rank, prefix in enumerate(["PMI", "OMPI_COMM_WORLD", "HOROVOD"]):
        monkeypatch.setenv(f"{prefix}_RANK", str(rank))
        monkeypatch.setenv(f"{prefix}_SIZE", "4")
        assert get_env_rank_and_size() == (rank, 4)


@pytest.mark.filterwarnings("error")
def test_in_thread():
    seen = []
    thread = in_thread(seen.append, args=(1,), name="mine")
    thread.join()
    assert (seen, thread.name, thread.daemon) == ([1], "mine", True)
    in_thread(lambda: 1 / 0, silent=True).join()
