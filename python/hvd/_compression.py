"""Compression: sending floating-point tensors in a narrower dtype."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

from hvd._arrays import adapter_of

T = TypeVar("T")


class Compressor:
    """The interface. Any object with these two methods serves."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Return what to send, and a context for `decompress`."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Undo `compress` on the reduced tensor."""
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class _CastingCompressor(Compressor):
    _dtype: ClassVar[str]

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        adapter = adapter_of("compress", tensor)
        if not adapter.is_floating(tensor):
            return tensor, None
        return adapter.cast(tensor, cls._dtype), tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else adapter_of("decompress", tensor).cast(tensor, ctx)


class FP16Compressor(_CastingCompressor):
    """Sends floating-point tensors as float16."""

    _dtype = "float16"


class BF16Compressor(_CastingCompressor):
    """Sends floating-point tensors as bfloat16, which keeps float32's range."""

    _dtype = "bfloat16"


class Compression:
    """The values of `compression=`, which narrows floating-point tensors while they travel.

    - `Compression.none` sends them as they are.
    - `Compression.fp16` sends float16, in which values beyond 65,504 become infinite.
    - `Compression.bf16` sends bfloat16, which keeps float32's range. NumPy lacks that dtype.

    The result has the input's dtype. Any other object serves too, if it has `compress(tensor)`,
    which returns a tensor and a context, and `decompress(tensor, context)`.
    """

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor


def run_compressed(
    compression: Any, tensors: Iterable[T], run: Callable[[list[Any]], list[Any]]
) -> list[T]:
    """Compress `tensors`, `run` a collective on them, and decompress its results."""
    compressed = [compression.compress(tensor) for tensor in tensors]
    results = run([sent for sent, _ in compressed])
    return [
        compression.decompress(result, context)
        for result, (_, context) in zip(results, compressed, strict=True)
    ]
