"""The calls that do arithmetic, each as a `Plan`."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from hvd._c10d.call import BadArgument, Call, Members, only, pairs, require_elements
from hvd._c10d.tensors import joined, spread
from hvd._collectives import as_allgather
from hvd._common import ops

_OPS = {
    int(getattr(ReduceOp.RedOpType, name)): op
    for name, op in {
        "SUM": ops.Sum,
        "AVG": ops.Average,
        "PRODUCT": ops.Product,
        "MIN": ops.Min,
        "MAX": ops.Max,
        "BAND": ops.BitwiseAnd,
        "BOR": ops.BitwiseOr,
        "BXOR": ops.BitwiseXor,
    }.items()
}
_PREMUL_SUM = int(ReduceOp.RedOpType.PREMUL_SUM)  # type: ignore[attr-defined]


def all_reduce(members: Members, tensors: list[Tensor], _: list[Tensor], opts: Any) -> Call:
    op, factor = _reduction(opts)
    if len(tensors) == 1 and tensors[0].is_sparse:
        return _sparse_allreduce(members, tensors[0], op, factor)
    return Call("allreduce", tensors, tensors, op, factor)


def reduce(members: Members, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Call:
    root = members.world_rank("destination", opts.rootRank)
    return Call("reduce", outputs or inputs, outputs or None, *_reduction(opts), root)


def reduce_scatter_tensor(
    members: Members, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> Call:
    for output, source in pairs(outputs, inputs):
        require_elements("the input", source, output.numel() * members.size)
    return Call("reducescatter", inputs, outputs, *_reduction(opts))


def reduce_scatter(
    members: Members, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> Call:
    output = only(outputs)
    members.require_one_each("input", inputs, output)
    require_elements("the output", output, inputs[members.rank].numel())
    if all(source.numel() == output.numel() for source in inputs):
        return Call("reducescatter", [joined(inputs)], outputs, *_reduction(opts))
    # The engine scatters only equal parts. This way it also compares the ranks' sizes.
    call = Call("allreduce", [source.reshape(-1) for source in inputs], None, *_reduction(opts))
    call.finish = lambda sums: spread(sums[members.rank], outputs)
    return call


def _reduction(opts: Any) -> tuple[int, float]:
    """The engine's op, and the factor for each rank's term."""
    given = opts.reduceOp
    kind = given.op.value
    if kind == _PREMUL_SUM:
        return ops.Sum, float(given.__getstate__()[1])  # older releases have no `factor`
    if kind not in _OPS:
        raise BadArgument(f"the op is {given.op}. Pass another, such as ReduceOp.SUM.")
    return _OPS[kind], 1.0


def _sparse_allreduce(members: Members, tensor: Tensor, op: int, factor: float) -> Call:
    if op not in (ops.Sum, ops.Average):
        raise BadArgument(f"a sparse tensor has no {ops.NAMES[op]}. Use SUM, or make it dense.")
    parts, assemble = as_allgather(tensor.detach().coalesce(), op, factor, 1.0, members.size)

    @torch.no_grad()
    def finish(gathered: list[Any]) -> None:
        tensor.copy_(assemble(gathered).coalesce())

    return Call("allgather", parts, flat=False, finish=finish)
