"""The differentiable collectives. Where no gradient is needed they are hvd's own.

The rules are Horovod's. For allgather, broadcast and reducescatter they differ from the true
adjoint by a factor of the number of ranks. Backward collectives are unnamed.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hvd import _collectives, _runtime
from hvd._common import Average, explain, ops
from hvd._compression import Compression
from hvd._process_set import ProcessSet, global_process_set
from hvd.torch._autograd import Tensors, compressed, differentiable, needs_gradient


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`hvd.allreduce`. Its gradient is the same allreduce of the output's gradient."""
    if average is not None:
        op = ops.resolve("allreduce", op, average)
    arguments = op, prescale_factor, postscale_factor, process_set
    if not needs_gradient(tensor):
        return _collectives.allreduce(tensor, None, name, compression, *arguments)

    def reduce(sent: Tensors) -> Tensors:
        return differentiable(
            sent,
            lambda inputs: [
                _collectives.allreduce(inputs[0], None, name, Compression.none, *arguments)
            ],
            lambda grads: [allreduce(grads[0], None, None, Compression.none, *arguments)],
        )

    return compressed(compression, [tensor], reduce)[0]


def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce` of several tensors as one request."""
    tensors = list(tensors)
    arguments = (
        ops.resolve("allreduce", op, average),
        prescale_factor,
        postscale_factor,
        process_set,
    )
    if not any(map(needs_gradient, tensors)):
        return _collectives.grouped_allreduce(tensors, None, name, compression, *arguments)

    def reduce(sent: Tensors) -> Tensors:
        return differentiable(
            sent,
            lambda inputs: _collectives.grouped_allreduce(
                inputs, None, name, Compression.none, *arguments
            ),
            lambda grads: grouped_allreduce(grads, None, None, Compression.none, *arguments),
        )

    return compressed(compression, tensors, reduce)


def allgather(
    tensor: Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`hvd.allgather`. Its gradient is this rank's rows of the average gradient."""
    rows = _rows_to_gather([tensor])
    if not needs_gradient(tensor):
        return _collectives.allgather(tensor, name, process_set, out=out)
    _refuse_out("allgather", out)
    return differentiable(
        [tensor],
        lambda inputs: [_collectives.allgather(inputs[0], name, process_set)],
        lambda grads: _own_rows(grads, rows, process_set),
    )[0]


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    """`allgather` of several tensors as one request."""
    tensors = list(tensors)
    rows = _rows_to_gather(tensors)
    if not any(map(needs_gradient, tensors)):
        return _collectives.grouped_allgather(tensors, name, process_set)
    gathered = differentiable(
        tensors,
        lambda inputs: _collectives.grouped_allgather(inputs, name, process_set),
        lambda grads: _own_rows(grads, rows, process_set),
    )
    return tuple(gathered)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`hvd.broadcast`. Its gradient is the average gradient on the root, and zeros elsewhere."""
    if not needs_gradient(tensor):
        return _collectives.broadcast(tensor, root_rank, name, process_set)

    def rule(grads: Tensors) -> Tensors:
        mean = allreduce(grads[0], process_set=process_set)
        # Not a fresh tensor of zeros: in a second derivative every rank must reach the allreduce.
        return [mean.where(torch.tensor(_runtime.rank() == root_rank, device=mean.device), 0)]

    return differentiable(
        [tensor],
        lambda inputs: [_collectives.broadcast(inputs[0], root_rank, name, process_set)],
        rule,
    )[0]


def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Any:
    """`hvd.alltoall`. Each row's gradient returns to where the row came from."""
    if not needs_gradient(tensor):
        return _collectives.alltoall(tensor, splits, name, process_set, out=out)
    _refuse_out("alltoall", out)
    shape, counts = tensor.shape, []

    def run(inputs: Tensors) -> Tensors:
        received, received_splits = _collectives.synchronize(
            _collectives.alltoall_async(inputs[0], splits, name, process_set)
        )
        counts.extend([received_splits, received_splits.tolist()])
        return [received]

    def rule(grads: Tensors) -> Tensors:
        grad, _ = alltoall(grads[0], counts[1], None, process_set)
        unsent = shape[0] - len(grad)
        return [torch.cat([grad, grad.new_zeros((unsent, *shape[1:]))]) if unsent else grad]

    (received,) = differentiable([tensor], run, rule)
    return received if splits is None else (received, counts[0])


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`hvd.reducescatter`. Its gradient is the gathered gradients, times the ranks for Sum."""
    arguments = op, process_set, prescale_factor, postscale_factor
    if not needs_gradient(tensor):
        return _collectives.reducescatter(tensor, name, compression, *arguments, out=out)
    _refuse_out("reducescatter", out)

    def reduce(sent: Tensors) -> Tensors:
        return differentiable(
            sent,
            lambda inputs: [
                _collectives.reducescatter(inputs[0], name, Compression.none, *arguments)
            ],
            lambda grads: _gathered(grads, *arguments),
        )

    return compressed(compression, [tensor], reduce)[0]


def grouped_reducescatter(
    tensors: Iterable[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` of several tensors as one request."""
    tensors = list(tensors)
    arguments = op, process_set, prescale_factor, postscale_factor
    if not any(map(needs_gradient, tensors)):
        return _collectives.grouped_reducescatter(tensors, name, compression, *arguments)

    def reduce(sent: Tensors) -> Tensors:
        return differentiable(
            sent,
            lambda inputs: _collectives.grouped_reducescatter(
                inputs, name, Compression.none, *arguments
            ),
            lambda grads: _gathered(grads, *arguments),
        )

    return compressed(compression, tensors, reduce)


def _refuse_out(operation: str, out: Tensor | None) -> None:
    if out is not None:
        problem = "no gradient flows through out, and the tensor needs one. Drop out, or detach."
        raise ValueError(explain(operation, problem))


def _rows_to_gather(tensors: Tensors) -> list[int]:
    shapes = [getattr(tensor, "shape", (0,)) for tensor in tensors]  # hvd refuses non-tensors
    if not all(shapes):
        problem = "a 0-d tensor has no rows to gather. Pass tensor.unsqueeze(0)."
        raise IndexError(explain("allgather", problem))
    return [shape[0] for shape in shapes]


def _own_rows(grads: Tensors, rows: list[int], process_set: ProcessSet) -> Tensors:
    means = grouped_allreduce(grads, process_set=process_set)
    everyones = _collectives.allgather(torch.tensor([rows], device="cpu"), process_set=process_set)
    starts = everyones[: process_set.rank()].sum(0).tolist()
    return [mean.narrow(0, *span) for mean, *span in zip(means, starts, rows, strict=True)]


def _gathered(
    grads: Tensors, op: int, process_set: ProcessSet, prescale: float, postscale: float
) -> Tensors:
    if op not in (ops.Sum, Average, None):
        problem = f"op={ops.NAMES[op]} has no gradient. Use Sum or Average, or detach the input."
        raise NotImplementedError(explain("reducescatter", problem))
    factor = prescale * postscale * ((process_set.size() or 1) if op == ops.Sum else 1)
    scaled = grads if factor == 1 else [grad * factor for grad in grads]
    return grouped_allgather(scaled, process_set=process_set)
