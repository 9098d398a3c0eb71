from horovod.spark import task
from hvd.spark import run, run_elastic

__all__ = ["run", "run_elastic", "task"]
