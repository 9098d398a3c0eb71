"""Compression: sending floating-point tensors in a narrower dtype."""

from typing import Any, ClassVar

import tensorflow as tf

from hvd import _compression
from hvd._compression import Compressor, NoneCompressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class _CastingCompressor(Compressor):
    _dtype: ClassVar[Any]

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        """Return the tensor to send, and the context that `decompress` needs."""
        return tf.cast(tensor, cls._dtype) if tensor.dtype.is_floating else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Return `tensor` in the dtype that it had before `compress`."""
        return tf.cast(tensor, ctx) if ctx.is_floating else tensor


class FP16Compressor(_CastingCompressor):
    """Sends floating-point tensors as float16."""

    _dtype = tf.float16


class BF16Compressor(_CastingCompressor):
    """Sends floating-point tensors as bfloat16, which keeps float32's range."""

    _dtype = tf.bfloat16


class Compression:
    """The values of a `compression` argument: `none`, `fp16` and `bf16`."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor


def _for_tensorflow(compression: Any) -> Any:
    """`compression`, or its counterpart here if it is one of `hvd.Compression`."""
    if compression is _compression.FP16Compressor:
        return FP16Compressor
    return BF16Compressor if compression is _compression.BF16Compressor else compression
