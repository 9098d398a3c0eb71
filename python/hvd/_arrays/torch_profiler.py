"""Shows hvd's calls in torch's profilers, at no cost while none is running."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hvd import _core


def follow() -> None:
    """torch has no hook for a profiler's start and end, so the two functions are wrapped."""
    profiler: Any = torch.autograd.profiler
    try:
        start, stop = profiler._run_on_profiler_start, profiler._run_on_profiler_stop
        is_running = profiler._is_profiler_enabled
    except AttributeError:  # a later torch costs the spans, and not the collectives
        return

    def on_start() -> None:
        start()
        _core.begin_spans_with(_begin)

    def on_stop() -> None:
        _core.begin_spans_with(None)
        stop()

    profiler._run_on_profiler_start, profiler._run_on_profiler_stop = on_start, on_stop
    if is_running:
        _core.begin_spans_with(_begin)


def _begin(name: str) -> Callable[[], object]:
    span: Any = torch.profiler.record_function(name)
    span.__enter__()
    return partial(span.__exit__, None, None, None)
