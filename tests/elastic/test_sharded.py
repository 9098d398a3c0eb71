"""A commit holds whole what the ranks have split, or is refused."""

import copy

import pytest
import torch

import horovod.torch as hvd
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.elastic import ObjectState, TorchState
from hvd import parallel
from tests.elastic.stored import as_new_job

IDS = torch.tensor([0, 3, 4])


def wave(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).double().sin().view(shape)


def tables():
    table = parallel.Table("t", 5, 2, parallel.SGD(0.1), sharding="mod", initializer=wave(5, 2))
    return parallel.ShardedEmbeddingTables([table], dtype=torch.float64)


def layers():
    model = torch.nn.Sequential(torch.nn.Linear(2, 5, False), torch.nn.Linear(5, 2, False)).double()
    model.load_state_dict({"0.weight": wave(5, 2), "1.weight": wave(2, 5)})
    return model


def split_layers():
    model = layers()
    parallel.parallelize(model, {"0": parallel.ColumnSplit(), "1": parallel.RowSplit()})
    return model


def test_parallel_layers_and_tables_resume_on_any_number_of_ranks(on_ranks, tmp_path):
    def script():
        model, rows = split_layers(), tables()
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.1))

        @hvd.elastic.run
        def train(state):
            optimizer.zero_grad()
            (model(wave(3, 2)).sin().sum() + rows({"t": IDS})["t"].sin().sum()).backward()
            optimizer.step()
            rows.step()
            state.commit()

        aliases = model.state_dict(), rows.state_dict()  # which are not outside the state
        train(TorchState(model, optimizer, tables=rows))
        del aliases
        return [*parallel.full_state_dict(model).values(), *parallel.full_state_dict(rows).values()]

    model, rows = layers(), wave(5, 2).requires_grad_()
    optimizers = torch.optim.Adam(model.parameters(), 0.1), torch.optim.SGD([rows], 0.1)
    for size in (2, 3, 1, 2):
        (model(wave(3, 2)).sin().sum() + rows[IDS].sin().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for found in on_ranks(size, as_new_job, script, env={"HVD_COMMIT_DIR": tmp_path}):
            torch.testing.assert_close(found, [*model.parameters(), rows])


def step_tables():
    rows = tables()
    return {}, lambda state: (rows({"t": IDS})["t"].sum().backward(), rows.step())


def step_layers():
    model = split_layers()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    return {}, lambda state: (model(wave(2)).sum().backward(), optimizer.step())


def step_sliced_state():
    model = layers()
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()), shard_state=True)
    return {"model": model}, lambda state: (model(wave(2)).sum().backward(), optimizer.step())


def copy_shards():
    model = split_layers()
    values = {"model": model, "best": None}
    return values, lambda state: setattr(state, "best", copy.deepcopy(model.state_dict()))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (step_tables, "a sharded table of shape (5, 2) has changed outside the state"),
        (step_layers, "a parallel layer's weight of shape (5, 2) has changed outside the state"),
        (step_sliced_state, "the sharded state of Adam has changed outside the state"),
        (copy_shards, "shaped as shards and differ between the ranks"),
    ],
)
def test_a_commit_that_would_lack_shards_is_refused(on_ranks, tmp_path, build, message):
    def script():
        values, step = build()

        @hvd.elastic.run
        def train(state):
            state.commit()
            step(state)
            with pytest.raises((ValueError, HorovodInternalError)) as error:
                state.commit()
            return str(error.value)

        return train((TorchState if values else ObjectState)(step=0, **values))

    for found in on_ranks(2, as_new_job, script, env={"HVD_COMMIT_DIR": tmp_path}):
        assert message in found


def test_sync_gives_no_rank_a_copy_of_anothers_shard(on_ranks):
    def script():
        model = split_layers()
        state = TorchState(model, average=[p.detach().clone() for p in model.parameters()])
        with pytest.raises(ValueError, match=r"a shard of a tensor of shape \(5, 2\)"):
            state.sync()

    on_ranks(2, script)


def test_a_script_with_an_empty_state_keeps_its_shards_itself(on_ranks, tmp_path):
    def script():
        _, step = step_tables()
        return hvd.elastic.run(lambda state: (step(state), state.commit(), "done")[2])(TorchState())

    assert on_ranks(2, as_new_job, script, env={"HVD_COMMIT_DIR": tmp_path}) == ["done"] * 2


def sharded_training(after_step):
    """As a script of its own would, take a step with momentum. Returns the weights it ends with."""
    model = torch.nn.ParameterList([torch.zeros(3)])
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    optimizer = hvd.DistributedOptimizer(optimizer, shard_state=True)

    @hvd.elastic.run
    def train(state):
        optimizer.zero_grad()
        (model[0] @ torch.tensor([2.0, 4, 6])).backward()
        optimizer.step()
        after_step(state)
        return model[0].tolist()

    return as_new_job(train, TorchState(model, optimizer))


def test_sharded_optimizer_state_resumes_on_fewer_ranks(on_ranks, tmp_path):
    def run(size):
        env = {"HVD_COMMIT_DIR": tmp_path}
        return on_ranks(size, sharded_training, lambda state: state.commit(), env=env)

    assert run(2) == [[-2, -4, -6]] * 2
    assert run(1) == [[-5, -10, -15]]


def test_sharded_optimizer_state_outlasts_an_interrupt_with_no_commit(on_ranks):
    def interrupt(state):
        state.on_hosts_updated(1, 2)  # which is news only the first time
        state.check_host_updates()

    assert on_ranks(2, sharded_training, interrupt) == [[-5, -10, -15]] * 2
