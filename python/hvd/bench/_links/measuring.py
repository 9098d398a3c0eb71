"""Timing links with `send` and `recv`. Each time is read from one host's clock."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hvd import _collectives, _runtime
from hvd.bench._links.schedule import Link, Step

# At 400 Gbit/s, smaller messages would feel the handshake that begins each.
_MESSAGE_BYTES = 32 << 20
# Shorter samples feel the scheduler, and smaller ones a rate limiter's burst.
_SAMPLE_SECONDS, _SAMPLE_BYTES = 0.04, 2 << 20
_SAMPLES = 5
# A link too slow for those gets smaller and fewer samples, so that it cannot hold up a step.
_LONGEST_SAMPLE_SECONDS, _LINK_SECONDS = 0.25, 1.0
_FIRST_BYTES, _GROWTH = 128 << 10, 8
# With fewer round trips, a busy host may disturb them all.
_MOST_TRIPS, _TRIPS_SECONDS = 200, 0.05


class Reading(NamedTuple):
    bandwidth: float  # Gbit/s
    latency: float  # microseconds: half a round trip, begun by the link's sender


class Meter:
    """Measures between the hosts' lowest ranks, which `ranks` lists."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._host = ranks.index(_runtime.rank()) if _runtime.rank() in ranks else None
        # Random, or a tunnel could compress it.
        words = 0 if self._host is None else _MESSAGE_BYTES // 8
        self._buffer = np.random.default_rng(0).random(words).view(np.uint8)

    def measure(self, steps: Sequence[Step]) -> dict[Link, Reading]:
        """Collective. All ranks get all readings."""
        bandwidths, latencies = {}, {}
        for step in steps:
            # Idle ranks sleep here, and never for long enough to report a stall.
            _collectives.barrier()
            for link in step:
                sender, receiver = link
                if self._host == sender:
                    latencies[link] = _time_trips(self._ranks[receiver])
                    self._serve_orders(self._ranks[receiver])
                elif self._host == receiver:
                    _return_trips(self._ranks[sender])
                    bandwidths[link] = self._time_orders(self._ranks[sender])
        for theirs in _collectives.allgather_object((bandwidths, latencies)):
            bandwidths.update(theirs[0])
            latencies.update(theirs[1])
        return {link: Reading(bandwidths[link], latencies[link]) for link in sorted(bandwidths)}

    def _time_orders(self, sender: int) -> float:
        """In Gbit/s. The clock runs from an order to its last byte, so no buffer can flatter it.

        Orders grow until they last long enough to count, which also warms the connection and
        spends a limiter's burst. A pause refills that for one sample, so the best is left out.
        """
        rates: list[float] = []
        size, deadline = _FIRST_BYTES, time.perf_counter() + _LINK_SECONDS
        while len(rates) < _SAMPLES and (len(rates) < 2 or time.perf_counter() < deadline):
            start = time.perf_counter()
            _collectives.send(np.array([size], np.int64), sender)
            for part in _parts(size):
                _collectives.recv(self._buffer[:part], sender)
            rate = size / (time.perf_counter() - start)
            wanted = sample_size(max([rate, *rates]))
            if size >= wanted / 2:
                rates.append(rate)
            size = min(wanted, size * _GROWTH)
        _collectives.send(np.array([0], np.int64), sender)
        return sorted(rates)[-2] * 8 / 1e9

    def _serve_orders(self, receiver: int) -> None:
        while size := int(_collectives.recv(np.zeros(1, np.int64), receiver)[0]):
            for part in _parts(size):
                _collectives.send(self._buffer[:part], receiver)


def sample_size(bytes_per_second: float) -> int:
    size = max(_SAMPLE_BYTES, bytes_per_second * _SAMPLE_SECONDS)
    return math.ceil(min(size, bytes_per_second * _LONGEST_SAMPLE_SECONDS))


def _parts(size: int) -> list[int]:
    return [min(_MESSAGE_BYTES, size - start) for start in range(0, size, _MESSAGE_BYTES)]


def _time_trips(peer: int) -> float:
    """Half of the quickest round trip, in microseconds. Noise can only lengthen one."""
    goes_on = np.ones(1, np.uint8)
    times = [_trip(goes_on, peer)]  # it opens the connection
    deadline = time.perf_counter() + _TRIPS_SECONDS
    while len(times) < _MOST_TRIPS and time.perf_counter() < deadline:
        times.append(_trip(goes_on, peer))
    times.append(_trip(np.zeros(1, np.uint8), peer))
    return min(times) / 2 * 1e6


def _trip(token: Any, peer: int) -> float:
    start = time.perf_counter()
    _collectives.send(token, peer)
    _collectives.recv(token, peer)
    return time.perf_counter() - start


def _return_trips(peer: int) -> None:
    goes_on = np.ones(1, np.uint8)
    while goes_on[0]:
        _collectives.send(_collectives.recv(goes_on, peer), peer)
