"""States, the sampler and `run`, in jobs that no launcher supervises."""

import random
import runpy
import textwrap
from unittest import mock

import numpy as np
import pytest
import torch

import horovod.torch as hvd
from horovod.common.elastic import ObjectState, State, run_fn
from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from horovod.torch.elastic import ElasticSampler, TorchState
from horovod.torch.elastic import state as handlers
from tests.elastic.stored import new_job


def test_sync_gives_out_what_rank_0_last_saved(on_ranks):
    def work():
        state = ObjectState(hvd.broadcast_object, hvd.rank, batch=hvd.rank(), names=["a"])
        state.batch += 10
        state.commit()
        state.batch += 100
        state.restore()
        restored = state.batch
        state.batch += 1000
        state.sync()
        return restored, state.batch, state.names

    assert on_ranks(2, work) == [(10, 10, ["a"]), (11, 10, ["a"])]


def test_all_ranks_are_interrupted_once_by_what_rank_0_has_heard(on_ranks):
    def work():
        state, seen = ObjectState(), []
        for rank, news in [(0, [(1, 1)]), (0, [(1, 1)]), (1, [(5, 2)]), (0, [(2, 1), (3, 2)])]:
            for timestamp, kind in news if hvd.rank() == rank else ():
                state.on_hosts_updated(timestamp, kind)
            try:
                seen.append(state.commit())
            except HostsUpdatedInterrupt as interrupt:
                seen.append(interrupt.skip_sync)
        return seen

    assert on_ranks(2, work) == [[True, None, None, False]] * 2


def test_run_tries_again_in_place_when_every_rank_is_there(on_ranks):
    def work():
        calls, state = [], ObjectState(step=hvd.rank(), resets=0)
        state.register_reset_callbacks([lambda: setattr(state, "resets", state.resets + 1)])

        @hvd.elastic.run
        def train(state, first, *, second):
            calls.append(state.step)
            state.step += 1
            state.commit()
            state.step += 10
            if len(calls) == 1:
                hvd.allreduce(torch.ones(hvd.rank() + 1))  # a mismatch: back to the commit
            if len(calls) == 2:
                raise HostsUpdatedInterrupt(skip_sync=False)  # nothing is undone
            return first + second

        return train(state, "a", second="b"), calls, state.resets

    assert on_ranks(2, work) == [("ab", [0, 1, 12], 2)] * 2


def test_an_error_that_keeps_coming_back_is_raised(on_ranks):
    def work():
        resets = []

        def train(state):
            raise HorovodInternalError("again")

        with pytest.raises(HorovodInternalError, match="again"):
            run_fn(train, lambda: resets.append(1))(ObjectState())
        return len(resets)

    assert on_ranks(2, work) == [2, 2]


