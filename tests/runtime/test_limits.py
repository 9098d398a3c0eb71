"""At a limit or in a shortage, all ranks refuse together and go on."""

import os
import re
import resource
import weakref
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

import hvd
from hvd import _collectives, _core, _runtime
from hvd._runtime import process_sets
from hvd._runtime.resources import spare_cores
from hvd.exceptions import RankError, ShutdownError
from tests.harness.job import Job


@contextmanager
def room_on_rank_1(size):
    """Leave that rank this many more bytes of address space, as `ulimit -v` would."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    if hvd.rank() == 1:
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_result_that_does_not_fit_fails_only_that_call(on_ranks, hosts):
    def body():
        import torch

        large = np.zeros(2 << 30, np.uint8)  # never touched, and above any block that is kept
        for call in (
            hvd.allgather,
            hvd.alltoall,
            lambda tensor: hvd.alltoall(tensor, splits=[0, tensor.size]),
            lambda tensor: hvd.grouped_allgather([tensor[:1], tensor]),
            hvd.allreduce,
            lambda tensor: hvd.allreduce(torch.from_numpy(tensor)),
            lambda tensor: hvd.broadcast(tensor, 0),
            hvd.reducescatter,
        ):
            with room_on_rank_1(64 << 20), pytest.raises(RankError, match=r"rank 1.* of memory"):
                call(large)
            assert hvd.allgather(np.array([hvd.rank()])).tolist() == [0, 1]

    on_ranks(2, body, hosts=hosts)


def test_a_gather_that_does_not_fit_on_a_joined_rank_spares_those_around_it(on_ranks):
    def body():
        with room_on_rank_1(64 << 20):
            if hvd.rank() == 0:
                tensors = np.arange(3), np.zeros(2 << 30, np.uint8), np.arange(1 << 20)
                submit = hvd.global_process_set._engine.submit  # as for sparse gradients
                first, large, last = (
                    submit("allgather", [tensor], None, None, joinable=True) for tensor in tensors
                )
                with pytest.raises(RankError, match=r"rank 1.* of memory"):
                    large.wait()
                assert np.array_equal(first.wait()[0], tensors[0])
                assert np.array_equal(last.wait()[0], tensors[2])
            hvd.join()

    on_ranks(2, body, env={"HOROVOD_FUSION_THRESHOLD": 4 << 30})


@pytest.mark.own_job  # in a shared one, the object may fit in memory that other tests have freed
def test_an_object_that_does_not_fit_fails_only_that_call():
    def body():
        large = None if hvd.rank() else bytes(96 << 20)
        with room_on_rank_1(16 << 20), pytest.raises((RankError, MemoryError)[hvd.rank()]):
            hvd.broadcast_object(large)
        assert hvd.broadcast_object(hvd.rank()) == 0

    with closing(Job(2)) as job:
        job.call(body, (), [{}, {}], timeout=180)


def test_one_rank_at_its_limit_of_process_sets_has_all_refuse(on_ranks):
    def body():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_core, "MOST_PROCESS_SETS", 3)
            first, _ = hvd.add_process_set([2]), hvd.add_process_set([1, 2])
            for _ in range(12):  # a refusal leaves nothing behind
                with pytest.raises(ValueError, match="rank 2 would belong to 4 process sets"):
                    hvd.add_process_set([0, 2])
            hvd.add_process_set([0, 1])
            hvd.remove_process_set(first)
            last = hvd.add_process_set([0, 2])
        if last.included():
            assert hvd.allreduce(hvd.rank(), op=hvd.Sum, process_set=last) == 2
        return last.process_set_id

    assert on_ranks(3, body) == [1, 1, 1]


def test_all_refuse_a_set_for_which_there_are_no_channels(on_ranks):
    def body():
        world = _runtime.require_world("test")
        world._next_context_id = world.core.context_ids - 1
        last = hvd.add_process_set([0, 1])
        with pytest.raises(ValueError, match="no tags for more"):
            hvd.add_process_set([1, 2])
        if last.included():
            assert hvd.allreduce(np.ones(9999), op=hvd.Sum, process_set=last)[-1] == 2
        hvd.barrier()

    on_ranks(3, body, hosts="abc")


def test_a_layout_costs_the_exchanges_of_one_set(on_ranks):
    def body():
        def messages_to_add(sets):
            before = hvd.global_process_set._engine.counters["round_messages"]
            _runtime.ensure_sets(sets)
            return hvd.global_process_set._engine.counters["round_messages"] - before

        layout = [(0, 1), (2, 3), (0, 2), (1, 3)]
        assert messages_to_add([(0, 3)]) == messages_to_add([*layout, *layout]) > 0
        assert messages_to_add(layout) == 0
        for among in filter(hvd.ProcessSet.included, map(_runtime.find_set, layout)):
            total = hvd.allreduce(np.full(9999, hvd.rank()), op=hvd.Sum, process_set=among)
            assert (total == sum(among.ranks)).all()
            assert among._engine.counters["data_bytes"] == 0  # so it has its shared memory
        with pytest.raises(ValueError, match="ranks 0 and 1 need different sets"):
            _runtime.ensure_sets([(hvd.rank(),)])

    on_ranks(4, body)


def test_values_that_must_agree_travel_only_if_their_pickles_differ(on_ranks):
    def body():
        engine = hvd.global_process_set._engine
        before = engine.counters["data_bytes"]
        _collectives.require_same("test", "it", list(range(100_000)))
        assert engine.counters["data_bytes"] - before < 1000
        _collectives.require_same("test", "it", (1, 1.0)[hvd.rank()])

    on_ranks(2, body, hosts="ab")


def test_shared_memory_never_has_a_name(on_ranks, tmp_path):
    def body():
        def exchange(value):
            assert not os.listdir(tmp_path)
            return process_sets._exchange(value)

        descriptors = len(os.listdir("/proc/self/fd"))
        added = _runtime.require_world("test").add_set([0, 1], exchange)
        assert len(os.listdir("/proc/self/fd")) == descriptors
        assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == 1 + (hvd.rank() < 2)
        return added.id

    assert on_ranks(3, body, env={"HVD_SHM_DIR": tmp_path}) == [1, 1, 1]


@pytest.mark.parametrize("shares_folder", [True, False])
def test_a_rank_in_a_container_needs_only_the_folder(on_ranks, tmp_path, shares_folder):
    folder, private, bystander = tmp_path / "shm", tmp_path / "private", tmp_path / "bystander"
    folder.mkdir()
    private.mkdir()
    bystander.touch()

    def body():
        plain_open = os.open

        def open_in_container(path, *arguments, **options):
            if re.match(r"/proc/\d", str(path)):
                path = bystander  # other processes have those ids here
            elif not shares_folder:
                path = str(path).replace(str(folder), str(private))
            return plain_open(path, *arguments, **options)

        with pytest.MonkeyPatch.context() as patch:
            if hvd.rank() == 2:
                patch.setattr(os, "open", open_in_container)
            _runtime.ensure_sets([(0, 1), (0, 2)])
        sent = []
        for among in filter(hvd.ProcessSet.included, map(_runtime.find_set, [(0, 1), (0, 2)])):
            assert (hvd.allreduce(np.ones(9999), op=hvd.Sum, process_set=among) == 2).all()
            sent.append(among._engine.counters["data_bytes"] > 0)
        return sent

    over_mpi = not shares_folder
    sent = on_ranks(3, body, env={"HVD_SHM_DIR": folder})
    assert sent == [[False, over_mpi], [False], [over_mpi]]
    assert (os.listdir(folder), bystander.read_bytes()) == ([], b"")


def test_every_set_of_a_large_layout_has_shared_memory(on_ranks):
    def body():
        world = _runtime.require_world("test")
        for added in world.add_sets([(0, 1)] * 20, process_sets._exchange):
            among = added.bind(hvd.ProcessSet([0, 1]))
            assert (hvd.allreduce(np.ones(9999), op=hvd.Sum, process_set=among) == 2).all()
            assert added.engine.counters["data_bytes"] == 0

    on_ranks(2, body)


def test_shutdown_frees_what_was_never_synchronized(on_ranks):
    def body():
        tensors = [np.ones(10) for _ in range(3)]
        alive = [weakref.ref(tensor) for tensor in tensors]
        finished = hvd.allreduce_async_(tensors[0], name="finished")
        hvd.barrier()
        unmatched = hvd.allreduce_async_(tensors[1], name=f"only on {hvd.rank()}")
        hvd.global_process_set._engine.submit("allreduce", tensors[2:], None, f"at {hvd.rank()}")
        del tensors
        hvd.shutdown()
        assert not any(tensor() is not None for tensor in alive)
        hvd.init()
        for handle in (finished, unmatched):
            for use in (hvd.poll, hvd.synchronize):
                with pytest.raises(ValueError, match="Synchronize before shutdown") as caught:
                    use(handle)
                assert isinstance(caught.value, ShutdownError)

    on_ranks(2, body)


def test_init_raises_the_soft_limit_on_descriptors(on_ranks):
    def body():
        hvd.shutdown()
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(512, hard - 1), hard))
        hvd.init()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)

    on_ranks(2, body)


@pytest.mark.parametrize(
    ("masks", "spare"),
    [
        ([0b1111, 0b1111], 2),
        ([0b0011, 0b1100], 2),
        ([0b0011] * 2, 0),  # a cpuset within a large host
        ([0b0011] * 3, -1),
        ([0b0001, 0b0010], 0),
        ([0b0001, 0b1110], 0),  # the first cannot use the spare ones
        ([0b0001] * 2, -1),
    ],
)
def test_spare_cores_are_counted_within_the_ranks_masks(masks, spare):
    assert spare_cores(masks[0], masks) == spare


def test_without_a_progress_thread_calls_run_when_they_are_awaited(launch):
    source = """
        import threading, hvd
        from tests.runtime.test_limits import room_on_rank_1
        hvd.init()
        for _ in range(4):  # they take the stacks that libc keeps of threads that have ended
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        with room_on_rank_1(1 << 20):  # less than a thread's stack
            handles = [hvd.allreduce_async(i, op=hvd.Sum) for i in range(3)]
            assert [hvd.synchronize(handle) for handle in handles] == [0, 2, 4]
        """
    result = launch(2, source)
    assert result.returncode == 0
    assert result.stderr.count("rank 1: no thread could be started") == 1
