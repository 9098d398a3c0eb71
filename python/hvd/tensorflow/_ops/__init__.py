"""The collectives as TensorFlow ops. Importing this registers them and their gradients."""

from hvd.tensorflow._ops import gradients, joins, kernels, provenance
from hvd.tensorflow._ops.movement import (
    allgather,
    alltoall,
    broadcast,
    grouped_allgather,
    join,
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from hvd.tensorflow._ops.provenance import Origin
from hvd.tensorflow._ops.reductions import (
    allreduce,
    grouped_allreduce,
    grouped_reducescatter,
    reduce_dense,
    reduce_slices,
    reducescatter,
)
from hvd.tensorflow._ops.strings import broadcast_strings

__all__ = [
    "Origin",
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_strings",
    "gradients",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "joins",
    "kernels",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "provenance",
    "rank_op",
    "reduce_dense",
    "reduce_slices",
    "reducescatter",
    "size_op",
]
