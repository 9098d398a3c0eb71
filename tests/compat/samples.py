"""What pin.py stores for torch, and the same work done by one process without hvd.

Stored files were made from these recipes, so add recipes and change none.
"""

import collections

import numpy as np
import torch
from torch import nn

import hvd
import hvd.torch
from hvd import exceptions, parallel, train


def wave(*shape, phase=0):
    """Values that no random number generator has a say in."""
    return (torch.arange(1, torch.Size(shape).numel() + 1).double() + phase).sin().view(shape)


def filled(model):
    model.double()
    for phase, parameter in enumerate(model.parameters()):
        parameter.data = wave(*parameter.shape, phase=phase) / 2
    return model


def adam(model):
    # With a large eps the gradient's scale matters, to which Adam is otherwise blind.
    return torch.optim.Adam(model.parameters(), lr=0.05, eps=0.1)


# Values

IDS = torch.tensor([0, 4, 4, 1])
TABLE_OPTIMIZERS = {
    "sgd": (parallel.SGD, {"learning_rate": 0.3}),
    "adagrad": (parallel.Adagrad, {"learning_rate": 0.2, "initial_accumulator": 0.4}),
    "rmsprop": (
        parallel.RMSProp,
        {"learning_rate": 0.1, "rho": 0.8, "momentum": 0.5, "epsilon": 0.01, "initial_ms": 0.3},
    ),
}
# Each one's class, and its arguments, which it shows as attributes.
VALUES = TABLE_OPTIMIZERS | {
    "slices": (
        hvd.IndexedSlices,
        {"values": wave(4, 2), "indices": IDS, "dense_shape": (5, 2)},
    ),
    "sampler": (
        hvd.torch.elastic.ElasticSampler,
        {"dataset": [7] * 6, "shuffle": False, "seed": 3},
    ),
    "column": (parallel.ColumnSplit, {"gather_out": False, "fused": (4,), "heads": 2}),
    "row": (parallel.RowSplit, {"input_is_parallel": True, "heads": 2}),
    "vocab": (parallel.VocabSplit, {}),
    "heads": (parallel.HeadSplit, {"heads": 2, "attributes": ["width"]}),
    "table": (
        parallel.Table,
        {"name": "t", "num_embeddings": 5, "embedding_dim": 2, "optimizer": parallel.SGD(0.5)}
        | {"combiner": "sqrtn", "sharding": "mod", "initializer": wave(5, 2)},
    ),
    "bags": (
        parallel.Bags,
        {"ids": IDS, "lengths": torch.tensor([1, 3]), "offsets": None}
        | {"weights": wave(4), "combiner": "sum"},
    ),
    "rmsprop parameters": (
        parallel.RMSPropParameters,
        {"parameters": wave(1), "ms": wave(2), "mom": wave(3), "gradient_accumulators": wave(4)},
    ),
    "epoch": (
        train.EpochResult,
        {"epoch": 3, "training_loss": 0.5, "validation_loss": 0.75}
        | {"smoothed_loss": None, "learning_rate": 0.1},
    ),
}
COMPRESSORS = "none", "fp16", "bf16"
ERRORS = {
    "internal": (exceptions.HorovodInternalError, "a rank has left"),
    "hosts": (exceptions.HostsUpdatedInterrupt, True),
    "checkpoint": (train.CheckpointError, "a file is missing"),
}


def make(kind, arguments):
    return kind(**arguments)


def values():
    return (
        {name: make(*recipe) for name, recipe in VALUES.items()}
        | {name: getattr(hvd.Compression, name) for name in COMPRESSORS}
        | {"compression": hvd.Compression, "op": hvd.Sum, "set": hvd.ProcessSet([1])}
    )


def all_values():
    """Also those that `weights_only` cannot load."""
    errors = {name: kind(argument) for name, (kind, argument) in ERRORS.items()}
    return values() | errors | {"global set": hvd.global_process_set}


def loop_state():
    """Every kind of value that a checkpoint's `state` takes."""
    return {
        "plain": [None, True, 3, 0.5, float("inf"), "text", b"\0\xff", (1, [2]), {4: "key"}],
        "containers": [collections.OrderedDict(b=1, a=2), collections.Counter("aab")],
        "numpy": [np.arange(3, dtype=np.int16), np.float32(1.5)],
        "tensors": [wave(2).bfloat16(), wave(2) * 1j, wave(2, 2).to_sparse()],
    }


