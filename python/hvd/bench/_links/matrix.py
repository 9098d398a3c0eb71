"""A survey's readings as matrices, with a row for each sender."""

import math

import numpy as np
from numpy.typing import NDArray

from hvd.bench._links.survey import Survey
from hvd.bench._links.verdict import Measure

UNITS: dict[Measure, str] = {"bandwidth": "Gbit/s", "latency": "us"}


def block_size(survey: Survey, most_cells: int) -> int:
    """How many hosts must share a row."""
    return math.ceil(len(survey.names) / most_cells)


def matrix(survey: Survey, measure: Measure, block: int = 1) -> NDArray[np.float64]:
    """The worst link between each two blocks of hosts; NaN where none was measured."""
    cells = np.full([math.ceil(len(survey.names) / block)] * 2, np.nan)
    senders, receivers = np.array(list(survey.readings)).T // block
    values = [getattr(reading, measure) for reading in survey.readings.values()]
    worse = np.fmin if measure == "bandwidth" else np.fmax
    worse.at(cells, (senders, receivers), values)
    return cells


def figure(value: float) -> str:
    """Three digits, and never an exponent."""
    decimals = 2 - math.floor(math.log10(float(f"{value:.3g}")))
    return f"{value:.{max(decimals, 0)}f}"
