"""What each of Spark's tasks does: start a rank, and keep the driver informed.

The rank is a fresh process, since Spark uses its Python workers again for other jobs.
"""

import os
import pickle
import shutil
import socket
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyspark import BarrierTaskContext, SparkFiles

from hvd import _executors
from hvd._bootstrap import RUN_VARIABLE, Caller, Message
from hvd.spark._process import Lines, RankProcess
from hvd.spark.task import GPUS_VARIABLE

# How often a silent rank's task asks whether to go on. Shorter would keep a large job's driver
# busy; longer would delay the error of a job that has failed.
_NEWS_SECONDS = 0.5


class News(NamedTuple):
    """The body of a task's Message.NEWS. Any answer but an empty one tells it to end its rank."""

    host: str
    lines: Lines
    status: int | None = None  # once the rank has ended


@dataclass(frozen=True)
class Task:
    invitation: str = field(repr=False)
    executable: str | None
    drivers_python: str
    env: Mapping[str, str | None] = field(repr=False)

    def __call__(self, _partition: Iterable[int]) -> list[None]:
        context = BarrierTaskContext.get()
        # Containers on one host need not share memory or GPUs.
        host = "-".join(filter(None, [socket.gethostname(), os.environ.get("CONTAINER_ID")]))
        place = _executors.assign(context.allGather(host))[context.partitionId()]
        with closing(Caller(self.invitation)) as driver:

            def goes_on(lines: Lines, status: int | None = None) -> bool:
                news = pickle.dumps(News(host, lines, status))
                return not driver.ask(Message.NEWS, news, place.rank)

            command = [self._python(), "-m", "hvd.launch._task"]
            rank = RankProcess(command, self._environment(place, context))
            try:
                while rank.status() is None and goes_on(rank.read(_NEWS_SECONDS)):
                    pass
            finally:
                last_lines = rank.end()
            # Spark would count the job as a success if its tasks ended before it is cancelled.
            while goes_on(last_lines, rank.status()) and rank.status() != 0:
                last_lines = []
                time.sleep(_NEWS_SECONDS)
        return []

    def _python(self) -> str:
        if self.executable:
            return os.path.expanduser(self.executable)
        return shutil.which(self.drivers_python) or sys.executable

    def _environment(self, place: _executors.Place, context: Any) -> dict[str, str]:
        given = {"PYTHONUNBUFFERED": "1", **os.environ, **self.env}
        env = {name: str(value) for name, value in given.items() if value is not None}
        for name in _executors.outer_places(env):
            del env[name]
        # What `addPyFile` and --py-files have brought is on our path alone.
        shipped = [entry for entry in sys.path if entry.startswith(SparkFiles.getRootDirectory())]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*shipped, env.get("PYTHONPATH")]))
        gpus = context.resources().get("gpu")
        env[GPUS_VARIABLE] = " ".join(gpus.addresses if gpus else ())
        return env | place.variables(self.invitation) | {RUN_VARIABLE: self.invitation}