# A model with every kind of parallel layer

TABLES = {"sgd": "div", "adagrad": "mod", "rmsprop": "div", "frozen": "mod"}  # by sharding


class Transposed(nn.Module):
    """Does what Hugging Face's Conv1D does, which is slow to import."""

    def __init__(self, outputs, inputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, input):
        return input @ self.weight + self.bias


def plain_layers(transposed=Transposed):
    built = [nn.Embedding(5, 2), nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)]
    built += [nn.Linear(2, 3, bias=False), nn.Linear(3, 2), nn.Linear(2, 2)]
    converted = [nn.Embedding(5, 2, padding_idx=4), nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 2)]
    converted += [transposed(2, 2), nn.Linear(2, 5, bias=False)]
    converted[-1].weight = converted[0].weight
    layers = {"built": nn.Sequential(*built), "converted": nn.Sequential(*converted)}
    return filled(nn.ModuleDict(layers))


def parallel_model(transposed):
    """Of torch's and hvd's classes alone, so that a pickle names nothing of the tests."""
    model, size = plain_layers(transposed), hvd.size()
    state = model["built"].state_dict()
    model["built"] = nn.Sequential(
        parallel.ParallelEmbedding(5, 2, name="words"),
        parallel.ColumnParallelLinear((2, 3), size, gather_out=False),
        nn.Tanh(),
        parallel.RowParallelLinear((3, 2), size, input_is_parallel=True),
        parallel.ColumnParallelLinear((2, 3), bias_attr=False, process_set=hvd.global_process_set),
        parallel.RowParallelLinear((3, 2), size),
        parallel.ColumnParallelLinear((2, 2)),
    ).double()
    parallel.load_full_state_dict(model["built"], state)
    plan = {"0": parallel.VocabSplit(), "1": parallel.ColumnSplit(fused=2)}
    plan |= {"3": parallel.RowSplit(), "5": parallel.ColumnSplit()}
    if transposed is not Transposed:
        plan["4"] = parallel.ColumnSplit()
    parallel.parallelize(model["converted"], plan)
    model["tables"] = tables()
    return model


def tables():
    optimizers = {name: make(*recipe) for name, recipe in TABLE_OPTIMIZERS.items()}
    configs = [
        parallel.Table(name, 5, 2, optimizers.get(name), "sum", sharding, wave(5, 2))
        for name, sharding in TABLES.items()
    ]
    features = {f"{name} ids": name for name in TABLES}
    return parallel.ShardedEmbeddingTables(configs, features, dtype=torch.float64)


def layers_loss(model):
    return model["built"](IDS).sin().sum() + model["converted"](IDS).sin().sum()


def tables_loss(module):
    vectors = module({f"{name} ids": parallel.Bags(IDS.view(2, 2)) for name in TABLES})
    return sum(each.sin().sum() for each in vectors.values())


def step_model(model, optimizer):
    """All ranks pass the same batch. Returns the loss."""
    loss = layers_loss(model) + tables_loss(model["tables"])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    model["tables"].step()
    return loss.item()


def tables_alone(steps):
    """The last step's loss and the full state, by the manual's formulas."""
    total, state, rows = 0, {}, IDS.unique()
    for number, name in enumerate(TABLES):
        w = wave(5, 2)
        a, ms, mom = (torch.full_like(w, value) for value in (0.4, 0.3, 0))
        for _ in range(steps):
            leaf = w.clone().requires_grad_()
            loss = leaf[IDS.view(2, 2)].sum(1).sin().sum()
            g = torch.autograd.grad(loss, leaf)[0][rows]
            a[rows] += g * g
            ms[rows] = 0.8 * ms[rows] + 0.2 * g * g
            mom[rows] = 0.5 * mom[rows] + 0.1 * g / (ms[rows] + 0.01).sqrt()
            changes = {"sgd": 0.3 * g, "adagrad": 0.2 * g / a[rows].sqrt(), "rmsprop": mom[rows]}
            w[rows] -= changes.get(name, 0)
        slots = {"adagrad": {"accumulators": a}, "rmsprop": {"ms": ms, "mom": mom}}.get(name, {})
        state |= {f"shards.{number}.{key}": each for key, each in {"weight": w, **slots}.items()}
        total += loss.item()
    return total, state


