"""What rank 0 prints and saves of a sweep."""

import argparse
import contextlib
import json
import os
from dataclasses import asdict
from typing import Any

from hvd.bench import _hosts, _results, _table
from hvd.bench._baseline import Baseline
from hvd.bench._console import complain, show
from hvd.bench._files import OutputFile, suffix_of
from hvd.bench._results import Row


class Report:
    """Its methods make no collective call, so that they serve after a failure."""

    def __init__(
        self, options: argparse.Namespace, setup: dict[str, Any], baseline: Baseline | None
    ) -> None:
        self._options, self._setup, self._baseline = options, setup, baseline
        self._rows: list[Row] = []
        self._has_ended = False
        self._stopped_by: str | None = None
        self._json = [OutputFile(options.json, self._as_json)] if options.json else []
        self._replaced: list[OutputFile] = []
        if baseline and options.json and _is_same_file(options.json, baseline.path):
            draft = OutputFile(f"{options.json}.incomplete", self._as_json)
            self._replaced, self._json = self._json, [draft]
        self._plot = []
        if options.plot:
            from hvd.bench._plot import draw  # now, as that takes longer than a signal leaves

            suffix = suffix_of(options.plot)
            self._plot = [
                OutputFile(options.plot, lambda: draw(self._rows, self._title(), baseline, suffix))
            ]

    def begin(self) -> None:
        lines = [_results.title(self._setup), *_hosts.lines(self._setup["ranks_by_host"])]
        if self._baseline:
            lines.append(f"Old: {self._baseline.path}, {self._baseline.title}")
        if self._replaced:
            lines.append(f"Only a complete sweep replaces it. Any other is in {self._json[0].path}")
        show("\n".join(f"# {line}" for line in lines + self._options.notes))

    def begin_section(self, collective: str, method: str) -> None:
        show(_table.heading(collective, method, self._options))

    def add(self, row: Row) -> None:
        self._rows.append(self._baseline.compared(row) if self._baseline else row)
        show(_table.line(self._rows[-1], self._options))
        for file in self._json + self._plot:
            file.refresh()

    def end(self, stopped_by: str | None) -> bool:
        """Only the first call counts. Returns False if a file could not be written."""
        if self._has_ended:
            return True
        self._has_ended, self._stopped_by = True, stopped_by
        # The quickest first, in case of a kill. The table's reader or terminal may be gone.
        is_saved = _save(self._json)
        if self._replaced and self._is_complete and (is_saved := _save(self._replaced)):
            self._json[0].path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            show(_table.ending(self._rows, stopped_by, self._options))
        return _save(self._plot, may_be_killed=stopped_by is not None) and is_saved

    @property
    def _is_complete(self) -> bool:
        return self._has_ended and self._stopped_by is None

    def _title(self) -> str:
        title = _results.title(self._setup) + " (incomplete)" * (not self._is_complete)
        return f"{title}\nold: {self._baseline.title}" if self._baseline else title

    def _as_json(self) -> bytes:
        content = {
            **self._setup,
            "complete": self._is_complete,
            "stopped_by": self._stopped_by,
            "results": [asdict(row) for row in self._rows],
            "time_over_old": _results.mean_over_old(self._rows),
            "avg_busbw": _results.average_busbw(self._rows),
        }
        return f"{json.dumps(content, indent=2)}\n".encode()


def _is_same_file(path: str, existing: str) -> bool:
    return os.path.exists(path) and os.path.samefile(path, existing)


def _save(files: list[OutputFile], may_be_killed: bool = False) -> bool:
    for file in files:
        try:
            (file.save_despite_a_kill if may_be_killed else file.save)()
        except OSError as error:
            complain(f"cannot write {file.path}: {error.strerror}")
            return False
    return True
