"""Cases for horovod.torch. Those on which Horovod hangs cannot be here."""

import pickle

import torch
from torch import nn

import horovod.torch as hvd
from tests.compat.horovod.cases import Cases

cases = Cases()

DTYPES = ["int32", "int64", "float16", "float32", "float64"]
OPS = ["Average", "Sum", "Min", "Max", "Product"]


def plain(tensor):
    values = tensor.detach().to_dense().tolist()
    return [str(tensor.dtype), str(tensor.layout), list(tensor.shape), values]


def data(*shape, dtype="float32", seed=0):
    """Small whole numbers that differ between ranks, so that every dtype holds results exactly."""
    count = torch.Size(shape).numel()
    values = (torch.arange(count) * (3 + hvd.rank()) + seed + 2 * hvd.rank()) % 7 - 3
    return values.view(shape).to(getattr(torch, dtype))


# Collectives


@cases(dtype=DTYPES, op=OPS)
def allreduce(dtype, op):
    return hvd.allreduce(data(2, 3, dtype=dtype) * 3, op=getattr(hvd, op))


@cases(dtype=["int32", "float32"], op=OPS)
def scaled_allreduce(dtype, op):
    scales = {"prescale_factor": 1.5, "postscale_factor": 3.0}
    return hvd.allreduce(data(6, dtype=dtype), op=getattr(hvd, op), **scales)


@cases(call=["allreduce", "allreduce_", "allgather", "reducescatter"], form=["", "async"])
def grouped(call, form):
    tensors = [data(4, 2), data(5, dtype="float64")]
    if not form:
        return getattr(hvd, f"grouped_{call}")(tensors)
    name = f"grouped_{call.rstrip('_')}_async{'_' if call.endswith('_') else ''}"
    return hvd.synchronize(getattr(hvd, name)(tensors))


@cases(splits=["none", "list", "tensor", "async"])
def alltoall(splits):
    tensor, counts = data(2 * hvd.size(), 2), [(hvd.rank() + j) % 3 for j in range(hvd.size())]
    if splits == "async":
        return hvd.synchronize(hvd.alltoall_async(tensor))
    given = {"none": None, "list": counts, "tensor": torch.tensor(counts, dtype=torch.int32)}
    return hvd.alltoall(tensor, given[splits])


@cases(op=["Average", "Sum"])
def sparse_allreduce(op):
    return hvd.sparse_allreduce_async(data(3, 2).to_sparse(), "sparse", getattr(hvd, op))()


@cases()
def objects_and_handles():
    handle = hvd.allreduce_async(data(2))
    gathered = hvd.allgather_object({"rank": hvd.rank()})
    return gathered, hvd.broadcast_object([hvd.rank()], 1), *map(hvd.synchronize, [handle] * 2)


DIFFERENTIABLE = {
    "average": lambda t: hvd.allreduce(t),
    "scaled sum": lambda t: hvd.allreduce(t, op=hvd.Sum, prescale_factor=2.0, postscale_factor=3.0),
    "max": lambda t: hvd.allreduce(t, op=hvd.Max),
    "fp16": lambda t: hvd.allreduce(t, op=hvd.Sum, compression=hvd.Compression.fp16),
    "grouped allreduce": lambda t: torch.cat(hvd.grouped_allreduce([t, t * 2])),
    "allgather": lambda t: hvd.allgather(t[: 1 + hvd.rank()]),
    "grouped allgather": lambda t: torch.cat(hvd.grouped_allgather([t[: 1 + hvd.rank()], t * 2])),
    "broadcast": lambda t: hvd.broadcast(t, 1),
    "alltoall": lambda t: hvd.alltoall(t),
    "alltoall with splits": lambda t: hvd.alltoall(t, [0] * (hvd.size() - 2) + [2, 4])[0],
    "reducescatter": lambda t: hvd.reducescatter(t[:5]),
    "scaled reducescatter": lambda t: hvd.reducescatter(t, op=hvd.Sum, postscale_factor=2.0),
    "grouped reducescatter": lambda t: torch.cat(hvd.grouped_reducescatter([t, t * 2], op=hvd.Sum)),
}


