"""The description of one table."""

from dataclasses import dataclass, field
from typing import Any

from hvd._common import explain
from hvd.parallel._base import whole_number
from hvd.parallel._tables.bags import check_combiner
from hvd.parallel._tables.optimizers import TableOptimizer


@dataclass(frozen=True)
class Table:
    """A table of `num_embeddings` rows, trained by `optimizer`, or frozen if that is None.

    - `combiner` pools a bag's vectors e with weights a. `"sum"` is Σ a·e, `"mean"` divides that by
      Σ a, and `"sqrtn"` by √Σ a². A zero divisor gives zeros.
    - `sharding` is `"div"`, for consecutive rows on each rank, or `"mod"`, for row i on rank i % n,
      which spreads ids that are sorted by frequency.
    - `initializer` is the full tensor, or a function that fills any block of rows. The default is a
      normal of deviation 1/√`embedding_dim`, cut at two deviations.
    """

    name: str
    num_embeddings: int
    embedding_dim: int
    optimizer: TableOptimizer | None
    combiner: str = "mean"
    sharding: str = "div"
    initializer: Any = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        operation = f"Table {self.name!r}"
        whole_number(operation, "num_embeddings", self.num_embeddings)
        whole_number(operation, "embedding_dim", self.embedding_dim)
        check_combiner(operation, self.combiner)
        if not isinstance(self.name, str) or not self.name:
            problem = "the name must be a string that is not empty."
        elif self.sharding not in ("div", "mod"):
            problem = f"sharding is {self.sharding!r}. Pass 'div' or 'mod'."
        elif not isinstance(self.optimizer, TableOptimizer | None):
            problem = (
                f"optimizer is {self.optimizer!r}. Pass hvd.parallel's RMSProp, Adagrad or SGD."
            )
        else:
            return
        raise ValueError(explain(operation, problem))
