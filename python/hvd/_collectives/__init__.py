"""The collectives.

They need only a process set's engine, and nothing of how the job began. So a `World` works without
being the current one, and `add_process_set` can use them.
"""

from hvd._collectives import handles, messages
from hvd._collectives.failures import as_raised, explaining, failing
from hvd._collectives.handles import poll, synchronize
from hvd._collectives.messages import allgather_among, recv, recv_async, send, send_async
from hvd._collectives.movement import (
    allgather,
    allgather_async,
    alltoall,
    alltoall_async,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
    join,
)
from hvd._collectives.objects import allgather_object, broadcast_object, gather_objects
from hvd._collectives.reduce_scatter import (
    grouped_reducescatter,
    grouped_reducescatter_async,
    reducescatter,
    reducescatter_async,
)
from hvd._collectives.reductions import (
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
)
from hvd._collectives.rooted import (
    gather,
    gather_async,
    reduce,
    reduce_async,
    scatter,
    scatter_async,
)
from hvd._collectives.sparse import as_allgather, start_sparse_allreduce
from hvd._collectives.together import all_or_none, check_same, require_same
from hvd._collectives.variables import (
    broadcast_global_variables,
    register_optimizer,
    register_variables,
)

__all__ = [
    "all_or_none",
    "allgather",
    "allgather_among",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "as_allgather",
    "as_raised",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_global_variables",
    "broadcast_object",
    "check_same",
    "explaining",
    "failing",
    "gather",
    "gather_async",
    "gather_objects",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "handles",
    "join",
    "messages",
    "poll",
    "recv",
    "recv_async",
    "reduce",
    "reduce_async",
    "reducescatter",
    "reducescatter_async",
    "register_optimizer",
    "register_variables",
    "require_same",
    "scatter",
    "scatter_async",
    "send",
    "send_async",
    "start_sparse_allreduce",
    "synchronize",
]
