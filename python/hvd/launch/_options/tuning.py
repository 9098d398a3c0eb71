"""The options that become variables, each with its flags and its key in a config file."""

import math
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hvd._common import LOG_LEVELS, SWITCH_WORDS
from hvd.launch._messages import excerpt

_SWITCHES = SWITCH_WORDS | {"1": True, "0": False}
_LEVELS = [level.upper() for level in LOG_LEVELS]


def _number(text: str, most: float = math.inf) -> str:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (0 <= value <= most and math.isfinite(value)):
        expected = "that is not negative" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"is {excerpt(text)}. Give a number {expected}.")
    return str(int(value) if value.is_integer() else value)


def _fraction(text: str) -> str:
    return _number(text, most=1)


def _mebibytes(text: str) -> str:
    return str(int(float(_number(text, most=1 << 40)) * (1 << 20)))


def _level(text: str) -> str:
    if text.upper() not in _LEVELS:
        raise ValueError(f"is {excerpt(text)}. Give one of {', '.join(_LEVELS)}.")
    return text.upper()


def _switch(text: str) -> str:
    if text.lower() not in _SWITCHES:
        raise ValueError(f"is {excerpt(text)}. Give true or false.")
    return "1" if _SWITCHES[text.lower()] else "0"


def _opposite(text: str) -> str:
    return "0" if _switch(text) == "1" else "1"


class Option(NamedTuple):
    """`parse` turns the user's text into the variable's, or raises ValueError."""

    variable: str  # less its prefix, if that is HOROVOD_
    key: str  # section.name
    parse: Callable[[str], str]
    flags: str  # separated by spaces
    off_flags: str = ""  # only a switch has them; its `flags` take no value and set it to 1
    help: str = ""
    has_effect: bool = True


def _toggle(variable: str, key: str, name: str, help: str = "") -> Option:
    return Option(variable, key, _switch, f"--{name}", f"--no-{name}", help)


def _ignored(reason: str, *options: Option) -> list[Option]:
    return [option._replace(help=reason, has_effect=False) for option in options]


OPTIONS = (
    Option(
        "FUSION_THRESHOLD",
        "params.fusion_threshold_mb",
        _mebibytes,
        "--fusion-threshold-mb",
        help="the largest fused transfer, in MiB (default: 128); 0 turns fusion off",
    ),
    Option(
        "TIMELINE",
        "timeline.filename",
        os.path.expanduser,
        "--timeline-filename",
        help="write a timeline to this file",
    ),
    _toggle(
        "TIMELINE_MARK_CYCLES",
        "timeline.mark_cycles",
        "timeline-mark-cycles",
        help="mark each round of matching in the timeline",
    ),
    _toggle(
        "HVD_TIMELINE_ALL_RANKS",
        "timeline.all_ranks",
        "timeline-all-ranks",
        help="record every rank in the timeline, and mark the last to arrive",
    ),
    _toggle(
        "HVD_REPORT",
        "logging.report",
        "report",
        help="at the end, print which ranks and tensors kept the others waiting",
    ),
    Option(
        "STALL_CHECK_DISABLE",
        "stall_check.enabled",
        _opposite,
        "--no-stall-check",
        "--stall-check",
        help="do not warn of ranks that keep the others waiting",
    ),
    Option(
        "STALL_CHECK_TIME_SECONDS",
        "stall_check.warning_time_seconds",
        _number,
        "--stall-check-warning-time-seconds",
        help="warn of a stall after this many seconds (default: 60)",
    ),
    Option(
        "STALL_SHUTDOWN_TIME_SECONDS",
        "stall_check.shutdown_time_seconds",
        _number,
        "--stall-check-shutdown-time-seconds",
        help="fail a stalled call after this many seconds (default: 0, for never)",
    ),
    _toggle(
        "HVD_STALL_STACKS",
        "stall_check.stacks",
        "stall-stacks",
        help="have stall reports show where the late ranks' Python threads are",
    ),
    _toggle(
        "MPI_THREADS_DISABLE",
        "library_options.mpi_threads_disable",
        "mpi-threads-disable",
        help="ask MPI for no thread support",
    ),
    Option(
        "LOG_LEVEL", "logging.level", _level, "--log-level", help="ERROR and FATAL hide warnings"
    ),
    Option(
        "GLOO_TIMEOUT_SECONDS",
        "library_options.gloo_timeout_seconds",
        _number,
        "--gloo-timeout-seconds",
        help="over TCP or in an elastic job, a host is lost once it has been silent for this long "
        "(default: 30)",
    ),
    *_ignored(
        "warnings have one format",
        Option(
            "LOG_HIDE_TIME",
            "logging.with_timestamp",
            _opposite,
            "--log-without-timestamp --log-hide-timestamp",
            "--log-with-timestamp --no-log-hide-timestamp",
        ),
    ),
    *_ignored(
        "there is no polling cycle",
        Option("CYCLE_TIME", "params.cycle_time_ms", _number, "--cycle-time-ms"),
    ),
    *_ignored(
        "there is no response cache",
        Option("CACHE_CAPACITY", "params.cache_capacity", _number, "--cache-capacity"),
    ),
    *_ignored(
        "the placement of ranks decides",
        _toggle(
            "HIERARCHICAL_ALLREDUCE", "params.hierarchical_allreduce", "hierarchical-allreduce"
        ),
        _toggle(
            "HIERARCHICAL_ALLGATHER", "params.hierarchical_allgather", "hierarchical-allgather"
        ),
        _toggle("TORUS_ALLREDUCE", "params.torus_allreduce", "torus-allreduce"),
    ),
    *_ignored(
        "there is no autotuner",
        _toggle("AUTOTUNE", "autotune.enabled", "autotune"),
        Option("AUTOTUNE_LOG", "autotune.log_file", str, "--autotune-log-file"),
        *(
            Option(f"AUTOTUNE_{name.upper()}", f"autotune.{name}", parse, f"--autotune-{flag}")
            for name, flag, parse in (
                ("warmup_samples", "warmup-samples", _number),
                ("steps_per_sample", "steps-per-sample", _number),
                ("bayes_opt_max_samples", "bayes-opt-max-samples", _number),
                ("gaussian_process_noise", "gaussian-process-noise", _fraction),
            )
        ),
    ),
    *_ignored(
        "a rank runs one NCCL collective at a time",
        Option(
            "NUM_NCCL_STREAMS", "library_options.num_nccl_streams", _number, "--num-nccl-streams"
        ),
    ),
    *_ignored(
        "the progress thread is not pinned",
        Option("THREAD_AFFINITY", "library_options.thread_affinity", str, "--thread-affinity"),
    ),
)


def full_name(variable: str) -> str:
    return variable if variable.startswith("HVD_") else f"HOROVOD_{variable}"


def variables(values: Mapping[str, str]) -> dict[str, str]:
    """The environment for parsed `values`, which are keyed by `Option.variable`."""
    chosen = dict(values)
    if not chosen.get("TIMELINE"):
        chosen.pop("TIMELINE_MARK_CYCLES", None)
    if chosen.get("AUTOTUNE") != "1":
        chosen = {name: value for name, value in chosen.items() if "AUTOTUNE_" not in name}
    return {full_name(name): value for name, value in chosen.items()}
