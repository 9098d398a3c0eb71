"""Model parallelism on PyTorch: layers and embedding tables that are split among ranks."""

from hvd.parallel._clip import clip_grad_norm_
from hvd.parallel._cross_entropy import vocab_parallel_cross_entropy
from hvd.parallel._embedding import ParallelEmbedding
from hvd.parallel._full_state import full_state_dict, load_full_state_dict
from hvd.parallel._linear import ColumnParallelLinear, RowParallelLinear
from hvd.parallel._plan import parallelize
from hvd.parallel._pretrained import from_pretrained, save_pretrained
from hvd.parallel._styles import ColumnSplit, HeadSplit, RowSplit, VocabSplit
from hvd.parallel._tables import (
    SGD,
    Adagrad,
    Bags,
    RMSProp,
    RMSPropParameters,
    ShardedEmbeddingTables,
    Table,
)
from hvd.torch._sharding import Placement, placement_of

# PaddleNLP's spelling
ColumnParallelLiner = ColumnParallelLinear
RowParallelLiner = RowParallelLinear

__all__ = [
    "SGD",
    "Adagrad",
    "Bags",
    "ColumnParallelLinear",
    "ColumnParallelLiner",
    "ColumnSplit",
    "HeadSplit",
    "ParallelEmbedding",
    "Placement",
    "RMSProp",
    "RMSPropParameters",
    "RowParallelLinear",
    "RowParallelLiner",
    "RowSplit",
    "ShardedEmbeddingTables",
    "Table",
    "VocabSplit",
    "clip_grad_norm_",
    "from_pretrained",
    "full_state_dict",
    "load_full_state_dict",
    "parallelize",
    "placement_of",
    "save_pretrained",
    "vocab_parallel_cross_entropy",
]
