"""The state of a rank's random number generators."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def capture(generators: Sequence[torch.Generator]) -> dict[str, Any]:
    """Of Python, NumPy, torch on the host and on every GPU, and `generators`."""
    version, words, gaussian = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), gaussian),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "gpu": torch.cuda.current_device() if torch.cuda.is_initialized() else None,
        "generators": [generator.get_state() for generator in generators],
    }


def restore(state: dict[str, Any], generators: Sequence[torch.Generator]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"]:
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
        if state.get("gpu") is not None and torch.cuda.is_initialized():
            # On other hosts, this rank may have another of the GPUs than it had.
            torch.cuda.set_rng_state(state["cuda"][state["gpu"]], torch.cuda.current_device())
    for generator, saved in zip(generators, state["generators"], strict=False):
        generator.set_state(saved)


@contextmanager
def preserved(generators: Sequence[torch.Generator]) -> Iterator[None]:
    """What is drawn within this leaves no trace."""
    state = capture(generators)
    try:
        yield
    finally:
        restore(state, generators)
