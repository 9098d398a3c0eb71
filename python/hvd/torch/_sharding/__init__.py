"""Who holds which part of a tensor, or of an optimizer's state."""

from hvd.torch._group import Group, Siblings, consecutive_group, register_parallel_groups
from hvd.torch._placement import (
    Placement,
    all_shards,
    place,
    placement_of,
    placements_of,
    replicas_of,
)
from hvd.torch._sharding import slices
from hvd.torch._sharding.broadcast import Source, broadcast_all, broadcast_placed, sources
from hvd.torch._sharding.devices import broadcast_onto, first_gpu, onto
from hvd.torch._sharding.elementwise import base_class, is_distributed, parameters_of
from hvd.torch._sharding.guards import guard_shards
from hvd.torch._sharding.optimizers import retire, share_overflow
from hvd.torch._sharding.routes import Route, routes
from hvd.torch._sharding.state import (
    Sharding,
    has_step_hooks,
    local_state_dict,
    looks_like_slice,
    shard,
    sharded_optimizers,
    sharding_of,
)
from hvd.torch._sharding.tensors import COPIES, MARK, check_own, mark, mark_for, unmarked

__all__ = [
    "COPIES",
    "MARK",
    "Group",
    "Placement",
    "Route",
    "Sharding",
    "Siblings",
    "Source",
    "all_shards",
    "base_class",
    "broadcast_all",
    "broadcast_onto",
    "broadcast_placed",
    "check_own",
    "consecutive_group",
    "first_gpu",
    "guard_shards",
    "has_step_hooks",
    "is_distributed",
    "local_state_dict",
    "looks_like_slice",
    "mark",
    "mark_for",
    "onto",
    "parameters_of",
    "place",
    "placement_of",
    "placements_of",
    "register_parallel_groups",
    "replicas_of",
    "retire",
    "routes",
    "shard",
    "sharded_optimizers",
    "sharding_of",
    "share_overflow",
    "slices",
    "sources",
    "unmarked",
]