@cases(collective=["max"], differs="Horovod gives every rank the greatest gradient")
@cases(collective=[name for name in DIFFERENTIABLE if name != "max"])
def gradient(collective):
    tensor = data(6, 2).requires_grad_()
    output = DIFFERENTIABLE[collective](tensor)
    output.backward(data(*output.shape, seed=1))
    return output, tensor.grad


def wrap(model=None, **options):
    model = model or network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)
    return hvd.DistributedOptimizer(optimizer, **options)


MISTAKES = {
    "shapes": lambda: hvd.allreduce(data(1 + hvd.rank())),
    "dtypes": lambda: hvd.allreduce(data(1, dtype=DTYPES[hvd.rank()])),
    "roots": lambda: hvd.broadcast(data(1), hvd.rank()),
    "root out of range": lambda: hvd.broadcast(data(1), 99),
    "op and average": lambda: hvd.allreduce(data(1), average=True, op=hvd.Sum),
    "0-d allgather": lambda: hvd.allgather(data()),
    "0-d grouped allgather": lambda: hvd.grouped_allgather([data()]),
    "0-d async allgather": lambda: hvd.synchronize(hvd.allgather_async(data())),
    "0-d reducescatter": lambda: hvd.reducescatter(data()),
    "excess splits": lambda: hvd.alltoall(data(2), [5] * hvd.size()),
    "float splits": lambda: hvd.alltoall(data(6), torch.ones(hvd.size())),
    "indivisible alltoall": lambda: hvd.alltoall(data(7)),
    "unknown handle": lambda: hvd.poll(10**6),
    "module as parameters": lambda: hvd.broadcast_parameters(nn.Linear(1, 1), 0),
    "unnamed parameters": lambda: wrap(named_parameters=network().named_parameters()),
    "bare named_parameters": lambda: wrap(named_parameters=network().parameters()),
    "no passes": lambda: wrap(backward_passes_per_step=0),
    "predivided sum": lambda: wrap(op=hvd.Sum, gradient_predivide_factor=2.0),
    "groups": lambda: wrap(groups=-1),
    "1-d batch norm": lambda: hvd.SyncBatchNorm(2)(data(2)),
}


@cases(kind=MISTAKES)
def mistake(kind):
    return MISTAKES[kind]()


# Training


def network():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    for seed, param in enumerate(model.parameters()):
        param.data = data(*param.shape, seed=seed) / 4
    hvd.broadcast_parameters(model.state_dict(), 0)
    return model


def backward(model, seed=0):
    model(data(5, 3, seed=seed)).square().mean().backward()


def weights(model):
    return [(param, param.grad) for param in model.parameters()]


OPTIONS = {
    "default": {},
    "sum": {"op": hvd.Sum},
    "max": {"op": hvd.Max},
    "two passes": {"backward_passes_per_step": 2},
    "predivided": {"gradient_predivide_factor": 4.0},
    "groups": {"groups": 2},
    "adasum": {"op": hvd.Adasum},
}


@cases(options=OPTIONS)
def training(options):
    model = network()
    optimizer = wrap(model, named_parameters=model.named_parameters(), **OPTIONS[options])
    for step in range(3):
        optimizer.zero_grad()
        for index in range(optimizer.backward_passes_per_step):
            backward(model, step + index)
        optimizer.step()
    return list(model.parameters())


@cases(skip=[True])
@cases(skip=[False], differs="Horovod sums the summed gradients again")
def clipping(skip):
    model = network()
    optimizer = wrap(model, op=hvd.Sum)
    backward(model)
    optimizer.synchronize()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    if skip:
        with optimizer.skip_synchronize():
            optimizer.step()
    else:
        optimizer.step()
    return weights(model)


