"""Telling a job's failure from its echoes on the other ranks."""

from hvd.exceptions import PeerLostError

# How long a driver that has heard only echoes waits for their cause. Shorter would miss a rank that
# cleans up before it raises; longer would delay the error when a rank has just returned early.
CAUSE_SECONDS = 5.0


def is_secondary(traceback: str) -> bool:
    """Whether a rank failed since another had gone. By the text, as programs wrap exceptions."""
    return PeerLostError.__qualname__ in traceback
