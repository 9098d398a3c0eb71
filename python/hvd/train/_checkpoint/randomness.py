"""The state of a rank's random number generators."""

import json
import random
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# Exact types, since a subclass may have more state, or like SystemRandom none.
GENERATOR_TYPES = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


def capture(generators: Sequence[torch.Generator]) -> dict[str, Any]:
    """Of Python, NumPy, torch on the host and on every GPU, and `generators`."""
    return {
        "python": get_state(random),
        "numpy": get_state(np.random),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "gpu": torch.cuda.current_device() if torch.cuda.is_initialized() else None,
        "generators": [generator.get_state() for generator in generators],
    }


def restore(state: dict[str, Any], generators: Sequence[torch.Generator]) -> None:
    set_state(random, state["python"])
    set_state(np.random, state["numpy"])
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


def get_state(generator: Any) -> Any:
    """Of one of `GENERATOR_TYPES`, or the module of a global one, as a checkpoint can hold it."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gaussian = generator.getstate()
    return version, np.frombuffer(struct.pack("625I", *words), np.uint32), gaussian


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        version, words, gaussian = state
        generator.setstate((version, tuple(words.tolist()), gaussian))
    else:
        generator.set_state(state)


def pack(states: dict[str, Any]) -> tuple[str, torch.Tensor]:
    """Results of `get_state` as JSON and one tensor, since thousands of tensors save slowly."""
    data = bytearray()

    def store(value: Any) -> dict[str, Any]:
        start, is_torch = len(data), isinstance(value, torch.Tensor)
        data.extend((value.numpy() if is_torch else value).tobytes())
        return {"span": [start, len(data)], "dtype": "torch" if is_torch else value.dtype.str}

    layout = json.dumps(states, default=store)
    return layout, torch.from_numpy(np.frombuffer(data, np.uint8))


def unpack(packed: tuple[str, torch.Tensor] | None) -> Any:
    if packed is None:
        return {}
    layout, data = packed

    def fetch(node: dict[str, Any]) -> Any:
        if "span" not in node:
            return node
        piece = data[slice(*node["span"])].clone()
        return piece if node["dtype"] == "torch" else piece.numpy().view(node["dtype"])

    return json.loads(layout, object_hook=fetch)
