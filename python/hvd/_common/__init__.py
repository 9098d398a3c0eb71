"""Rules and wording that every layer shares."""

from hvd._common import launchers, ops, settings
from hvd._common.errors import NOT_INITIALIZED, explain, require_rank, set_rank
from hvd._common.ops import (
    Adasum,
    Average,
    BitwiseAnd,
    BitwiseOr,
    BitwiseXor,
    Max,
    Min,
    Product,
    Sum,
)
from hvd._common.settings import (
    ALGORITHMS,
    GPU_SETTINGS,
    LOG_LEVELS,
    SWITCH_WORDS,
    Settings,
    read_settings,
)
from hvd._common.shares import share_start, split_list
from hvd._common.tree import tree_allgather

__all__ = [
    "ALGORITHMS",
    "GPU_SETTINGS",
    "LOG_LEVELS",
    "NOT_INITIALIZED",
    "SWITCH_WORDS",
    "Adasum",
    "Average",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "Max",
    "Min",
    "Product",
    "Settings",
    "Sum",
    "explain",
    "launchers",
    "ops",
    "read_settings",
    "require_rank",
    "set_rank",
    "settings",
    "share_start",
    "split_list",
    "tree_allgather",
]
