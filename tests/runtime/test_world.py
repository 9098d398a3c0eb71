"""A world is an object: it needs no `init`, and its sets are known by id."""

import numpy as np
import pytest

import hvd
from hvd._bootstrap import SingleBootstrap
from hvd._common import read_settings
from hvd._runtime import World, require_world
from hvd.exceptions import ShutdownError


def opened(bootstrap):
    world = World(bootstrap, read_settings())
    return world, world.add_set(range(world.size), bootstrap.allgather).bind(hvd.ProcessSet([]))


def test_a_world_runs_collectives_without_init_or_mpi():
    world, everyone = opened(SingleBootstrap())
    assert not hvd.is_initialized()
    assert hvd.allreduce(2.0, prescale_factor=3, process_set=everyone) == 6
    handle = hvd.allgather_async(np.ones(2), process_set=everyone)
    assert hvd.synchronize(handle).tolist() == [1, 1]
    engine = everyone._engine
    world.stop()
    with pytest.raises(ShutdownError):
        engine.run("barrier", [])
    world.core.leave()
    assert world.try_release()


def test_a_second_world_and_two_sets_of_the_same_ranks_keep_their_calls_apart(on_ranks):
    def body():
        world, first = opened(require_world("test").bootstrap.again())
        second = world.add_set(first.ranks, world.bootstrap.allgather).bind(hvd.ProcessSet([]))
        assert (first.process_set_id, second.process_set_id) == (0, 1)
        calls = [(hvd.global_process_set, 1), (first, 10), (second, 100)]
        handles = {
            value: hvd.allreduce_async(np.full(9999, value), None, "x", hvd.Sum, process_set=among)
            for among, value in calls[:: 1 if hvd.rank() else -1]
        }
        for value, handle in handles.items():
            assert (hvd.synchronize(handle) == 3 * value).all()
        world.stop()
        world.core.leave()
        hvd.barrier()

    on_ranks(3, body)


def test_members_alone_can_add_a_set(on_ranks):
    def body():
        rank = hvd.rank()
        world, _ = opened(require_world("test").bootstrap.again())
        pairs = [hvd.add_process_set(ranks) for ranks in ([0, 1], [2, 3], [1, 2], [0, 1, 2])]
        for pair in filter(hvd.ProcessSet.included, pairs):
            added = world.add_set(
                pair.ranks, lambda x, pair=pair: hvd.allgather_object(x, None, pair)
            )
            among = added.bind(hvd.ProcessSet([]))
            total = hvd.allreduce(np.full(9999, rank), op=hvd.Sum, process_set=among)
            assert (total == sum(pair.ranks)).all()
            assert added.engine.counters["data_bytes"] == 0  # so it has its shared memory
        hvd.barrier()
        world.stop()
        world.core.leave()

    on_ranks(4, body)
