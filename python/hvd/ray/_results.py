"""Waiting for a call on every rank."""

import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from hvd import _executors


def gather(calls: Sequence[Any]) -> list[Any]:
    """Each rank's result. A failure is raised at once, since the other ranks may wait for ever."""
    try:
        return _results(calls)
    except (RayActorError, RayTaskError):
        for call in calls:  # Ray logs each error that nobody awaits, which would bury the cause
            call.future()
        raise


def _results(calls: Sequence[Any]) -> list[Any]:
    ranks = {call: rank for rank, call in enumerate(calls)}
    results: list[Any] = [None] * len(calls)
    pending, echo, deadline = list(calls), None, 0.0
    while pending:
        patience = None if echo is None else max(deadline - time.monotonic(), 0)
        done, pending = ray.wait(pending, timeout=patience)
        if not done:
            break
        rank = ranks[done[0]]
        try:
            results[rank] = ray.get(done[0])
        except RayTaskError as error:
            if not _executors.is_secondary(str(error)):
                raise
            if echo is None:
                echo, deadline = error, time.monotonic() + _executors.CAUSE_SECONDS
        except RayActorError as error:
            error.error_msg = f"RayExecutor: rank {rank} was lost. {error}"
            raise
    if echo is not None:
        raise echo
    return results
