"""What the optimizers of all frameworks share."""

from hvd._gradients.optimizer import DistributedOptimizer
from hvd._gradients.options import (
    Groups,
    check_adasum,
    check_predivide,
    checked_groups,
    checked_passes,
    groups_asked_for,
    identity,
)
from hvd._gradients.plan import LocalVariables, ReductionPlan, buckets_by_size

__all__ = [
    "DistributedOptimizer",
    "Groups",
    "LocalVariables",
    "ReductionPlan",
    "buckets_by_size",
    "check_adasum",
    "check_predivide",
    "checked_groups",
    "checked_passes",
    "groups_asked_for",
    "identity",
]
