"""Bad input raises on every rank that would wait, changes nothing, and leaves the job usable."""

import copy
import functools
import io
import pickle

import pytest
import torch

import horovod.torch as hvd
from hvd import parallel
from hvd.parallel import SGD, Bags, RMSProp, ShardedEmbeddingTables, Table
from tests.parallel.support import close, parallel_model, plain_copy, plain_model, process_set
from tests.parallel.tables import backward, build, configuration

Row = parallel.RowParallelLinear


def refused_everywhere(kind, message, call, good, bad):
    """`call(bad)` on the last rank only, and then on all."""
    for wrong in hvd.rank() == hvd.size() - 1, True:
        with pytest.raises(kind, match=message):
            call(bad if wrong else good)


def test_bad_layers(on_ranks):
    def run():
        def row(k=2, size=(2, 3), **options):
            return Row(size, k, name="down", **options)

        for kind, message, bad in [
            (ValueError, r"3 partitions do not divide 4 ranks.*\[1, 2, 4\]", {"k": 3}),
            (ValueError, "down on rank .: the number of partitions is 0", {"k": 0}),
            (ValueError, "size is 4", {"size": 4}),
            (ValueError, "features is -1", {"size": (4, -1)}),
            (ValueError, r"shape \(2, 3\). Pass .* \(3, 2\)", {"param_attr": torch.ones(2, 3)}),
            (TypeError, "bias_attr is a str", {"bias_attr": "zeros"}),
        ]:
            refused_everywhere(kind, message, lambda options: row(**options), {}, bad)
        embedding = parallel.ParallelEmbedding
        refused_everywhere(ValueError, "rank is 7", lambda r: embedding(4, 4, r, 2), None, 7)
        with pytest.raises(ValueError, match="partitions is 2 on rank 0 and 4 on rank 3"):
            row(4 if hvd.rank() == 3 else 2)
        with pytest.raises(ValueError, match=r"size is \(2, 1\) on rank 0 and \(2, 2\) on rank 1"):
            row(size=(2, 1 + hvd.rank()))
        pair = process_set([0, 1])
        with pytest.raises(ValueError, match="do not fit" if pair.included() else "not a member"):
            row(4, process_set=pair)
        with pytest.raises(ValueError, match="Set full tensors with load_full_state_dict"):
            row().weight = torch.nn.Parameter(torch.ones(3, 2))

    on_ranks(4, run)


def test_bad_inputs_to_layers(on_ranks):
    def run():
        model = parallel_model(3)
        hvd.broadcast_parameters(model.state_dict(), 0)
        ids, x = torch.arange(11), torch.ones(2, 5).double()
        for kind, message, layer, good, bad in [
            (IndexError, "11 among the ids is out of range. Pass 0 to 10", model, ids, ids + 1),
            (IndexError, "-1 among the ids", model, ids, ids - 1),
            (TypeError, "float32 for the ids", model, ids, ids.float()),
            (ValueError, r"shape \(2, 4\). Its last size must be 5", model[5], x, x[:, :4]),
            (ValueError, "last size must be 5", Row((5, 2), 3).double(), x, x[:, :4]),
            (RuntimeError, "dtype", model[5], x, x.float()),
        ]:
            refused_everywhere(kind, message, layer, good, bad)
        with pytest.raises(hvd.HorovodInternalError, match="Mismatched shapes"):
            model[5](x[: 1 + hvd.rank() % 2])

        def entropy(options):
            return parallel.vocab_parallel_cross_entropy(x, **{"target": ids[:2]} | options)

        for kind, message, bad in [
            (ValueError, "one target for each row", {"target": ids}),
            (ValueError, "reduction is 'max'", {"reduction": "max"}),
            (ValueError, "label_smoothing is 2", {"label_smoothing": 2}),
            (IndexError, "15 among the targets .* 0 to 14", {"target": ids[:2] + 14}),
        ]:
            refused_everywhere(kind, message, entropy, {}, bad)
        with pytest.raises(ValueError, match=r"the targets differ among ranks \[0, 1, 2\]"):
            entropy({"target": ids[:2] + hvd.rank()})
        close(model(ids), plain_copy(model)(ids))

    on_ranks(3, run)


def test_bad_states_and_optimizers(on_ranks):
    def run():
        model, state = parallel_model(2), plain_model().state_dict()
        before = copy.deepcopy(model.state_dict())
        for kind, message, bad in [
            (ValueError, r"5.bias has shape \(6,\)", state | {"5.bias": torch.ones(6)}),
            (ValueError, r"the unknown \['more'\]", state | {"more": torch.ones(6)}),
            (TypeError, "state is a NoneType", None),
        ]:
            load = parallel.load_full_state_dict
            refused_everywhere(kind, message, functools.partial(load, model), state, bad)
        close(model.state_dict(), before, atol=0)
        with pytest.raises(NotImplementedError, match="op=Adasum does not work on parallel"):
            hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), op=hvd.Adasum)
        with pytest.raises(NotImplementedError, match="LBFGS"):
            hvd.DistributedOptimizer(torch.optim.LBFGS(model.parameters()))
        with pytest.raises(ValueError, match="root_rank is 2"):
            hvd.broadcast_parameters(model.state_dict(), 2)
        others = pickle.loads(hvd.allgather_object(pickle.dumps(model))[1 - hvd.rank()])
        with pytest.raises(ValueError, match=f"was made for rank {1 - hvd.rank()}"):
            others(torch.arange(3))

    on_ranks(2, run)