def test_a_rank_that_has_left_is_not_waited_for(launch):
    script = """
        import hvd
        hvd.init()
        train = hvd.elastic.run(lambda state: hvd.rank() and hvd.barrier())
        train(hvd.elastic.ObjectState())
    """
    result = launch(2, script)
    assert result.returncode != 0
    assert "HorovodInternalError" in result.stderr


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: hvd.elastic.run(print)({}), TypeError, "Pass the State first"),
        (lambda: ObjectState(commit=0), ValueError, "'commit' would hide the method"),
        (lambda: State().register_reset_callbacks(print), TypeError, "Pass a list of functions"),
        (lambda: State().commit(), NotImplementedError, r"State must define save\(\)"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_torch_values_are_restored_and_synced_in_place(on_ranks):
    def work():
        class Model(torch.nn.BatchNorm1d):
            note = hvd.rank()

            def get_extra_state(self):
                return {"note": self.note}

            def set_extra_state(self, state):
                self.note = state["note"]

        def step():
            optimizer.zero_grad()
            model(torch.randn(4, 2)).pow(3).sum().backward()
            optimizer.step()
            scheduler.step()

        def values():
            momenta = [own["momentum_buffer"] for own in optimizer.state.values()]
            numbers = torch.cat([*model.parameters(), model.running_mean, *momenta]).tolist()
            return numbers, model.note, optimizer.param_groups[0]["lr"], scheduler.last_epoch

        torch.manual_seed(hvd.rank())
        model = Model(2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        state = TorchState(net=model, optimizer=optimizer, scheduler=scheduler)
        for _ in range(hvd.rank() + 1):
            step()
        state.commit()
        committed = values()
        for _ in range(2):  # training must not reach into the snapshot
            step()
            assert values() != committed
            state.restore()
            assert values() == committed
        state.sync()
        assert (state.net, state.model, state.scheduler) == (model, None, scheduler)
        return committed, values()

    (first, synced), (second, also_synced) = on_ranks(2, work)
    assert first == synced == also_synced != second


def test_assigning_a_model_saves_it():
    state = TorchState()
    for _ in range(2):
        state.model = model = torch.nn.Linear(1, 1)
        before = model.weight.item()
        model.weight.data += 1
        state.restore()
        assert (state.model, model.weight.item()) == (model, before)


def test_own_states_and_handlers_are_resumed(on_ranks, tmp_path):
    """Each run of the script adds to three states, whose objects stay the script's own."""
    script = """
        import enum
        import numpy as np
        import horovod.torch as hvd
        from horovod.torch.elastic import state as handlers

        class Phase(enum.Enum):
            WARM = 1

        class Table(hvd.elastic.State):
            def __init__(self, rows):
                super().__init__(hvd.broadcast_object, hvd.rank)
                self.rows, self.notes = rows, {}
            def save(self):
                self.copy = self.rows.copy()
                self.notes["sum"] = self.rows.sum()
            def restore(self):
                self.rows[:] = self.copy
                assert self.notes["sum"] == self.rows.sum()
            def sync(self):
                hvd.broadcast_(self.rows, 0)

        class SetHandler(handlers.StateHandler):
            def save(self):
                self.items = list(self.value)
            def restore(self):
                self.value.update(self.items)
            def sync(self):
                pass

        @hvd.elastic.run
        def change(state, how):
            how()
            state.commit()

        hvd.init()
        handlers.set_handler_registry([*handlers.get_handler_registry(), (set, SetHandler)])
        rows, seen = np.zeros(2), set()
        table = Table(rows)
        table.commit()  # too early to replace the last job's
        change(table, lambda: np.add(rows, 1, out=rows))
        state = hvd.elastic.TorchState(seen=seen, phase=Phase.WARM)
        change(state, lambda: seen.add(len(seen)))
        other = hvd.elastic.ObjectState(next=lambda: 0)
        change(other, lambda: setattr(other, "next", lambda n=other.next(): n + 1))
        found = rows.tolist(), seen, other.next(), state.phase is Phase.WARM
    """
    (file := tmp_path / "script.py").write_text(textwrap.dedent(script))

    def job():
        registry = handlers.get_handler_registry()
        with new_job(), mock.patch("hvd.torch.elastic.state._registry", registry):
            return runpy.run_path(file, run_name="__main__")["found"]

    env = {"HVD_COMMIT_DIR": tmp_path / "commits"}
    assert on_ranks(1, job, env=env) == [([1, 1], {0}, 1, True)]
    assert on_ranks(2, job, env=env)[0] == ([2, 2], {0, 1}, 2, True)


def test_a_commit_that_cannot_be_stored_fails_on_every_rank(on_ranks, tmp_path):
    def work():
        state = ObjectState(value=0)
        hvd.elastic.run(lambda state: None)(state)
        state.value = (n for n in "not picklable")
        with pytest.raises((TypeError, HorovodInternalError)) as error:
            state.commit()
        return str(error.value), list(tmp_path.glob("state-*"))

    (own, files), (other, _) = on_ranks(2, work, env={"HVD_COMMIT_DIR": tmp_path})
    assert "cannot pickle 'generator'" in own
    assert "commit on rank 1: rank 0 failed. cannot pickle 'generator'" in other
    assert len(files) == 1


def test_the_registry_starts_as_horovods():
    assert handlers.get_handler_registry() == [
        (torch.nn.Module, handlers.ModelStateHandler),
        (torch.optim.Optimizer, handlers.OptimizerStateHandler),
        (ElasticSampler, handlers.SamplerStateHandler),
    ]


def test_the_sampler_deals_as_horovods_does(on_ranks):
    def work():
        sampler = ElasticSampler(range(11), seed=3)
        whole = list(sampler)
        sampler.record_batch(0, 1)
        assert list(sampler) == whole
        assert sampler.state_dict() == {"epoch": 0, "processed_num": 3}
        sampler.reset()
        return whole, list(sampler)

    # What Horovod 0.28.1 gave on three ranks.
    assert on_ranks(3, work) == [
        ([1, 0, 7, 9], [0, 7, 9]),
        ([5, 10, 2, 3], [10, 2, 3]),
        ([6, 4, 8, 1], [4, 8, 0]),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_has_each_sample_once_however_the_ranks_change(monkeypatch, seed):
    choices = random.Random(seed)
    count, batch, shuffle = choices.randrange(40), choices.randint(1, 4), seed % 4 > 0
    progress, seen = {"epoch": seed, "processed_num": 0}, []
    while progress["processed_num"] < count:
        size, shares = choices.randint(1, 7), []
        for rank in range(size):
            monkeypatch.setattr("hvd._runtime.size", lambda size=size: size)
            monkeypatch.setattr("hvd._runtime.rank", lambda rank=rank: rank)
            sampler = ElasticSampler(range(count), shuffle)
            sampler.load_state_dict(progress)
            shares.append(list(sampler))
            assert len(shares[-1]) == len(sampler)
        batches = choices.randint(1, 3)
        for index in range(batches):
            sampler.record_batch(index, batch)
        seen += np.array(shares)[:, : batches * batch].T.ravel().tolist()
        progress = sampler.state_dict()
        assert len(seen) < count + size
    assert sorted(seen[:count]) == list(range(count))
