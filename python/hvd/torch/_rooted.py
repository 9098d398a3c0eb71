"""The differentiable forms of reduce, gather and scatter. Their rules are the true adjoints.

Every rank has a part in the backward pass. So where autograd records a call, a rank that would get
None gets a tensor with no elements, from which to start that pass.
"""

import torch
from torch import Tensor

from hvd import _collectives, _runtime
from hvd._common import Average
from hvd._compression import Compression
from hvd._process_set import ProcessSet, global_process_set
from hvd.torch._autograd import Rule, Tensors, differentiable, is_recorded
from hvd.torch._collectives import allreduce, alltoall, refuse_out, require_linear


def reduce(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor | None:
    """`hvd.reduce`, differentiable with `Sum` and `Average`.

    Every rank's gradient is the root's, scaled as its input was. If `tensor` requires a gradient,
    the other ranks get an empty tensor in place of None, from which they must run backward too.
    """
    arguments = op, prescale_factor, postscale_factor, process_set
    if not is_recorded(tensor):
        return _collectives.reduce(tensor, root_rank, name, *arguments)

    def run(inputs: Tensors) -> tuple[Tensors, Rule]:
        shape = inputs[0].shape

        def rule(grads: Tensors) -> Tensors:
            require_linear("reduce", op)
            grad = _on_root(grads[0], root_rank, shape)
            return [allreduce(grad, None, None, Compression.none, *arguments)]

        reduced = _collectives.reduce(inputs[0], root_rank, name, *arguments)
        return [inputs[0].new_empty(0) if reduced is None else reduced], rule

    return differentiable("reduce", [tensor], run)[0]


def gather(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor | None:
    """`hvd.gather`, differentiable. Each row's gradient returns to where the row came from.

    If `tensor` requires a gradient, the other ranks get an empty tensor in place of None, from
    which they must run backward too.
    """
    if not is_recorded(tensor):
        return _collectives.gather(tensor, root_rank, name, process_set, out=out)
    refuse_out("gather", out)

    def run(inputs: Tensors) -> tuple[Tensors, Rule]:
        gathered = _collectives.gather(inputs[0], root_rank, name, process_set)
        rows, *row_shape = inputs[0].shape

        def rule(grads: Tensors) -> Tensors:
            own = torch.tensor([rows], device="cpu")
            splits = _collectives.gather(own, root_rank, None, process_set)
            nothing = [0] * (process_set.size() or 0)
            return [alltoall(grads[0], nothing if splits is None else splits, None, process_set)[0]]

        return [inputs[0].new_empty((0, *row_shape)) if gathered is None else gathered], rule

    return differentiable("gather", [tensor], run)[0]


def scatter(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`hvd.scatter`. Its gradient is the gathered gradients on the root, and zeros elsewhere.

    If the root's tensor requires a gradient, so must the others'.
    """
    if not is_recorded(tensor):
        return _collectives.scatter(tensor, root_rank, name, process_set, out=out)
    refuse_out("scatter", out)

    def run(inputs: Tensors) -> tuple[Tensors, Rule]:
        shape = inputs[0].shape

        def rule(grads: Tensors) -> Tensors:
            gathered = gather(grads[0], root_rank, None, process_set)
            if gathered is None:
                return [grads[0].new_zeros(shape)]
            return [_on_root(gathered, root_rank, shape)]

        return [_collectives.scatter(inputs[0], root_rank, name, process_set)], rule

    return differentiable("scatter", [tensor], run)[0]


def _on_root(tensor: Tensor, root_rank: int, shape: torch.Size) -> Tensor:
    """Elsewhere, zeros made from the empty `tensor`, so that a second derivative reaches it."""
    return tensor if _runtime.rank() == root_rank else tensor.sum().expand(shape)
