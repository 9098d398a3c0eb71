"""What parallel layers and tables are built from."""

from hvd.parallel._base import agreement, clipping, initial, primitives
from hvd.parallel._base.agreement import Origin
from hvd.parallel._base.checks import (
    check_ids,
    check_integers,
    check_rate,
    checking,
    collective,
    whole_number,
)
from hvd.parallel._base.groups import building, chosen_group, named_group
from hvd.parallel._base.module import ShardedModule, unmarked_metadata
from hvd.parallel._base.partials import shared_copy, summing_parts
from hvd.parallel._base.randomness import (
    as_plain,
    as_split,
    generators_for,
    giving_back,
    guard_activations,
)
from hvd.parallel._base.shares import copy_common, div_shares, locate, may_meet, mod_shares

__all__ = [
    "Origin",
    "ShardedModule",
    "agreement",
    "as_plain",
    "as_split",
    "building",
    "check_ids",
    "check_integers",
    "check_rate",
    "checking",
    "chosen_group",
    "clipping",
    "collective",
    "copy_common",
    "div_shares",
    "generators_for",
    "giving_back",
    "guard_activations",
    "initial",
    "locate",
    "may_meet",
    "mod_shares",
    "named_group",
    "primitives",
    "shared_copy",
    "summing_parts",
    "unmarked_metadata",
    "whole_number",
]
