"""Values that were saved, or sent by another rank, come to lie on this rank's own GPU.

One GPU cannot show that, so most of these only pretend that tensors have one.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import nn

import hvd
from hvd.elastic._contents import Fingerprint
from hvd.torch import SyncBatchNorm
from hvd.torch.elastic import TorchState
from hvd.train import one_epoch
from hvd.train._checkpoint import optimizer_state, plain, randomness


@contextlib.contextmanager
def pickles_from_gpus():
    """Each rank's pickles name its GPU. Gives the set of those that loading has moved any to."""
    targets, current = set(), [None]

    @contextlib.contextmanager
    def select(device):
        current.append(device)
        yield
        current.pop()

    def move(storage):
        targets.add(str(current[-1]))
        return storage

    with (
        mock.patch("torch.serialization.location_tag", lambda _: f"cuda:{hvd.rank()}"),
        mock.patch("torch.cuda.is_available", lambda: True),
        mock.patch("torch.cuda.device", select),
        mock.patch.object(torch.UntypedStorage, "cuda", move),
    ):
        yield targets


def on_own_gpu(tensor):
    class OnOwnGpu(nn.Parameter):
        device = torch.device("cuda", hvd.rank())

    tensor.__class__ = OnOwnGpu
    return tensor


def test_a_sync_uses_the_gpu_of_the_states_own_tensors(on_ranks):
    class Average:
        def __init__(self):
            self.values = {"mean": torch.full([2], hvd.rank())}

        def state_dict(self):
            return self.values

        def load_state_dict(self, values):
            self.values = values

    def body():
        model, average = nn.Linear(1, 1), Average()
        state = TorchState(model, average=average, best=torch.tensor(hvd.rank()))
        if hvd.rank():
            on_own_gpu(model.weight)
            average.values["mean"] = on_own_gpu(nn.Parameter(torch.ones(2)))
        with pickles_from_gpus() as targets:
            state.sync()
        return targets, average.values["mean"].tolist(), state.best.item()

    assert on_ranks(2, body) == [(set(), [0, 0], 0), ({"cuda:1"}, [0, 0], 0)]


def test_a_rank_without_batches_gets_its_dummy_on_its_own_gpu(on_ranks):
    def body():
        model = SyncBatchNorm(2)
        model.register_buffer("marker", on_own_gpu(nn.Parameter(torch.ones(1), False)), False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        batches = [] if hvd.rank() else [torch.eye(2)]
        with pickles_from_gpus() as targets:
            one_epoch(model, optimizer, batches, lambda model, rows: (model(rows).sum(), 2))
        return targets

    assert on_ranks(2, body) == [set(), {"cuda:1"}]


def test_an_optimizers_scalars_follow_their_parameter_but_for_counters():
    param = nn.Parameter(torch.empty(2, device="meta", dtype=torch.float64))
    optimizer = torch.optim.ASGD([param])
    reader = SimpleNamespace(read=lambda *_: torch.tensor(1.0))
    found = {}
    for name in "step", "mu_product", "eta":
        reference = {"key": f"optimizer/weight/{name}", "shape": [], "dtype": "float32"}
        value = optimizer_state._fetch(reader, optimizer, param, "float32", {}, reference)
        found[name] = value.device.type
        assert value.dtype == torch.float32
    assert found == {"step": "cpu", "mu_product": "cpu", "eta": "meta"}


def test_an_array_in_an_optimizers_state_comes_back_from_the_gpu():
    node = plain.encode(np.float32(3), "rate", lambda tensor, _: tensor)
    assert plain.decode(node, lambda tensor: SimpleNamespace(cpu=lambda: tensor)) == 3


def test_the_random_state_follows_a_rank_to_another_gpu():
    states, current = {0: "unused", 1: "advanced"}, iter([1, 0])
    with mock.patch.multiple(
        torch.cuda,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: next(current),
        get_rng_state_all=lambda: list(states.values()),
        set_rng_state_all=lambda saved: states.update(enumerate(saved)),
        set_rng_state=lambda saved, index: states.update({index: saved}),
    ):
        randomness.restore(randomness.capture([]), [])
    assert states[0] == "advanced"


def test_a_commit_sees_writes_to_a_cupy_array_and_puts_it_back(on_gpus):
    def body(gpu):
        snapshot = {"table": gpu.cupy.array(np.zeros(3))}
        before = Fingerprint(snapshot)
        contents = before.read_arrays()
        gpu.cupy.copyto(snapshot["table"], gpu.cupy.array(np.ones(3)))
        assert Fingerprint(snapshot) != before
        before.write_arrays(contents)
        return snapshot["table"].tolist()

    assert on_gpus(2, body) == [[0, 0, 0]] * 2
