"""A saved result, as what a new one is compared with."""

import dataclasses
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from hvd.bench._parser import UsageError
from hvd.bench._results import Row, Timing, median, method, title


class Case(NamedTuple):
    """What two rows must share to be compared."""

    collective: str
    size: int
    dtype: str
    op: str | None
    root: int | None


class Baseline:
    def __init__(self, path: str) -> None:
        """Raises UsageError."""
        self.path = path
        self._timings: dict[tuple[Case, str], list[Timing]] = defaultdict(list)
        try:
            saved = json.loads(Path(path).read_bytes())  # which, unlike text, may have a BOM
            self.title = title(saved) + ", incomplete" * (saved.get("complete") is False)
            for row in saved["results"]:
                case = Case(*(row[field] for field in Case._fields))
                timing = _timing(row["in_place"] or row["out_of_place"])
                self._timings[case, method(row["algorithm"], row.get("gpu"))].append(timing)
        except OSError as error:
            raise UsageError(f"--compare cannot read {path!r}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise UsageError(f"--compare: {path!r} is no result of `hvd-bench --json`") from None
        methods = {name for _, name in self._timings}
        # It stands in for any other method, as when two runs differ in HVD_ALGORITHM.
        self.only_method = methods.pop() if len(methods) == 1 else None
        if self.only_method:
            self.title += f", algorithm {self.only_method}"

    def find(self, case: Case, wanted_method: str) -> Timing | None:
        """Of several cycles, the median."""
        timings = self._timings.get((case, self.only_method or wanted_method))
        return median(timings) if timings else None

    def counterpart(self, row: Row) -> Timing | None:
        return self.find(Case(row.collective, row.size, row.dtype, row.op, row.root), row.method)

    def compared(self, row: Row) -> Row:
        if (old := self.counterpart(row)) is None:
            return row
        ratio = row.best.time_us / old.time_us
        return dataclasses.replace(row, old_time_us=old.time_us, time_over_old=ratio)


def _timing(saved: dict[str, Any]) -> Timing:
    time_us, algbw, busbw = (float(saved[key]) for key in ("time_us", "algbw", "busbw"))
    if not (time_us > 0 and math.isfinite(time_us + busbw)):
        raise ValueError
    return Timing(time_us, algbw, busbw, None)
