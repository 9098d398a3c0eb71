"""What counts as a sparse tensor."""

from dataclasses import dataclass
from typing import Any


@dataclass
class IndexedSlices:
    """Rows of a larger array: `values[i]` belongs at row `indices[i]`. Repeated rows add up."""

    values: Any
    indices: Any
    dense_shape: Any = None


def is_sparse(value: Any) -> bool:
    return isinstance(value, IndexedSlices) or getattr(value, "is_sparse", False) is True
