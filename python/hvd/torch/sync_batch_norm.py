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

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(_BatchNorm):
    """Like torch's BatchNorm on the joined batch. Ranks' batches may differ in size, or be empty.

    It costs one allgather forward and one allreduce backward, of a few numbers per channel. The
    gradients of `weight` and `bias` stay local, for the optimizer to reduce.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            problem = f"got shape {tuple(input.shape)}. Pass (batch, {self.num_features}, ...)."
            raise ValueError(explain("SyncBatchNorm", problem))

    def _needs_peers(self) -> bool:
        return (self.training or self.running_mean is None) and _runtime.size() > 1

    def forward(self, input: Tensor) -> Tensor:
        if not self._needs_peers():
            return super().forward(input)
        self._check_input_dim(input)
        mean, variance, count = _joined_statistics(input.detach())
        if self.training and self.track_running_stats and count:
            self._track(mean, variance * (count / (count - _join_context.current.copies)))
        output: Tensor = _Normalize.apply(  # type: ignore[no-untyped-call]
            input, self.weight, self.bias, mean, torch.rsqrt(variance + self.eps), count
        )
        return output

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
        "sync_batch_norm",
        joinable=True,
    )
    total = int(counts.sum())
    if total == _join_context.current.copies:
        problem = "the joined batch has 1 value per channel. Training needs more than 1."
        raise ValueError(explain("SyncBatchNorm", problem))
    variances, means = moments.unbind(1)
    shares = (counts.to(means) / max(total, 1))[:, None]
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), total


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        inverse_std: Tensor,
        count: int,
    ) -> Tensor:
        scale = inverse_std if weight is None else inverse_std * weight
        ctx.save_for_backward(input, mean, inverse_std, scale)
        ctx.count = max(count, 1)
        output = (input - _per_channel(mean, input)).mul_(_per_channel(scale, input))
        if bias is not None:
            output.add_(_per_channel(bias, input))
        return output.to(input.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, mean, inverse_std, scale = ctx.saved_tensors
        grad, dims = _widened(grad), _all_but_channels(input)
        normalized = (input - _per_channel(mean, input)).mul_(_per_channel(inverse_std, input))
        sums = torch.stack([(grad * normalized).sum(dims), grad.sum(dims)])
        if _join_context.current.absent:
            sums.zero_()
        wants_input, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        grad_input = None
        if wants_input:
            slope, offset = (
                _collectives.allreduce(sums, name="sync_batch_norm", op=ops.Sum) / ctx.count
            )
            grad_input = normalized.mul_(_per_channel(-slope, input)).add_(grad)
            grad_input.sub_(_per_channel(offset, input)).mul_(_per_channel(scale, input))
        grad_weight, grad_bias = sums[0] if wants_weight else None, sums[1] if wants_bias else None
        return grad_input, grad_weight, grad_bias, None, None, None
