"""Sparse gradients, and ranks that run out of data."""

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from tests.torch.oracle import assert_like_one_process, backward, error, flat, network, sgd


def lookup(table, step, rank):
    return table(torch.tensor([step, rank, rank, 5])).sin().sum()


@pytest.mark.parametrize("sparse_as_dense", [False, True])
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam])
def test_sparse_gradients_stay_sparse_though_a_rank_has_none(on_ranks, kind, op, sparse_as_dense):
    def loop(job):
        table = nn.Embedding(8, 3, sparse=True)
        optimizer = job.wrap(
            kind(table.parameters(), lr=0.1), table, op=op, sparse_as_dense=sparse_as_dense
        )
        for step in range(4):
            optimizer.zero_grad()
            for _ in range(1 + step % 2):
                backward(job.total(lambda r, s=step: None if r == s else lookup(table, s, r)))
            optimizer.step()
            assert table.weight.grad.is_sparse
        return table

    on_ranks(3, assert_like_one_process, loop)


@pytest.mark.parametrize("announced", [1, 2])
def test_a_gradient_that_is_dense_on_one_rank_and_sparse_on_another(on_ranks, announced):
    def loop(job):
        table = nn.Embedding(8, 3, sparse=True)
        optimizer = job.wrap(sgd(table, momentum=0), table, backward_passes_per_step=announced)
        for step in range(3):
            optimizer.zero_grad()
            job.total(
                lambda r, s=step: table.weight.square().sum() if r == s else lookup(table, s, r)
            ).backward()
            optimizer.step()
        return table

    on_ranks(3, assert_like_one_process, loop)


def test_sparse_allreduce_async(on_ranks):
    def reduce():
        dense = torch.zeros(3, 2)
        dense[hvd.rank(), 0] = dense[2, 1] = 4
        wait = hvd.sparse_allreduce_async(dense.to_sparse(), "entries", hvd.Average)
        assert wait().is_sparse
        assert wait()._nnz() == 4
        assert wait().to_dense().tolist() == [[2, 0], [2, 0], [0, 4]]
        with pytest.raises(ValueError, match="not a sparse"):
            hvd.sparse_allreduce_async(dense, "entries", hvd.Sum)

    on_ranks(2, reduce)


def test_join_with_dense_and_sparse_gradients(on_ranks):
    batches = [3, 5, 4]

    def loop(job):
        model = nn.ModuleList([network(), nn.Embedding(8, 3, sparse=True)])
        optimizer = job.wrap(sgd(model, momentum=0), model)

        def loss(rank, step):
            if step < batches[rank]:
                return error(model[0], step, rank) + lookup(model[1], step, rank)
            return None

        for _ in range(2):
            for step in range(max(batches[rank] for rank in job.ranks)):
                optimizer.zero_grad()
                job.total(lambda rank, step=step: loss(rank, step)).backward()
                optimizer.step()
            hvd.join()
            hvd.broadcast_parameters(model.state_dict(), root_rank=1)
        return model

    on_ranks(3, assert_like_one_process, loop)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_join_as_a_barrier_between_backward_and_step(on_ranks, op):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model, op=op)
        for step in range(2):
            optimizer.zero_grad()
            job.loss(model, step).backward()
            hvd.join()
            optimizer.step()
        return model

    on_ranks(2, assert_like_one_process, loop)


def test_every_front_end_has_the_same_join():
    import hvd as thin

    assert thin.join is hvd.join


def test_a_pass_left_over_at_a_join_does_not_upset_the_next_epoch(on_ranks):
    def train():
        torch.manual_seed(0)
        model = network()
        optimizer = hvd.DistributedOptimizer(sgd(model, momentum=0), model.named_parameters())
        for batches in (3 + hvd.rank(), 2):
            hvd.broadcast_parameters(model.state_dict(), root_rank=1)
            for index in range(batches):
                error(model, index, hvd.rank()).backward()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
            hvd.join()
        return flat(model)

    assert torch.equal(*on_ranks(2, train))


def test_unequal_batch_counts_without_join_name_the_absent_rank(on_ranks):
    def train():
        model = nn.Linear(4, 4)
        optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters("uneven"))
        try:
            for step in range([3, 5][hvd.rank()]):
                optimizer.zero_grad()
                error(model, step, hvd.rank()).backward()
                optimizer.step()
        except hvd.HorovodInternalError as failure:
            return str(failure)
        finally:
            hvd.shutdown()

    finished, failure = on_ranks(2, train)
    assert finished is None
    assert "uneven.bias" in failure
    assert "rank 0" in failure


def test_names_that_differ_between_ranks_are_reported(on_ranks):
    def run():
        weight = torch.ones(1, requires_grad=True)
        names = [(f"dense_{hvd.rank()}", weight)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), names)
        hvd.barrier()
        weight.sum().backward()
        with pytest.raises(hvd.HorovodInternalError) as caught:
            optimizer.step()
        hvd.shutdown()
        return str(caught.value)

    env = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 1, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 4}
    errors = "".join(on_ranks(2, run, env=env))
    assert "dense_0" in errors
    assert "dense_1" in errors