def model_alone(steps):
    """The last step's loss and the full state."""
    model = plain_layers()
    optimizer = adam(model)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = layers_loss(model)
        loss.backward()
        optimizer.step()
    other_loss, state = tables_alone(steps)
    state = model.state_dict() | {f"tables.{key}": each for key, each in state.items()}
    return loss.item() + other_loss, state


# Data parallelism

WRAPPERS = {
    "plain": {},
    "tuned": {"op": hvd.Sum, "backward_passes_per_step": 2, "sparse_as_dense": True}
    | {"compression": hvd.Compression.fp16, "groups": 2},
    "predivided": {"gradient_predivide_factor": 4.0},
    "sharded": {"shard_state": True},
    "adasum": {"op": hvd.Adasum},
    "subset": {},
}
SERVERS = {
    "local": train.LocalParameterServer,
    "allreduce": train.AllreduceParameterServer,
    "sharded": train.ShardedParameterServer,
}
DEVICES = "cpu:0", "cpu:1"


def network():
    return filled(nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1, bias=False)))


def batch(step, rank, part=0):
    return wave(4, 3, phase=step + 10 * rank + 100 * part)


def wrapped(kind):
    model, options = network(), WRAPPERS[kind]
    if kind == "subset":
        options = {"process_set": hvd.add_process_set([0])}
    if kind == "predivided":
        options = options | {"groups": [list(model[0].parameters())]}
    return model, hvd.DistributedOptimizer(adam(model), model.named_parameters(), **options)


def step_wrapped(model, optimizer, step):
    for part in range(optimizer.backward_passes_per_step):
        model(batch(step, hvd.rank(), part)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def stored(kind):
    model, store = network(), train.ParameterStore(copy=True)
    store.set_parameter_server(SERVERS[kind](adam(model)), DEVICES)
    return model, store


def step_stored(model, store, step):
    for part, device in enumerate(DEVICES):
        store.call(model, device, batch(step, hvd.rank(), part)).square().mean().backward()
    store.update_all_parameters()


def mean(a, b):
    return (a + b) / 2


def sum_in_fp16(a, b):
    return (a.half().float() + b.half().float()).half().double()


def adasum(a, b):
    dot = (a * b).sum()
    return (1 - dot / (2 * a.square().sum())) * a + (1 - dot / (2 * b.square().sum())) * b


def replicas_alone(steps, gradients=mean, updates=None, parts=1, scale=1.0):
    """The parameters of each of two ranks, which combine their `gradients` or their `updates`."""
    models = network(), network()
    optimizers = list(map(adam, models))
    pairs = list(zip(*(model.parameters() for model in models), strict=True))
    for step in range(steps):
        before = [a.detach().clone() for a, _ in pairs]
        for rank, model in enumerate(models):
            model.zero_grad()
            for part in range(parts):
                (model(batch(step, rank, part)).square().mean() * scale).backward()
        for a, b in pairs if gradients else ():
            a.grad, b.grad = gradients(a.grad, b.grad), gradients(a.grad, b.grad)
        for optimizer in optimizers:
            optimizer.step()
        for (a, b), old in zip(pairs, before, strict=True) if updates else ():
            a.data = old + updates(a.data - old, b.data - old)
            b.data = a.data.clone()
    return [list(model.parameters()) for model in models]


def normalised():
    """A SyncBatchNorm that has seen one batch on each rank."""
    layer = filled(hvd.torch.SyncBatchNorm(3, momentum=0.3))
    layer(batch(0, hvd.rank()))
    return layer


# Elastic states


class Tally(hvd.elastic.State):
    """A state of the user's own."""

    def __init__(self, count):
        super().__init__()
        self.count = count

    def save(self):
        self.saved = self.count, hvd.Compression.fp16, hvd.rank

    def restore(self):
        self.count = self.saved[0]

    def sync(self):
        self.count = hvd.broadcast_object(self.count)


def torch_state(kind, **more):
    """It has a value for every built-in handler."""
    model, optimizer = wrapped(kind)
    sampler = hvd.torch.elastic.ElasticSampler(range(8), shuffle=False)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    return hvd.torch.elastic.TorchState(
        model, optimizer, sampler=sampler, scheduler=scheduler, **more
    )
