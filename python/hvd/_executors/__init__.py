"""What `hvd.ray` and `hvd.spark` share. The engines start the processes; hvd connects them."""

from hvd._executors.causes import CAUSE_SECONDS, is_secondary
from hvd._executors.places import Place, assign, outer_places
from hvd.launch._spec import interface_names, interface_variables

__all__ = [
    "CAUSE_SECONDS",
    "Place",
    "assign",
    "interface_names",
    "interface_variables",
    "is_secondary",
    "outer_places",
]
