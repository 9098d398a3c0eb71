"""What scripts and other libraries expect of horovod.torch."""

import re
import sys

import horovod.torch as hvd
import hvd.torch as ours
from tests.harness.docs import run_example


def test_horovods_paths_hold_hvds_objects():
    for module in "compression", "functions", "mpi_ops", "optimizer", "sync_batch_norm":
        theirs, source = sys.modules[f"horovod.torch.{module}"], getattr(ours, module)
        assert getattr(hvd, module) is theirs
        assert all(getattr(theirs, name) is getattr(source, name) for name in source.__all__)
    assert set(hvd.__all__) == set(ours.__all__)


def test_probes_and_private_names(on_ranks):
    def ask():
        assert hvd.mpi_built() is hvd.mpi_enabled() is hvd.mpi_ops.is_homogeneous() is True
        assert hvd.gloo_built() is True
        assert hvd.gloo_enabled() is hvd.ddl_built() is hvd.ccl_built() is False
        assert hvd.nccl_built() == 0
        assert (hvd.mpi_ops.Average, hvd.mpi_ops.Sum, hvd.mpi_ops.Adasum) == (0, 1, 2)
        return hvd.mpi_ops._basics._get_process_set_ids_and_ranks()

    assert on_ranks(2, ask) == [{0: [0, 1]}] * 2


def test_the_digits_example(on_ranks):
    output = "".join(on_ranks(2, run_example, "pytorch_digits.py"))
    assert float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) >= 95
    assert "bit-identical" in output


def test_ignite_trains_like_one_process(launch):
    source = """
        import ignite.distributed as idist
        import torch
        from ignite.engine import create_supervised_trainer

        def fit(model, optimizer, batches):
            create_supervised_trainer(model, optimizer, torch.nn.MSELoss()).run(batches, 2)
            return model.weight.detach()

        def build(seed):
            torch.manual_seed(seed)
            return torch.nn.Linear(3, 1), torch.randn(4, 3)

        def training(local_rank):
            rank = idist.get_rank()
            assert (idist.backend(), idist.get_world_size()) == ("horovod", 2)
            alone, inputs = build(0)
            model = idist.auto_model(build(rank)[0])
            optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
            own = inputs.chunk(2)[rank]
            got = fit(model, optimizer, [(own, own[:, :1])] * 3)
            optimizer = torch.optim.SGD(alone.parameters(), 0.1, momentum=0.9)
            torch.testing.assert_close(got, fit(alone, optimizer, [(inputs, inputs[:, :1])] * 3))
            assert idist.all_reduce(rank + 1) == 3
            print("trained on", idist.all_gather(str(rank)))

        if __name__ == "__main__":
            with idist.Parallel(backend="horovod", nproc_per_node=2) as parallel:
                parallel.run(training)
    """
    result = launch(None, source)
    assert result.returncode == 0
    assert result.stdout.count("trained on ['0', '1']") == 2
