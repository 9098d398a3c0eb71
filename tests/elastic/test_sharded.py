"""A commit holds one rank's state, which must then be the whole of it."""

import itertools
from unittest import mock

import pytest
import torch

import horovod.torch as hvd
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.elastic import TorchState
from hvd.elastic import _run
from hvd.parallel import ColumnParallelLinear


@pytest.mark.parametrize("name", ["model", "optimizer"])
def test_shards_are_refused_before_any_training(on_ranks, tmp_path, name):
    def work():
        model = ColumnParallelLinear((2, 4), 2)
        values = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        state = TorchState(**{name: values[name]})
        with pytest.raises((ValueError, HorovodInternalError)) as error:
            _run._begin(state)  # `run` would have rank 1 wait for a second try
        return str(error.value)

    own, _ = on_ranks(2, work, env={"HVD_COMMIT_DIR": tmp_path})
    assert f"{name!r} is split among the ranks" in own
    assert not list(tmp_path.glob("*.commit"))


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

    with mock.patch("hvd.elastic._journal._indices", itertools.count()):
        return train(TorchState(model, optimizer))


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
