"""Reduction ops, and the rule that picks one from a call's arguments."""

import warnings
from typing import Final

from hvd._common.errors import explain

Average: Final = 0
Sum: Final = 1
Adasum: Final = 2
Min: Final = 3
Max: Final = 4
Product: Final = 5
BitwiseAnd: Final = 6
BitwiseOr: Final = 7
BitwiseXor: Final = 8

_BITWISE: Final = ("BitwiseAnd", "BitwiseOr", "BitwiseXor")
NAMES: Final = ("Average", "Sum", "Adasum", "Min", "Max", "Product", *_BITWISE)
_OPS: Final = tuple(range(len(NAMES)))


def resolve(operation: str, op: int | None, average: bool | None = None) -> int:
    """The op meant by `op` and its deprecated forerunner, `average`."""
    if average is None:
        if op is None:
            return Average
        if op is Sum or op is Average:
            return op
        if op not in _OPS:
            problem = f"op is {op!r}. Pass one of " + ", ".join(f"hvd.{name}" for name in NAMES)
            raise ValueError(explain(operation, problem + "."))
        return int(op)
    if op is not None:
        problem = f"got both average={average!r} and op={op!r}. Pass op alone."
        raise ValueError(explain(operation, problem))
    warnings.warn(
        "Parameter `average` is deprecated; pass op=hvd.Average or op=hvd.Sum.",
        DeprecationWarning,
        stacklevel=3,
    )
    return Average if average else Sum
