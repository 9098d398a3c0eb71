"""What `hvd.ray` and `hvd.spark` share. The engines start the processes; hvd connects them."""

from hvd._executors.causes import CAUSE_SECONDS, is_secondary
from hvd._executors.places import Place, assign, interface_names, interface_variables, outer_places

__all__ = [
    "CAUSE_SECONDS",
    "Place",
    "assign",
    "interface_names",
    "interface_variables",
    "is_secondary",
    "outer_places",
]
