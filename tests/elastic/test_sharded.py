"""A commit holds one rank's state, which must then be the whole of it."""

import pytest
import torch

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
    """A script whose training function takes one step with momentum, and prints the weights."""
    return f"""
        import torch
        import horovod.torch as hvd
        hvd.init()
        model = torch.nn.ParameterList([torch.zeros(3)])
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
        optimizer = hvd.DistributedOptimizer(optimizer, shard_state=True)

        @hvd.elastic.run
        def train(state):
            optimizer.zero_grad()
            (model[0] @ torch.tensor([2.0, 4, 6])).backward()
            optimizer.step()
            {after_step}
            hvd.rank() or print(model[0].tolist())

        train(hvd.elastic.TorchState(model, optimizer))
    """


def test_sharded_optimizer_state_resumes_on_fewer_ranks(launch, tmp_path):
    script = sharded_training("state.commit()")
    outputs = [launch(size, script, env={"HVD_COMMIT_DIR": tmp_path}).stdout for size in (2, None)]
    assert outputs == ["[-2.0, -4.0, -6.0]\n", "[-5.0, -10.0, -15.0]\n"]


def test_sharded_optimizer_state_outlasts_an_interrupt_with_no_commit(launch):
    # The update is news only the first time.
    script = sharded_training("state.on_hosts_updated(1, 2); state.check_host_updates()")
    assert launch(2, script).stdout == "[-5.0, -10.0, -15.0]\n"
