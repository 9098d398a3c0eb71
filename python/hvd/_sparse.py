"""What counts as a sparse tensor."""

from dataclasses import dataclass
from typing import Any


@dataclass
class IndexedSlices:
    """A sparse array for `allreduce`: `values[i]` belongs at row `indices[i]`.

    Repeated rows add up. `dense_shape` is the shape of the whole array, and must agree on all
    ranks.
    """

    values: Any
    indices: Any
    dense_shape: Any = None


def is_sparse(value: Any) -> bool:
    return isinstance(value, IndexedSlices) or getattr(value, "is_sparse", False) is True
