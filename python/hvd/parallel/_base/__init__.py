"""What parallel layers and tables are built from."""

from hvd.parallel._base import initial, primitives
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
from hvd.parallel._base.shares import copy_common, div_shares, locate, may_meet, mod_shares

__all__ = [
    "ShardedModule",
    "building",
    "check_ids",
    "check_integers",
    "check_rate",
    "checking",
    "chosen_group",
    "collective",
    "copy_common",
    "div_shares",
    "initial",
    "locate",
    "may_meet",
    "mod_shares",
    "named_group",
    "primitives",
    "unmarked_metadata",
    "whole_number",
]
