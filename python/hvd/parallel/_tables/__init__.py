"""Embedding tables that are split by rows, with every rank bringing its own batch."""

from hvd.parallel._tables.bags import Bags
from hvd.parallel._tables.config import Table
from hvd.parallel._tables.module import RMSPropParameters, ShardedEmbeddingTables
from hvd.parallel._tables.optimizers import SGD, Adagrad, RMSProp

__all__ = [
    "SGD",
    "Adagrad",
    "Bags",
    "RMSProp",
    "RMSPropParameters",
    "ShardedEmbeddingTables",
    "Table",
]
