"""RayExecutor, on a cluster of two nodes with two CPUs and two imaginary GPUs each."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import hvd
from tests.executors.island import Island, eventually, have_ended, listening_addresses
from tests.harness.docs import examples

ray = pytest.importorskip("ray")

from horovod.ray import ElasticRayExecutor, RayExecutor, ray_logger  # noqa: E402

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def on_ray():
    def start():
        from ray.cluster_utils import Cluster

        ray.test_cluster = cluster = Cluster()
        for _ in range(2):
            cluster.add_node(
                num_cpus=2, num_gpus=2, object_store_memory=80 << 20, include_dashboard=False
            )
        os.environ["RAY_ADDRESS"] = cluster.address
        ray.init()

    with contextlib.closing(Island({"RAY_USAGE_STATS_ENABLED": 0})) as island:
        island(start)
        yield island


def executor(settings=None, **options):
    return RayExecutor(RayExecutor.create_settings(120, **settings or {}), **options)


@contextlib.contextmanager
def started(*args, extra_env_vars=None, **options):
    job = executor(**options)
    job.start(*args, extra_env_vars=extra_env_vars)
    try:
        yield job
    finally:
        job.shutdown()


def all_is_free():
    states = {group["state"] for group in ray.util.placement_group_table().values()}
    return states <= {"REMOVED"} and ray.available_resources().get("CPU") == 4


def place():
    hvd.init()
    facts = "rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"
    found = [getattr(hvd, fact)() for fact in facts]
    assert found == [int(os.environ[f"HOROVOD_{fact.upper()}"]) for fact in facts]
    return found


def test_workers_by_host(on_ray):
    class Model:
        def __init__(self, base, step):
            hvd.init()
            self.total = hvd.allreduce(base + step * hvd.rank(), op=hvd.Sum)

    def run():
        layout = {"num_hosts": 2, "num_workers_per_host": 2, "use_gpu": True}
        extra = {"MINE": 3, "HOROVOD_CONTROLLER": "mine", "HOROVOD_GLOO_IFACE": "lost"}
        settings = {"nics": {"lo"}}
        with started(
            Model, [10], {"step": 1}, settings=settings, extra_env_vars=extra, **layout
        ) as job:
            assert job.run(place) == [[rank, 4, rank % 2, 2, rank // 2, 2] for rank in range(4)]
            assert job.execute(lambda model: model.total + hvd.rank()) == [46, 47, 48, 49]
            assert job.execute_single(lambda model: (hvd.rank(), model.total)) == (0, 46)
            calls = job.run_remote(lambda a, b: a * hvd.rank() + b, [2], {"b": 1})
            assert ray.get(calls) == [1, 3, 5, 7]

            envs, gpus = job.run(lambda: dict(os.environ)), job.run(ray.get_gpu_ids)
            nodes = job.run(lambda: ray.get_runtime_context().get_node_id())
            assert [env["HOROVOD_HOSTNAME"] for env in envs] == nodes
            first, second = (f"{a},{b}" for (a,), (b,) in (gpus[:2], gpus[2:]))
            assert [env["CUDA_VISIBLE_DEVICES"] for env in envs] == [first] * 2 + [second] * 2
            names = [*extra, "NCCL_SOCKET_IFNAME", "HOROVOD_CPU_OPERATIONS"]
            assert [envs[3][name] for name in names] == ["3", "mine", "lo", "lo", "gloo"]

            secret = json.loads(envs[0]["HVD_STORE"])[0].encode()
            logs = [path for path in Path("ray").glob("*/logs/**/*") if path.is_file()]
            assert logs and not [path for path in logs if secret in path.read_bytes()]
        assert eventually(all_is_free)

    on_ray(run)


def test_a_job_on_one_node_from_start_to_start(on_ray):
    def join():
        before = listening_addresses()
        return place(), [address for address, _ in listening_addresses() - before]

    def outside():
        return ray.get(
            ray.remote(num_cpus=0)(lambda: ray.util.get_current_placement_group()).remote()
        )

    def run():
        timeline = Path("timeline.json").absolute()
        with started(num_workers=2, extra_env_vars={"HOROVOD_TIMELINE": timeline}) as job:
            assert job.run(join) == [([rank, 2, rank, 2, 0, 1], ["127.0.0.1"]) for rank in (0, 1)]
            store = job.execute_single(lambda _: json.loads(os.environ["HVD_STORE"])[1])
            assert [address[0] for address in store] == ["\0"]
            assert job.execute(lambda model: model) == [None, None]
            assert job.execute_single(lambda _: outside()) is None
            assert job.run(lambda: hvd.allreduce(1, name="mine", op=hvd.Sum)) == [2, 2]
            pids = job.run(os.getpid) + job.run(lambda: subprocess.Popen(["sleep", "3600"]).pid)
            job.shutdown()
            assert have_ended(pids)
            assert "mine" in str(json.loads(timeline.read_text()))
            with pytest.raises(AttributeError, match="Call start first"):
                job.run(place)
            job.start()
            assert job.run(hvd.is_initialized) == [False, False]

    on_ray(run)


def test_shutdown_completes_the_timeline_and_the_report(on_ray):
    def train(errors):
        if hvd.rank() == 0:
            os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
        else:  # rank 0 has to stay for a rank that leaves after it
            stop = hvd._runtime.worlds.stop
            hvd._runtime.worlds.stop = lambda world: (time.sleep(3), stop(world))
        hvd.allreduce(1, name="last")

    def run():
        timeline, errors = Path("all.json").absolute(), Path("errors").absolute()
        env = {"HOROVOD_TIMELINE": timeline, "HVD_TIMELINE_ALL_RANKS": 1, "HVD_REPORT": 1}
        with started(hvd.init, num_workers=2, extra_env_vars=env) as job:
            job.run(train, [errors])
        assert "allreduce.last" in errors.read_text()
        events = json.loads(timeline.read_text())
        assert len({event["pid"] for event in events if "last" in str(event)}) == 2

    on_ray(run)


def test_the_cause_of_a_failure_reaches_the_driver(on_ray):
    def fail(name, leaves):
        if hvd.rank() == 2:
            if leaves:  # so that the others fail first
                hvd.shutdown()
                time.sleep(0.5)
            raise KeyError(name)
        hvd.allreduce(1, name=name)

    def run():
        with started(hvd.init, num_workers=3) as job:
            with pytest.raises(KeyError, match=r"(?s)\(rank 2\).*in fail.*first") as caught:
                job.run(fail, ["first", False])  # the others still wait
            assert isinstance(caught.value, ray.exceptions.RayTaskError)
            job.run_remote(lambda: hvd.rank() == 2 and hvd.allreduce(1, name="first"))
            with pytest.raises(KeyError, match=r"(?s)\(rank 2\).*second"):
                job.run(fail, ["second", True])

    on_ray(run)


def test_a_killed_worker_is_named_and_a_busy_one_is_ended(on_ray):
    def die():
        if hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(hvd.HorovodInternalError):
            hvd.barrier()
        time.sleep(3600)

    def run():
        with started(hvd.init, num_workers=2) as job:
            pids = job.run(os.getpid)
            with pytest.raises(ray.exceptions.RayActorError, match="rank 1 was lost"):
                job.run(die)
        assert have_ended(pids)

    on_ray(run)


def test_a_start_that_fails_leaves_nothing(on_ray):
    def run():
        with pytest.raises(TimeoutError, match=r"Wanted: 3 x {'CPU': 1}, each on a node.*Free: {"):
            executor({"placement_group_timeout_s": 0.2}, num_hosts=3).start()
        with pytest.raises(ZeroDivisionError, match="rank 0"):
            executor(num_workers=1).start(lambda: 1 / 0)
        assert eventually(all_is_free)

    on_ray(run)


def test_within_a_placement_group(on_ray):
    def trial():
        def group():
            return ray.util.get_current_placement_group().id

        for borrows in True, False:
            with started(num_workers=1, use_current_placement_group=borrows) as job:
                assert (job.run(group) == [group()]) == borrows
        with pytest.raises(TimeoutError, match="of the current placement group"):
            RayExecutor(RayExecutor.create_settings(0.1, None, None, 0.1), num_workers=2).start()
        return ray.util.placement_group_table(ray.util.get_current_placement_group())["state"]

    def run():
        group = ray.util.placement_group([{"CPU": 1}] * 2)
        where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0, True)
        try:
            return ray.get(ray.remote(scheduling_strategy=where)(trial).remote())
        finally:
            ray.util.remove_placement_group(group)

    assert on_ray(run) == "CREATED"


def test_the_manuals_example_and_then_a_killed_driver(on_ray):
    source = examples("ray-and-spark")[0].replace("executor.shutdown()", "")
    source += """if True:
        import os, time
        print("pids", *executor.run(os.getpid), flush=True)
        executor.run(time.sleep, [3600])
    """

    def run():
        with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as driver:
            line = next(line for line in driver.stdout if line.startswith(b"pids"))
            pids = [int(word) for word in line.split()[1:]]
            assert len(pids) == 2 and all(map(psutil.pid_exists, pids))
            driver.kill()
        assert have_ended(pids) and eventually(all_is_free)

    on_ray(run)


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"gpus_per_worker": 1}, ValueError, "needs use_gpu"),
        ({"use_gpu": True, "gpus_per_worker": 0}, ValueError, "gpus_per_worker=0"),
        ({"max_workers": 2}, ValueError, "max_workers=2"),
        ({"min_workers": 1, "num_workers": 2}, ValueError, "both set"),
        ({"min_workers": 1}, NotImplementedError, "not provided yet"),
        ({"num_workers": 1, "num_hosts": 1}, AssertionError, "Keep one"),
        ({}, TypeError, "one of them"),
        ({"num_workers": 0}, ValueError, "at least one"),
        ({"num_hosts": 1, "num_workers_per_host": -1}, ValueError, "at least one"),
    ],
)
def test_bad_arguments(on_ray, options, kind, text):
    def run():
        with pytest.raises(kind, match=text):
            executor(**options).start()

    on_ray(run)


def test_settings(tmp_path):
    key = tmp_path / "key"
    for text in "first", "second":
        settings = RayExecutor.create_settings(ssh_identity_file=str(key), ssh_str=text)
    assert (key.read_text(), key.stat().st_mode & 0o777) == ("first", 0o600)
    assert vars(settings) == {
        "timeout_s": 30,
        "ssh_identity_file": str(key),
        "placement_group_timeout_s": 100,
        "nics": None,
        "verbose": 1,
    }


def test_the_elastic_forms_say_that_they_are_left_out():
    for call in ElasticRayExecutor, ElasticRayExecutor.create_settings:
        with pytest.raises(NotImplementedError, match="ElasticRayExecutor is not provided yet"):
            call(None)
    with pytest.warns(UserWarning) as caught:
        ray_logger.log({"loss": 1})
        ray_logger.log({"loss": 2})
    assert ["not provided yet" in str(each.message) for each in caught] == [True]
