"""Jobs whose ranks run beneath the tasks of one of Spark's barrier stages."""

# `_run` describes the job, `_stage` has Spark start it, and `_driver` follows it. In each task,
# `_barrier_task` starts a rank as a `_process`.

from hvd._compat import require_extra

require_extra("spark", "pyspark")

from hvd.spark import task  # noqa: E402
from hvd.spark._run import run, run_elastic  # noqa: E402

__all__ = ["run", "run_elastic", "task"]
