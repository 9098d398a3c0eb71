"""The global generators' states as bytes of a fixed length.

They are compared at every batch, and thousands are stored as the rows of one array. The nested
values of `randomness.capture` would suit neither, and it also asks every GPU.
"""

import math
import random
import struct
from typing import Any

import numpy as np
import torch

_PYTHON, _NUMPY = struct.Struct("<625Id"), struct.Struct("<2496siid")


def _get_python() -> bytes:
    _, words, gaussian = random.getstate()
    return _PYTHON.pack(*words, math.nan if gaussian is None else gaussian)


def _put_python(state: bytes) -> None:
    *words, gaussian = _PYTHON.unpack(state)
    gaussian = None if math.isnan(gaussian) else gaussian
    random.setstate((random.Random.VERSION, tuple(words), gaussian))


def _get_numpy() -> bytes:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":  # after set_bit_generator, nothing is noted
        return b""
    words, place = state["state"]["key"], state["state"]["pos"]
    return _NUMPY.pack(words.tobytes(), place, state["has_gauss"], state["gauss"])


def _put_numpy(state: bytes) -> None:
    words, place, has_gaussian, gaussian = _NUMPY.unpack(state)
    np.random.set_state(("MT19937", np.frombuffer(words, np.uint32), place, has_gaussian, gaussian))


def _get_torch() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _put_torch(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


GENERATORS = {
    "python": (_get_python, _put_python),
    "numpy": (_get_numpy, _put_numpy),
    "torch": (_get_torch, _put_torch),
}
