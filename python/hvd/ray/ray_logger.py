"""Horovod's way from the workers of an elastic job to the driver's callbacks."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any


def log(info_dict: Mapping[str, Any]) -> None:
    """Do nothing but warn, once: only Horovod's elastic jobs on Ray have callbacks to reach."""
    _warn()


@functools.cache
def _warn() -> None:
    warnings.warn(
        "ray_logger.log reaches no callback: it serves elastic jobs on Ray, which are not provided "
        "yet by hvd. Return the values from the function, or put them in a ray.util.queue.Queue.",
        stacklevel=3,
    )
