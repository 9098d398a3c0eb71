"""Settings from the environment, read once by each `init`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hvd import _core

ALGORITHMS = ("auto", "ring", "doubling")
GPU_SETTINGS = ("auto", "no-ipc", "off", "nccl")
LOG_LEVELS = ("trace", "debug", "info", "warning", "error", "fatal")
SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Settings:
    """What docs/settings.md describes, parsed."""

    algorithm: str
    segment_bytes: int
    fusion_bytes: int
    vector_path: str
    gpu: str
    nccl_library: str
    shared_memory_dir: str
    host: str
    stall_warning_seconds: float
    stall_shutdown_seconds: float
    warnings: bool
    timeline: str
    timeline_marks_rounds: bool
    timeline_of_all_ranks: bool
    reports_at_end: bool
    tells_stacks: bool
    single_threaded_mpi: bool
    interfaces: tuple[str, ...]
    silence_seconds: float

    def common(self) -> dict[str, object]:
        """The settings from which every rank derives the same schedule, so they must agree."""
        return {
            "HVD_ALGORITHM": self.algorithm,
            "HVD_SEGMENT_BYTES": self.segment_bytes,
            "HOROVOD_FUSION_THRESHOLD": self.fusion_bytes,
            "HVD_GPU": "nccl" if self.gpu == "nccl" else "not nccl",
        }

    def diagnostics(self) -> dict[str, Any]:
        """Those for which rank 0's values hold, since a launcher may give them to it alone."""
        return {
            "timeline": self.timeline,
            "timeline_marks_rounds": self.timeline_marks_rounds,
            "timeline_of_all_ranks": self.timeline_of_all_ranks,
            "reports_at_end": self.reports_at_end,
            "tells_stacks": self.tells_stacks,
        }


def shared_memory_dir() -> str:
    return os.environ.get("HVD_SHM_DIR") or "/dev/shm"


def read_settings() -> Settings:
    """Parse the environment. A malformed value raises ValueError."""
    warning = _number("HOROVOD_STALL_CHECK_TIME_SECONDS", 60)
    shutdown = _number("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0)
    if shutdown == 0 or shutdown < warning:
        shutdown = math.inf
    if _switch("HOROVOD_STALL_CHECK_DISABLE"):
        warning = shutdown = math.inf
    interfaces = os.environ.get("HOROVOD_GLOO_IFACE") or os.environ.get("GLOO_SOCKET_IFNAME", "")
    return Settings(
        algorithm=_choice("HVD_ALGORITHM", "auto", ALGORITHMS),
        segment_bytes=int(_number("HVD_SEGMENT_BYTES", 128 << 10, least=64, most=2 << 20)),
        fusion_bytes=int(_number("HOROVOD_FUSION_THRESHOLD", 128 << 20)),
        vector_path=_choice("HVD_VECTOR_PATH", "auto", ("auto", *_core.vector_paths())),
        gpu=_choice("HVD_GPU", "auto", GPU_SETTINGS),
        nccl_library=os.environ.get("HVD_NCCL_LIBRARY", ""),
        shared_memory_dir=shared_memory_dir(),
        host=os.environ.get("HVD_HOST", ""),
        stall_warning_seconds=warning,
        stall_shutdown_seconds=shutdown,
        warnings=_choice("HOROVOD_LOG_LEVEL", "warning", LOG_LEVELS) not in ("error", "fatal"),
        timeline=os.environ.get("HOROVOD_TIMELINE", ""),
        timeline_marks_rounds=_switch("HOROVOD_TIMELINE_MARK_CYCLES"),
        timeline_of_all_ranks=_switch("HVD_TIMELINE_ALL_RANKS"),
        reports_at_end=_switch("HVD_REPORT"),
        tells_stacks=_switch("HVD_STALL_STACKS"),
        single_threaded_mpi=_switch("HOROVOD_MPI_THREADS_DISABLE"),
        interfaces=tuple(interfaces.replace(",", " ").split()),
        silence_seconds=_number("HOROVOD_GLOO_TIMEOUT_SECONDS", 30) or 30,
    )


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()


def _malformed(variable: str, expected: str) -> ValueError:
    return ValueError(
        f"init: {variable}={os.environ[variable]!r} is not valid. Set it to {expected}."
    )


def _choice(variable: str, default: str, choices: Sequence[str]) -> str:
    value = _text(variable) or default
    if value not in choices:
        raise _malformed(variable, "one of " + ", ".join(choices))
    return value


def _number(variable: str, default: float, least: int = 0, most: int = 1 << 62) -> float:
    try:
        value = float(_text(variable) or default)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        limit = f"from {least} to {most}" if value > most or least else "that is not negative"
        raise _malformed(variable, f"a number {limit}")
    return value


def _switch(variable: str) -> bool:
    text = _text(variable) or "0"
    try:
        return SWITCH_WORDS[text] if text in SWITCH_WORDS else int(text) > 0
    except ValueError:
        raise _malformed(variable, "1 or 0") from None
