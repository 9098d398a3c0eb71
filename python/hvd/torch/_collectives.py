"""The differentiable collectives. Where nothing records them they are hvd's own.

The rules are Horovod's. For allgather, broadcast and reducescatter they differ from the true
adjoint by a factor of the number of ranks. Backward collectives are unnamed.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hvd import _collectives, _runtime
from hvd._common import Average, explain, ops
from hvd._compression import Compression
from hvd._process_set import ProcessSet, global_process_set
from hvd.torch._autograd import Rule, Tensors, compressed, differentiable, is_recorded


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
    """`hvd.allreduce`, differentiable with `Sum`, `Average`, `Min` and `Max`.

    A sum's or an average's gradient is the same allreduce of the output's. An extreme's is the
    scaled sum of the output's, shared among the ranks that hold that extreme.
    """
    if average is not None:
        op = ops.resolve("allreduce", op, average)
    arguments = op, prescale_factor, postscale_factor, process_set
    if not is_recorded(tensor):
        return _collectives.allreduce(tensor, None, name, compression, *arguments)

    def run(sent: Tensors) -> tuple[Tensors, Rule]:
        reduced = _collectives.allreduce(sent[0], None, name, Compression.none, *arguments)
        return [reduced], _allreduce_rule(sent, *arguments)

    return compressed("allreduce", compression, [tensor], run)[0]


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
    if not any(map(is_recorded, tensors)):
        return _collectives.grouped_allreduce(tensors, None, name, compression, *arguments)

    def run(sent: Tensors) -> tuple[Tensors, Rule]:
        reduced = _collectives.grouped_allreduce(sent, None, name, Compression.none, *arguments)
        return reduced, _allreduce_rule(sent, *arguments)

    return compressed("allreduce", compression, tensors, run)


def allgather(
    tensor: Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`hvd.allgather`. Its gradient is this rank's rows of the average gradient."""
    _require_rows([tensor])
    if not is_recorded(tensor):
        return _collectives.allgather(tensor, name, process_set, out=out)
    refuse_out("allgather", out)

    def run(inputs: Tensors) -> tuple[Tensors, Rule]:
        gathered = _collectives.allgather(inputs[0], name, process_set)
        return [gathered], partial(_own_rows, [len(inputs[0])], process_set)

    return differentiable("allgather", [tensor], run)[0]


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    """`allgather` of several tensors as one request."""
    tensors = list(tensors)
    _require_rows(tensors)
    if not any(map(is_recorded, tensors)):
        return _collectives.grouped_allgather(tensors, name, process_set)

    def run(inputs: Tensors) -> tuple[Tensors, Rule]:
        gathered = _collectives.grouped_allgather(inputs, name, process_set)
        return gathered, partial(_own_rows, list(map(len, inputs)), process_set)

    return tuple(differentiable("allgather", tensors, run))


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`hvd.broadcast`. Its gradient is the average gradient on the root, and zeros elsewhere."""
    if not is_recorded(tensor):
        return _collectives.broadcast(tensor, root_rank, name, process_set)

    def rule(grads: Tensors) -> Tensors:
        mean = allreduce(grads[0], process_set=process_set)
        # Not a fresh tensor of zeros: in a second derivative every rank must reach the allreduce.
        return [mean.where(torch.tensor(_runtime.rank() == root_rank, device=mean.device), 0)]

    def run(inputs: Tensors) -> tuple[Tensors, Rule]:
        return [_collectives.broadcast(inputs[0], root_rank, name, process_set)], rule

    return differentiable("broadcast", [tensor], run)[0]


def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Any:
    """`hvd.alltoall`. Each row's gradient returns to where the row came from."""
    if not is_recorded(tensor):
        return _collectives.alltoall(tensor, splits, name, process_set, out=out)
    refuse_out("alltoall", out)

    def run(inputs: Tensors) -> tuple[Tensors, Rule]:
        sent, counts = inputs if len(inputs) > 1 else (inputs[0], splits)
        received, received_splits = _collectives.synchronize(
            _collectives.alltoall_async(sent, counts, name, process_set)
        )
        rule = partial(_returned, received_splits.tolist(), len(sent), process_set)
        return [received, received_splits], rule

    # As an input, so that a trace does not take the splits for constants.
    inputs = [tensor, splits] if isinstance(splits, Tensor) else [tensor]
    received, received_splits = differentiable("alltoall", inputs, run)
    return received if splits is None else (received, received_splits)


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
    """`hvd.reducescatter`, differentiable with `Sum` and `Average`.

    Its gradient is the gathered gradients, times the scale factors, and for `Sum` times the number
    of ranks.
    """
    arguments = op, process_set, prescale_factor, postscale_factor
    if not is_recorded(tensor):
        return _collectives.reducescatter(tensor, name, compression, *arguments, out=out)
    refuse_out("reducescatter", out)

    def run(sent: Tensors) -> tuple[Tensors, Rule]:
        share = _collectives.reducescatter(sent[0], name, Compression.none, *arguments)
        return [share], lambda grads: _gathered(grads, *arguments)

    return compressed("reducescatter", compression, [tensor], run)[0]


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
    if not any(map(is_recorded, tensors)):
        return _collectives.grouped_reducescatter(tensors, name, compression, *arguments)

    def run(sent: Tensors) -> tuple[Tensors, Rule]:
        shares = _collectives.grouped_reducescatter(sent, name, Compression.none, *arguments)
        return shares, lambda grads: _gathered(grads, *arguments)

    return compressed("reducescatter", compression, tensors, run)


