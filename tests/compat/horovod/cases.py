"""One rank of a comparison. This and the suites also run on Horovod's Python 3.9.

A suite, cases_<name>.py, imports its front end as `hvd`, defines `plain(tensor)` and holds a
`cases = Cases()`. A case is a function that every rank calls. What it returns, or the class of
what it raises, must be the same on both sides, unless `differs` gives the reason why not. If hvd
then raises, the reason names the class. After changing a case, run record.py.
"""

import importlib
import itertools
import json
import sys
from functools import partial
from pathlib import Path


class Cases:
    def __init__(self):
        self.all = {}

    def __call__(self, differs=None, **axes):
        """Register a function, once for each combination of the values in `axes`."""

        def register(function):
            for values in itertools.product(*axes.values()):
                arguments = {axis: values[index] for index, axis in enumerate(axes)}
                name = " ".join([function.__name__, *map(str, values)])
                self.all[name] = partial(function, **arguments), differs
            return function

        return register


def as_json(value, plain):
    if isinstance(value, (list, tuple)):
        return {type(value).__name__: [as_json(item, plain) for item in value]}
    if isinstance(value, dict):
        return {str(key): as_json(item, plain) for key, item in value.items()}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    return plain(value)


def load(suite_name):
    return importlib.import_module(f"tests.compat.horovod.cases_{suite_name}")


def run(suite_name):
    """For each case, every rank's outcome and the reason why hvd's differs. Collective."""
    suite, records = load(suite_name), {}
    for name, (function, differs) in suite.cases.all.items():
        try:
            outcome = as_json(function(), suite.plain)
        except Exception as error:
            # hvd tells kinds of HorovodInternalError apart, by subclasses.
            names = [base.__name__ for base in type(error).__mro__]
            outcome = {
                "raises": "HorovodInternalError" if "HorovodInternalError" in names else names[0]
            }
        records[name] = suite.hvd.allgather_object(outcome, name="outcome"), differs
    return records


def main(suite_name, output):
    hvd = load(suite_name).hvd
    hvd.init()
    records = run(suite_name)
    if hvd.rank() == 0:
        Path(output).write_text(json.dumps({name: records[name][0] for name in records}))


if __name__ == "__main__":
    main(*sys.argv[1:])