@cases()
def unused_parameters():
    heads = nn.ModuleList(network() for _ in range(4))
    optimizer = wrap(heads)
    backward(heads[hvd.rank()])
    optimizer.step()
    return weights(heads)


@cases(sparse_as_dense=[False, True])
def sparse_training(sparse_as_dense):
    table = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=True)
    base = torch.optim.SGD(table.parameters(), lr=0.5)
    optimizer = hvd.DistributedOptimizer(base, sparse_as_dense=sparse_as_dense)
    table(torch.tensor([hvd.rank(), 4])).sum().backward()
    optimizer.step()
    return weights(table)


@cases()
def optimizer_state():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + hvd.rank())
    if hvd.rank() == 0:
        backward(model)
        optimizer.step()
    hvd.broadcast_optimizer_state(optimizer, 0)
    options = optimizer.param_groups[0]
    return optimizer.state_dict()["state"], options["lr"], options["betas"], weights(model)[0][1]


# The intended differences

REFUSED_BY_HOROVOD = {
    "bfloat16": lambda: hvd.allreduce(data(2, dtype="bfloat16")),
    "bool": lambda: hvd.broadcast(data(2, dtype="bool"), 0),
    "strides": lambda: hvd.allreduce(data(2, 3).t()),
    "reducescatter of Max": lambda: hvd.reducescatter(data(4), op=hvd.Max),
    "int64 splits": lambda: hvd.alltoall(data(6), torch.ones(hvd.size(), dtype=torch.int64)),
    "a generator of parameters": lambda: hvd.broadcast_parameters(network().parameters(), 0),
    "LBFGS state": lambda: hvd.broadcast_optimizer_state(torch.optim.LBFGS([data(1)]), 0),
    "set_to_none": lambda: wrap().zero_grad(set_to_none=True),
    "pickling": lambda: bool(pickle.dumps(wrap())),
    "SyncBatchNorm on the CPU": lambda: hvd.SyncBatchNorm(2)(data(3, 2)),
}


@cases(differs="Horovod raises, hvd does it", request=REFUSED_BY_HOROVOD)
def accepts(request):
    return REFUSED_BY_HOROVOD[request]()


@cases(differs="Horovod applies a closure's gradients unreduced")
def closure():
    model = network()
    optimizer = wrap(model, backward_passes_per_step=2)
    optimizer.step(lambda: backward(model))
    return list(model.parameters())


@cases(differs="Horovod takes a step to create the state")
def fresh_optimizer_state():
    model = network()
    hvd.broadcast_optimizer_state(torch.optim.AdamW(model.parameters(), lr=0.1), 0)
    return list(model.parameters())


@cases(differs="Horovod cuts a scheduler off from a loaded optimizer")
def schedule_after_loading():
    base = torch.optim.SGD(network().parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(base, 0.5)
    optimizer = hvd.DistributedOptimizer(base)
    optimizer.load_state_dict(optimizer.state_dict())
    scheduler.step()
    return optimizer.param_groups[0]["lr"]


@cases(differs="Horovod gives zeros to a parameter that was frozen after wrapping")
def frozen_later():
    model = network()
    optimizer = wrap(model)
    model[0].requires_grad_(False)
    backward(model)
    optimizer.step()
    return weights(model)


@cases(differs="Horovod's in-place calls go unnoticed by autograd")
def version_counter():
    return hvd.allreduce_(data(2).clone())._version


@cases(differs="Horovod sums float16 in float16")
def float16_overflow():
    return hvd.allreduce(torch.full((1,), 60000.0, dtype=torch.float16))


@cases(differs="Horovod raises AssertionError")
def more_passes_than_announced():
    model = network()
    optimizer = wrap(model, named_parameters=model.named_parameters())
    backward(model)
    backward(model, 1)
    optimizer.step()
    return weights(model)
