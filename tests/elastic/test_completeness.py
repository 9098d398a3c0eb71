"""A resumed job has all of its state from one moment, or is refused with what it would lack."""

import collections
import types

import numpy as np
import pytest
import torch

import horovod.torch as hvd
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.elastic import ObjectState, State, TorchState
from hvd.train import AllreduceParameterServer, ParameterStore, ShardedParameterServer
from tests.elastic.stored import as_new_job


def twice(on_ranks, folder, script):
    """What `script` returns in a job that resumes from the same script's."""
    on_ranks(2, as_new_job, script, env={"HVD_COMMIT_DIR": folder})
    return on_ranks(2, as_new_job, script, env={"HVD_COMMIT_DIR": folder})


def linear():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    return layer


# How to make a buffer, to write a number into it, and to read that back.
BUFFERS = {
    "array": (lambda: np.zeros(1), np.ndarray.fill, lambda b: b[0]),
    "tensor": (lambda: torch.zeros(1).bfloat16(), lambda b, x: b.data.fill_(x), float),
    "nested": (
        lambda: {"a": [np.zeros(1)]},
        lambda b, x: b["a"][0].fill(x),
        lambda b: b["a"][0][0],
    ),
    "deque": (lambda: collections.deque([0], 1), collections.deque.append, lambda b: b[0]),
    "record": (lambda: types.SimpleNamespace(x=0), lambda b, x: setattr(b, "x", x), lambda b: b.x),
    "module": (linear, lambda b, x: b.weight.data.fill_(x), lambda b: b.weight.item()),
}


@pytest.mark.parametrize("base", [State, ObjectState])
@pytest.mark.parametrize("kind", BUFFERS)
def test_a_snapshot_may_be_written_in_place(on_ranks, tmp_path, kind, base):
    def script():
        make, write, read = BUFFERS[kind]

        class Total(base):
            def __init__(self):
                super().__init__()
                self.live, self.buffer, self.data = np.zeros(1), make(), (n for n in "no pickle")

            def save(self):
                write(self.buffer, self.live[0])

            def restore(self):
                self.live[0] = read(self.buffer)

            def sync(self):
                pass

        state = Total()
        live = state.live
        hvd.elastic.run(lambda state: (np.add(live, 3, out=live), state.commit()))(state)
        return live[0]

    assert twice(on_ranks, tmp_path, script) == [6, 6]


@pytest.mark.parametrize("library", [np, torch])
def test_a_buffer_that_save_has_never_changed_resumes_too(on_ranks, tmp_path, library):
    def script(drawn):
        frozen = library.ones(2) * drawn

        class Projection(State):
            def __init__(self):
                super().__init__()
                self.live, self.saved = frozen, {"weights": frozen * 1}

            def save(self):
                self.saved["weights"][:] = self.live

            def restore(self):
                self.live[:] = self.saved["weights"]

            def sync(self):
                self.live[:] = hvd.broadcast_object(self.live)

        hvd.elastic.run(lambda state: state.commit())(Projection())
        return frozen.tolist()

    for drawn in (3, 5):
        found = on_ranks(2, as_new_job, script, drawn, env={"HVD_COMMIT_DIR": tmp_path})
        assert found == [[3, 3]] * 2


def test_a_snapshot_outside_the_state_is_refused(on_ranks, tmp_path):
    def script():
        class Elsewhere(State):
            def save(self):
                elsewhere[:] = self.live

            def sync(self):
                pass

        state, elsewhere = Elsewhere(), np.zeros(1)
        state.live = np.zeros(1)
        with pytest.raises(TypeError, match=r"save\(\) changed no attribute"):
            hvd.elastic.run(lambda state: (state.live.fill(1), state.commit()))(state)

    on_ranks(2, as_new_job, script, env={"HVD_COMMIT_DIR": tmp_path})


def test_a_state_may_be_made_of_states(on_ranks, tmp_path):
    def script():
        class Both(ObjectState):
            def __init__(self, *parts):
                super().__init__()
                self.parts = parts

            def save(self):
                for part in self.parts:
                    part.save()

            def restore(self):
                for part in self.parts:
                    part.restore()

        model, counter = linear(), ObjectState(step=0)

        @hvd.elastic.run
        def train(state):
            model.weight.data += 2
            counter.step += 1
            state.commit()

        train(Both(TorchState(model), counter))
        return model.weight.item(), counter.step

    assert twice(on_ranks, tmp_path, script) == [(4, 2)] * 2


def test_a_commit_that_would_stay_in_memory_is_refused(on_ranks, tmp_path):
    def script():
        with pytest.raises(ValueError, match=r"has not been passed to elastic\.run"):
            hvd.elastic.run(lambda state: ObjectState(other=0).commit())(ObjectState())

    on_ranks(2, as_new_job, script, env={"HVD_COMMIT_DIR": tmp_path})


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


@pytest.mark.parametrize("kind", [ObjectState, TorchState])
def test_a_commit_that_would_not_load_does_not_replace_the_last(on_ranks, tmp_path, kind):
    @hvd.elastic.run
    def train(state):
        found, state.value = state.value, "good"
        state.commit()
        state.value = TwoPartError("a", "b")
        with pytest.raises((TypeError, HorovodInternalError), match="does not unpickle"):
            state.commit()
        return found

    assert twice(on_ranks, tmp_path, lambda: train(kind(value=None))) == ["good"] * 2


@pytest.mark.parametrize("server", [AllreduceParameterServer, ShardedParameterServer])
def test_a_parameter_store_goes_on_stepping_the_states_model(on_ranks, tmp_path, server):
    def script():
        model = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
        store = ParameterStore(copy=True)
        store.set_parameter_server(server(optimizer), ["cpu:0"])

        @hvd.elastic.run
        def train(state):
            state.store.call(model, "cpu:0", torch.tensor([-2.0, -4])).sum().backward()
            state.store.update_all_parameters()
            state.commit()

        train(TorchState(model, optimizer, store=store))
        return model.weight.tolist()

    assert twice(on_ranks, tmp_path, script) == [[[5, 10]]] * 2


def test_values_go_on_referring_to_the_states_objects(on_ranks, tmp_path):
    def script():
        model, scale = linear(), torch.nn.Parameter(torch.zeros(1))
        optimizer = torch.optim.SGD([model.weight, scale], 1.0)
        average = types.SimpleNamespace(model=model, weights=[model.weight.data], total=0.0)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        @hvd.elastic.run
        def train(state):
            assert state.average.model is model
            optimizer.zero_grad()
            (-model.weight.sum() - 2 * state.scale.sum()).backward()
            optimizer.step()
            state.schedulers[0].step()
            state.average.total += state.average.weights[0].item()
            state.commit()
            rate = optimizer.param_groups[0]["lr"]
            return model.weight.item(), scale.item(), state.average.total, rate

        values = {"average": average, "schedulers": schedulers, "scale": scale}
        return train(TorchState(model, optimizer, **values))

    assert twice(on_ranks, tmp_path, script) == [(1.5, 3, 2.5, 0.25)] * 2
