"""horovod.spark.run, on a local context with three slots."""

import contextlib
import importlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import hvd
from tests.executors.island import Island, eventually, have_ended, listening_addresses
from tests.harness.docs import examples

pyspark = pytest.importorskip("pyspark")

import horovod.spark  # noqa: E402

pytestmark = pytest.mark.xdist_group("spark")


@pytest.fixture(scope="module")
def on_spark():
    def start():
        os.mkdir("events")
        settings = {
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.eventLog.enabled": "true",
            "spark.eventLog.compress": "false",
            "spark.eventLog.dir": os.path.abspath("events"),
        }
        pyspark.SparkContext("local[3]", conf=pyspark.SparkConf().setAll(settings.items()))

    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        pytest.skip("Spark needs Java")
    env = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable, "UNWANTED": 1}
    env["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1"  # optimising costs more than it saves here
    with contextlib.closing(Island(env)) as island:
        island(start)
        yield island


def context():
    return pyspark.SparkContext.getOrCreate()


def is_idle():
    ranks = [
        p
        for p in psutil.process_iter(["cmdline"])
        if "hvd.launch._task" in (p.info["cmdline"] or ())
    ]
    return not ranks and not context().statusTracker().getActiveJobsIds()


def test_results_environment_and_output(on_spark):
    def work(base, step):
        import shipped

        hvd.init()
        facts = "rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"
        place = [getattr(hvd, fact)() for fact in facts]
        assert place == [int(os.environ[f"HOROVOD_{fact.upper()}"]) for fact in facts]
        assert {address for address, _ in listening_addresses()} == {"127.0.0.1"}
        print("whole\nunfinished", shipped.NAME, end="")
        print("caf\xe9", file=sys.stderr)
        total = hvd.allreduce(base + step * hvd.rank(), op=hvd.Sum)
        child = subprocess.Popen(["sleep", "3600"]).pid
        return place, total, horovod.spark.task.get_available_devices(), dict(os.environ), child

    def run():
        os.mkdir("library")
        Path("library/shipped.py").write_text("NAME = 'line'")
        context().addPyFile("library/shipped.py")
        context().setJobGroup("mine", "mine")
        out, err = io.StringIO(), io.StringIO()
        env = {"MINE": "1", "UNWANTED": None, "HVD_WORKER": "8"}
        results = horovod.spark.run(
            work, (10,), {"step": 1}, env=env, stdout=out, stderr=err, nics={"lo"}
        )
        places, totals, gpus, envs, children = zip(*results, strict=True)
        assert list(places) == [[rank, 3, rank, 3, 0, 1] for rank in range(3)]
        assert (totals, gpus) == ((33,) * 3, ([],) * 3)
        names = "MINE", "UNWANTED", "HOROVOD_GLOO_IFACE"
        assert [envs[2].get(name) for name in names] == ["1", None, "lo"]
        assert sorted(out.getvalue().splitlines()) == [
            f"[{rank}]<stdout>:{text}" for rank in range(3) for text in ("unfinished line", "whole")
        ]
        assert sorted(err.getvalue().splitlines()) == [f"[{r}]<stderr>:caf\xe9" for r in range(3)]
        assert have_ended(children) and eventually(is_idle)
        assert context().getLocalProperty("spark.jobGroup.id") == "mine"

        secret, addresses, _ = json.loads(envs[0]["HVD_STORE"])
        assert [address[0] for address in addresses] == ["\0"]

        def events():
            return b"".join(p.read_bytes() for p in Path("events").rglob("*") if p.is_file())

        assert eventually(lambda: b"SparkListenerJobEnd" in events())
        assert secret.encode() not in events()

    on_spark(run)


def raise_before_init():
    if os.environ["HOROVOD_RANK"] == "1":
        raise KeyError("mine")
    hvd.init()


def raise_after_the_others():
    hvd.init()
    if hvd.rank() == 1:
        hvd.shutdown()
        time.sleep(0.5)
        raise KeyError("mine")
    hvd.barrier()


def end_with(end):
    hvd.init()
    if hvd.rank() == 1:
        end()
    hvd.barrier()


@pytest.mark.parametrize(
    ("fn", "end", "text"),
    [
        (raise_before_init, None, r"exit code 1\..*in raise_before_init.*KeyError: 'mine'$"),
        (raise_after_the_others, None, r"exit code 1\..*KeyError: 'mine'$"),
        (end_with, lambda: os.kill(os.getpid(), signal.SIGKILL), r"exit code 137 \(Killed\)\.$"),
        (end_with, lambda: os._exit(0), "exited without a result"),
    ],
    ids=["before init", "after the others", "killed", "exit 0"],
)
def test_the_cause_of_a_failure_reaches_the_driver(on_spark, fn, end, text):
    def run():
        with pytest.raises(RuntimeError, match=f"(?s)^run: rank 1 on localhost .*{text}"):
            horovod.spark.run(fn, [end] if end else [], num_proc=2)
        assert eventually(is_idle)

    on_spark(run)


def test_a_rank_and_its_children_end_with_their_task(on_spark):
    def work():
        Path("child").write_text(str(subprocess.Popen(["sleep", "3600"]).pid))
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(3600)

    def run():
        with pytest.raises(RuntimeError, match="the Spark job failed"):
            horovod.spark.run(work, num_proc=1)
        assert have_ended([int(Path("child").read_text())]) and eventually(is_idle)

    on_spark(run)


def test_an_interrupted_driver_ends_the_ranks(on_spark):
    class Interrupting(io.StringIO):
        def write(self, text):
            raise KeyboardInterrupt(text)

    def work():
        print("started")
        time.sleep(3600)

    def run():
        with pytest.raises(KeyboardInterrupt) as caught:
            horovod.spark.run(
                work, num_proc=1, stdout=Interrupting(), prefix_output_with_timestamp=True
            )
        assert re.fullmatch(r"\w{3} \w{3} .* \d{4}\[0\]<stdout>:started\n", str(caught.value))
        assert eventually(is_idle)

    on_spark(run)


def test_too_few_slots_and_busy_ones(on_spark):
    def hold(_):
        Path("holding").touch()
        eventually(Path("released").exists)

    def run():
        with pytest.raises(Exception, match=r"^Timed out waiting for .*num_proc=4.* has 3"):
            horovod.spark.run(print, num_proc=4, start_timeout=0.1)
        other = threading.Thread(target=context().parallelize([0], 1).foreach, args=[hold])
        other.start()
        assert eventually(Path("holding").exists)
        with pytest.raises(Exception, match=r"^Timed out waiting for .*num_proc=3.* 0 have"):
            horovod.spark.run(print, start_timeout=0.1)
        Path("released").touch()
        other.join()
        assert eventually(is_idle)

    on_spark(run)


def test_another_executable(on_spark):
    def run():
        python = Path("python").absolute()
        python.write_text(f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"')
        python.chmod(0o755)
        with pytest.warns(UserWarning, match="use_mpi"):
            options = {"num_proc": 1, "executable": str(python), "use_mpi": True}
            assert horovod.spark.run(os.getenv, ["WRAPPED"], **options) == ["yes"]
        with pytest.raises(RuntimeError, match="/no/python"):
            horovod.spark.run(print, num_proc=1, executable="/no/python")

    on_spark(run)


def test_the_manuals_example(on_spark):
    def run(source):
        exec(source, names := {"__name__": "__main__"})
        return names["results"]

    assert on_spark(run, examples("ray-and-spark")[1]) == [10.5, 10.5]


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({}, Exception, "no active SparkContext"),
        ({"fn": 3}, TypeError, "fn is 3"),
        ({"use_mpi": True, "use_gloo": True}, ValueError, "Keep one"),
        ({"start_timeout": 0}, ValueError, "start_timeout is 0"),
    ],
)
def test_bad_arguments(options, kind, text):
    with pytest.raises(kind, match=text):
        horovod.spark.run(**{"fn": print} | options)


def test_the_start_timeout_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("HOROVOD_SPARK_START_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="HOROVOD_SPARK_START_TIMEOUT is 'soon'"):
        horovod.spark.run(print)


def test_what_is_left_out_says_so():
    with pytest.raises(NotImplementedError, match="run_elastic is not provided yet"):
        horovod.spark.run_elastic(print, num_proc=2)
    for name in "keras", "torch", "lightning", "common":
        with pytest.raises(ImportError, match=f"horovod.spark.{name} is not provided yet"):
            importlib.import_module(f"horovod.spark.{name}")
