"""The options of an elastic job."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hvd.launch import _hosts, _spec
from hvd.launch._hosts import Host

# Horovod's defaults and limits.
_WAIT_SECONDS = 600
_LONGEST_COOLDOWN = 3600


@dataclass(frozen=True)
class Elasticity:
    """The job starts once there are `first` slots, and then has from `least` to `most` ranks."""

    first: int
    least: int
    most: int
    hosts: Sequence[Host]  # a fixed list, or none if there is a script
    script: str | None
    slots_per_host: int
    wait_seconds: float
    silence_seconds: float
    reset_limit: float
    cooldown: tuple[float, float] | None


def describe(
    size: int | None,
    least: int | None,
    most: int | None,
    *,
    listed: str | None,
    hostfile: str | None,
    script: str | None,
    slots_per_host: int | None,
    reset_limit: int | None,
    cooldown: Sequence[float] | None,
    wait_seconds: float | None = None,
    variables: Mapping[str, str] | None = None,
) -> Elasticity | None:
    """None unless a minimum or a script makes the job elastic. ValueError if they make no sense."""
    if least is None and script is None:
        return None
    _check_count("the minimum number of ranks", least, 1)
    _check_count("the number of slots per host", slots_per_host, 1)
    _check_count("the reset limit", reset_limit, 0)
    size = least if size is None else size
    hosts: list[Host] = []
    if script is None:
        size, hosts = _hosts.choose(size and max(size, least or 1), listed, hostfile)
    elif listed is not None or hostfile is not None:
        raise ValueError("both a discovery script and a list of hosts were given. Keep one.")
    else:
        size = _hosts.checked_size(size)
    first = max(size, least or 1)
    if most is not None and most < first:
        raise ValueError(
            f"the maximum number of ranks is {most}, but the job starts with {first}. Raise it."
        )
    return Elasticity(
        first=first,
        least=least or first,
        most=most or sys.maxsize,
        hosts=hosts,
        script=script,
        slots_per_host=slots_per_host or 1,
        wait_seconds=_spec.seconds(
            "the elastic timeout", wait_seconds, "HOROVOD_ELASTIC_TIMEOUT", _WAIT_SECONDS
        ),
        silence_seconds=_spec.silence_seconds(variables or {}),
        reset_limit=math.inf if reset_limit is None else reset_limit,
        cooldown=None if cooldown is None else _checked_cooldown(cooldown),
    )


def _check_count(what: str, count: int | None, least: int) -> None:
    if count is not None and not (isinstance(count, int) and count >= least):
        raise ValueError(f"{what} is {count!r}. Give a whole number, {least} or more.")


def _checked_cooldown(cooldown: Sequence[float]) -> tuple[float, float]:
    if len(cooldown) != 2 or not 1 <= cooldown[0] <= cooldown[1] <= _LONGEST_COOLDOWN:
        raise ValueError(
            f"the cooldown range is {list(cooldown)}. Give two numbers of seconds from 1 to "
            f"{_LONGEST_COOLDOWN}, the lower one first."
        )
    return cooldown[0], cooldown[1]
