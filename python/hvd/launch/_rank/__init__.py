"""The process that stands between horovodrun and each rank's command, and what it is told.

It runs without site-packages, so that it is small and starts at once. So this folder imports only
the standard library and `hvd._common.launchers`.
"""

from hvd.launch._rank.endings import ENDING_SIGNALS, GRACE_SECONDS, USER_SIGNALS, exit_status
from hvd.launch._rank.feed import piece_of_input
from hvd.launch._rank.frames import Decoder, Event, Frame
from hvd.launch._rank.line import Briefing, piece_for_signal
from hvd.launch._rank.orders import PROGRAM, Orders
from hvd.launch._rank.place import as_torchrun, is_place_variable, numbers, places

__all__ = [
    "ENDING_SIGNALS",
    "GRACE_SECONDS",
    "PROGRAM",
    "USER_SIGNALS",
    "Briefing",
    "Decoder",
    "Event",
    "Frame",
    "Orders",
    "as_torchrun",
    "exit_status",
    "is_place_variable",
    "numbers",
    "piece_for_signal",
    "piece_of_input",
    "places",
]
