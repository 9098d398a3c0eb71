"""Waiting for what a running job does."""

import os
import select
import time

_SECONDS = 60


def await_true(condition):
    deadline = time.monotonic() + _SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_until(process, text, count=1):
    """The output of `process`, until `text` has come `count` times."""
    seen = ""
    while seen.count(text) < count:
        assert select.select([process.stdout], [], [], _SECONDS)[0], seen
        piece = os.read(process.stdout.fileno(), 4096)
        assert piece, seen + process.stderr.read()
        seen += piece.decode()
    return seen
