"""The launcher's own words."""

import sys


def say(message: str) -> None:
    """Write to standard error, marked apart from what the ranks write."""
    print(f"horovodrun: {message}", file=sys.stderr, flush=True)


def excerpt(text: str) -> str:
    """`text` quoted for a message, and cut short if it is long."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
