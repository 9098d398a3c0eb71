"""The Spark job: one barrier stage, with a task for each rank."""

import time
import uuid
from typing import Any

from pyspark import InheritableThread

from hvd.spark._barrier_task import Task

_POLL_SECONDS = 0.1
_CANCEL_SECONDS = 5.0


def slots(context: Any) -> int:
    """How many tasks the present executors can run at once. Only the JVM's API tells."""
    scala = context._jsc.sc()
    return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))


def await_slots(context: Any, size: int, seconds: float) -> None:
    """Spark would wait too, but looks only every 15 s, and cannot be cancelled meanwhile."""
    deadline = time.monotonic() + seconds
    while (found := slots(context)) < size:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"Timed out waiting for Spark to offer num_proc={size} task slots: it has {found} "
                f"after {seconds:g} s. Lower num_proc, add executors, or raise start_timeout."
            )
        time.sleep(_POLL_SECONDS)


class Stage:
    """Runs on a thread of its own, which leaves the caller's job group as it is."""

    def __init__(self, context: Any, size: int, task: Task) -> None:
        self.error: Exception | None = None
        self._context, self._group = context, f"horovod.spark.run-{uuid.uuid4().hex}"
        self._thread = InheritableThread(lambda: self._run(size, task), daemon=True)
        self._thread.start()

    def is_running(self) -> bool:
        return bool(self._thread.is_alive())

    def cancel(self) -> None:
        """Repeatedly, since Spark ignores this until the thread has submitted the job."""
        deadline = time.monotonic() + _CANCEL_SECONDS
        while self.is_running() and self._context._jsc and time.monotonic() < deadline:
            self._context.cancelJobGroup(self._group)
            self._thread.join(_POLL_SECONDS)

    def _run(self, size: int, task: Task) -> None:
        try:
            self._context.setJobGroup(self._group, "horovod.spark.run", interruptOnCancel=True)
            self._context.parallelize(range(size), size).barrier().mapPartitions(task).collect()
        except Exception as error:
            self.error = error
