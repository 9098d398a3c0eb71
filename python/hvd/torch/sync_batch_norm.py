"""Batch normalisation over the batches of all ranks."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.modules.batchnorm import _BatchNorm

from hvd import _collectives, _runtime
from hvd._common import explain, ops
from hvd._process_set import engine_of, global_process_set
from hvd.torch import _join_context
from hvd.torch._autograd import (
    Rule,
    Tensors,
    differentiable,
    no_forward_mode,
    refuse_transforms,
    untraced,
)

__all__ = ["SyncBatchNorm"]

_OPERATION, _NAME = "SyncBatchNorm", "sync_batch_norm"


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation over the batches of all ranks, on any device.

    It takes the arguments and the state dict of torch's `BatchNorm`. Its outputs, running
    statistics and reverse-mode derivatives of any order are those of one process on all the
    batches. These may differ in size or be empty, as a joined rank's is; that rank's running
    statistics wait for the broadcast after `join`. The gradients of `weight` and `bias` stay local,
    for the optimizer to reduce.

    Cost: one allgather forward and one allreduce backward, of a few numbers per channel. A backward
    pass that makes a graph costs two more allreduces.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            problem = f"got shape {tuple(input.shape)}. Pass (batch, {self.num_features}, ...)."
            raise ValueError(explain(_OPERATION, problem))

    def _needs_peers(self) -> bool:
        return (self.training or self.running_mean is None) and _runtime.size() > 1

    def forward(self, input: Tensor) -> Tensor:
        """Normalise `input`, of shape (batch, channels, ...). In training, all ranks call this."""
        if not self._needs_peers():
            return super().forward(input)
        self._check_input_dim(input)
        refuse_transforms(_OPERATION)
        output: Tensor = _Normalize.apply(  # type: ignore[no-untyped-call]
            input, self.weight, self.bias, self
        )
        return output

    def _measure(self, input: Tensor) -> tuple[Tensor, Tensor, int]:
        """The joined batch's mean, 1 / deviation and count. The running statistics follow."""
        mean, variance, count = _joined_statistics(input)
        if self.training and self.track_running_stats and self.running_mean is not None and count:
            self._track(mean, variance * (count / (count - _join_context.current.copies)))
        return mean, torch.rsqrt(variance + self.eps), count

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        buffers: Any = self  # their annotations allow None
        buffers.num_batches_tracked.add_(1)
        weight = 1 / int(buffers.num_batches_tracked) if self.momentum is None else self.momentum
        for running, value in (buffers.running_mean, mean), (buffers.running_var, variance):
            running.lerp_(value.to(running.dtype), weight)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim)]


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.ndim - 2))


@_disable_dynamo
def _joined_statistics(input: Tensor) -> tuple[Tensor, Tensor, int]:
    """Each channel's mean and biased variance, and the count behind them.

    Ranks exchange variances, not sums of squares, which cancel when the mean is large.
    """
    input = _widened(input[:0] if _join_context.current.absent else input)
    count = input.numel() // input.shape[1]
    if count:
        own = torch.stack(torch.var_mean(input, _all_but_channels(input), correction=0))[None]
    else:
        own = input.new_zeros((1, 2, input.shape[1]))
    moments, counts = engine_of(global_process_set, "allgather").run(
        "allgather",
        [own, torch.tensor([count], device="cpu")],
        None,
        _NAME,
        joinable=True,
    )
    total = int(counts.sum())
    if total == _join_context.current.copies:
        problem = "the joined batch has 1 value per channel. Training needs more than 1."
        raise ValueError(explain(_OPERATION, problem))
    variances, means = moments.unbind(1)
    shares = (counts.to(means) / max(total, 1))[:, None]
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), total


def _summed(own: Tensor) -> Tensor:
    """The differentiable sum over the ranks that have a batch."""

    def run(inputs: Tensors) -> tuple[Tensors, Rule]:
        sent = torch.zeros_like(inputs[0]) if _join_context.current.absent else inputs[0]
        total = _collectives.allreduce(sent, name=_NAME, op=ops.Sum)
        return [total], lambda grads: [_summed(grads[0])]

    return differentiable(_OPERATION, [own], run)[0]


def _statistics_with_graph(input: Tensor, count: int, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and 1 / deviation again, as the functions of all inputs that they are."""
    input, dims = _widened(input), _all_but_channels(input)
    mean = _summed(input.sum(dims)) / count
    variance = _summed((input - _per_channel(mean, input)).square().sum(dims)) / count
    return mean, torch.rsqrt(variance + eps)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, norm: SyncBatchNorm
    ) -> Tensor:
        with untraced():
            mean, inverse_std, count = norm._measure(input.detach())
        ctx.save_for_backward(input, weight, mean, inverse_std)
        ctx.count, ctx.eps = max(count, 1), norm.eps
        scale = inverse_std if weight is None else inverse_std * weight
        output = (input - _per_channel(mean, input)).mul_(_per_channel(scale, input))
        if bias is not None:
            output.add_(_per_channel(bias, input))
        return output.to(input.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_std = ctx.saved_tensors
        wants_input, wants_weight, wants_bias, _ = ctx.needs_input_grad
        makes_graph = torch.is_grad_enabled()
        if makes_graph and wants_input:
            mean, inverse_std = _statistics_with_graph(input, ctx.count, ctx.eps)
        grad, dims = _widened(grad), _all_but_channels(input)
        normalized = (input - _per_channel(mean, input)).mul_(_per_channel(inverse_std, input))
        sums = torch.stack([(grad * normalized).sum(dims), grad.sum(dims)])
        if _join_context.current.absent:
            sums.zero_()
        grad_input = None
        if wants_input:
            slope, offset = _summed(sums) / ctx.count
            scale = inverse_std if weight is None else inverse_std * weight
            grad_input = normalized.clone() if makes_graph else normalized
            grad_input.mul_(_per_channel(-slope, input)).add_(grad)
            grad_input.sub_(_per_channel(offset, input)).mul_(_per_channel(scale, input))
        return grad_input, sums[0] if wants_weight else None, sums[1] if wants_bias else None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        raise no_forward_mode(_OPERATION)