def test_another_ranks_shard_is_not_loaded(on_ranks):
    def from_root(state):
        file = io.BytesIO()
        torch.save(state, file)
        return torch.load(io.BytesIO(hvd.broadcast_object(file.getvalue())))

    def run():
        for model in Row((4, 4), 2), ShardedEmbeddingTables([Table("t", 4, 2, SGD(1))]):
            before = copy.deepcopy(model.state_dict())
            roots = from_root(before)
            if hvd.rank() == 1:
                with pytest.raises(ValueError, match=r"weight is shard 0 of 2, .* shard 1 of 2"):
                    model.load_state_dict(roots)
            close(model.state_dict(), before, atol=0)
            model.load_state_dict(before)
            parallel.load_full_state_dict(model, from_root(parallel.full_state_dict(model)))
            close(model.state_dict(), before, atol=0)

    on_ranks(2, run)


def test_bad_lookups(on_ranks):
    def run():
        tables, ids = build(), torch.arange(4)
        for kind, message, bad in [
            (IndexError, "'item' on rank .: 67 among the ids .* 0 to 66", {"item": ids + 64}),
            (IndexError, "-1 among the ids", {"user": Bags(ids.view(2, 2) - 1)}),
            (TypeError, "got list for the ids", {"item": [1]}),
            (TypeError, "Pass a dict", ids),
            (ValueError, "'items' on rank .: unknown", {"items": ids}),
            (ValueError, "either lengths or offsets", {"item": Bags(ids)}),
            (ValueError, "either lengths or offsets", {"item": Bags(ids, ids, ids)}),
            (ValueError, "the lengths are", {"item": Bags(ids, ids)}),
            (ValueError, "the lengths are", {"item": Bags(ids, torch.tensor([5, -1]))}),
            (ValueError, "the offsets are", {"item": Bags(ids, offsets=ids + 1)}),
            (ValueError, r"got \(3,\) for the weights", {"item": Bags(ids, weights=ids[:3])}),
            (ValueError, "combiner is 'max'", {"item": Bags(ids[None], combiner="max")}),
        ]:
            refused_everywhere(kind, message, tables, {"item": ids}, bad)
        with pytest.raises(ValueError, match="learning_rate is nan"):
            tables.step(float("nan"))
        full = parallel.full_state_dict(tables)["shards.1.weight"]
        close(tables({"item": ids})["item"], full[ids])

    on_ranks(3, run)


def test_bad_loads_change_nothing(on_ranks):
    def run():
        tables = build()
        backward(tables, 1)
        place = {"num_shards": 2, "shard_id": hvd.rank(), "table_name": "items"}
        before = tables.retrieve_rmsprop_parameters(**place)
        good = dict.fromkeys(before._fields, torch.ones_like(before.ms)) | place

        def load(changes):
            tables.load_rmsprop_parameters(**good | changes)

        for message, bad in [
            ("Pass exactly one", {"table_id": 1}),
            ("Pass exactly one", {"table_name": ""}),
            ("no table 'item'", {"table_name": "item"}),
            ("no table 4", {"table_name": "", "table_id": 4}),
            ("'users' has Adagrad", {"table_name": "users"}),
            ("but this rank holds shard . of 2", {"shard_id": 1 - hvd.rank()}),
            ("num_shards is 3", {"num_shards": 3}),
            (r"mom has shape \(67, 4\)", {"mom": torch.ones(67, 4)}),
            (r"gradient_accumulators has shape \(4,\)", {"gradient_accumulators": torch.ones(4)}),
            ("ms is on the meta device", {"ms": before.ms.to("meta")}),
        ]:
            refused_everywhere(ValueError, message, load, {}, bad)
        close(tables.retrieve_rmsprop_parameters(**place), before, atol=0)

        tables = ShardedEmbeddingTables()
        for call in load, tables, tables.save:
            with pytest.raises(RuntimeError, match="Call configure first"):
                call({})
        tables.configure(configuration())
        load({})
        assert tables.shards[1].mom.eq(1).all()
        with pytest.raises(RuntimeError, match="it has been called"):
            tables.configure(configuration())

    on_ranks(2, run)


def test_bad_configurations(on_ranks):
    def run():
        table = Table("t", 4, 2, None)
        for message, bad in [
            ("each name once", ([table, table],)),
            ("one or more", ([],)),
            ("uses the table 'u'", ([table], {"f": "u"})),
            ("initializer has shape", ([Table("t", 4, 2, None, initializer=torch.ones(2, 2))],)),
        ]:
            refused_everywhere(
                ValueError, message, lambda args: ShardedEmbeddingTables(*args), ([table],), bad
            )
        with pytest.raises(ValueError, match=r"num_embeddings=4.* on rank 0 .*num_embeddings=5"):
            ShardedEmbeddingTables([Table("t", 4 + hvd.rank(), 2, None)])

    on_ranks(2, run)
    for message, call in [
        ("num_embeddings is 0", lambda: Table("t", 0, 2, None)),
        ("sharding is 'hash'", lambda: Table("t", 4, 2, None, sharding="hash")),
        ("optimizer is 'sgd'", lambda: Table("t", 4, 2, "sgd")),
        ("learning_rate is -1", lambda: SGD(-1)),
        ("rho is 2", lambda: RMSProp(1, 2)),
        ("initial_accumulator is 0", lambda: parallel.Adagrad(1, 0)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
