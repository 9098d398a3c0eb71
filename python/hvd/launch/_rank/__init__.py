"""The process that stands between mpiexec and each rank's command, and what horovodrun tells it.

It runs without site-packages, so that it is small and starts at once. So this folder imports only
the standard library and `hvd._common.launchers`.
"""

from hvd.launch._rank.endings import ENDING_SIGNALS, GRACE_SECONDS, USER_SIGNALS, exit_status
from hvd.launch._rank.feed import piece_of_input
from hvd.launch._rank.frames import Decoder, Event, Frame
from hvd.launch._rank.orders import Orders
from hvd.launch._rank.place import is_place_variable

__all__ = [
    "ENDING_SIGNALS",
    "GRACE_SECONDS",
    "USER_SIGNALS",
    "Decoder",
    "Event",
    "Frame",
    "Orders",
    "exit_status",
    "is_place_variable",
    "piece_of_input",
]