def refuse_out(operation: str, out: Tensor | None) -> None:
    if out is not None:
        problem = "no gradient flows through out, and no trace records it. Drop out, or detach."
        raise ValueError(explain(operation, problem))


def _require_rows(tensors: Tensors) -> None:
    if any(getattr(tensor, "ndim", None) == 0 for tensor in tensors):  # hvd refuses non-tensors
        problem = "a 0-d tensor has no rows to gather. Pass tensor.unsqueeze(0)."
        raise IndexError(explain("allgather", problem))


def _allreduce_rule(
    inputs: Tensors, op: int | None, prescale: float, postscale: float, process_set: ProcessSet
) -> Rule:
    is_extreme = op in (ops.Min, ops.Max)
    sign = -1 if prescale < 0 else 1
    values = [sign * tensor.detach() for tensor in inputs] if is_extreme else []
    scaled = partial(grouped_allreduce, prescale_factor=prescale, postscale_factor=postscale)

    def rule(grads: Tensors) -> Tensors:
        if not is_extreme:
            require_linear("allreduce", op)
            return scaled(grads, op=op, process_set=process_set)
        # The ranks that hold the extreme share its gradient, as in torch.amax.
        totals = scaled(grads, op=ops.Sum, process_set=process_set)
        extremes = grouped_allreduce(values, op=op, process_set=process_set)
        own = [(value == extreme).int() for value, extreme in zip(values, extremes, strict=True)]
        ties = grouped_allreduce(own, op=ops.Sum, process_set=process_set)
        return [total * is_own / n for total, is_own, n in zip(totals, own, ties, strict=True)]

    return rule


def require_linear(operation: str, op: int | None) -> None:
    if op is not None and op not in (ops.Sum, Average):
        problem = f"op={ops.NAMES[op]} has no gradient. Use Sum or Average, or detach the input."
        raise NotImplementedError(explain(operation, problem))


def _own_rows(rows: list[int], process_set: ProcessSet, grads: Tensors) -> Tensors:
    means = grouped_allreduce(grads, process_set=process_set)
    everyones = _collectives.allgather(torch.tensor([rows], device="cpu"), process_set=process_set)
    starts = everyones[: process_set.rank()].sum(0).tolist()
    return [mean.narrow(0, *span) for mean, *span in zip(means, starts, rows, strict=True)]


def _returned(
    received_splits: list[int], rows: int, process_set: ProcessSet, grads: Tensors
) -> list[Tensor | None]:
    """The gradients of an alltoall's tensor, which had `rows`, and of its splits."""
    grad, _ = alltoall(grads[0], received_splits, None, process_set)
    unsent = rows - len(grad)
    return [torch.cat([grad, grad.new_zeros((unsent, *grad.shape[1:]))]) if unsent else grad, None]


def _gathered(
    grads: Tensors, op: int, process_set: ProcessSet, prescale: float, postscale: float
) -> Tensors:
    require_linear("reducescatter", op)
    factor = prescale * postscale * ((process_set.size() or 1) if op == ops.Sum else 1)
    scaled = grads if factor == 1 else [grad * factor for grad in grads]
    return grouped_allgather(scaled, process_set=process_set)
