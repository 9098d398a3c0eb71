"""The timing of one link, against a simulated one with a clock of its own."""

import pytest

from hvd.bench._links import measuring


class LimitedLink:
    """A token bucket, which is full at first and again after one pause of the receiver."""

    BURST, HANDSHAKE = 128 << 10, 10e-6

    def __init__(self, gbit_per_s):
        self.rate, self.now, self.tokens, self.orders = gbit_per_s * 1e9 / 8, 0, self.BURST, 0

    def perf_counter(self):
        return self.now

    def send(self, order, peer):
        self.orders += 1
        if self.orders == 4:
            self.tokens = self.BURST

    def recv(self, part, peer):
        free = min(self.tokens, len(part))
        self.tokens -= free
        self.now += self.HANDSHAKE + (len(part) - free) / self.rate


@pytest.mark.parametrize("gbit_per_s", [0.01, 0.1, 1, 10, 100, 400])
def test_any_rate_is_found_soon_and_a_burst_does_not_flatter_it(gbit_per_s, monkeypatch):
    link = LimitedLink(gbit_per_s)
    monkeypatch.setattr(measuring, "time", link)
    monkeypatch.setattr(measuring, "_collectives", link)
    monkeypatch.setattr(measuring._runtime, "rank", lambda: 0)
    assert 0.97 < measuring.Meter([0, 1])._time_orders(1) / gbit_per_s <= 1
    assert link.now < 1.5
