"""Jobs whose ranks are Ray's actors."""

from hvd._compat import require_extra

require_extra("ray", "ray")

from hvd.ray import ray_logger  # noqa: E402
from hvd.ray._elastic import ElasticRayExecutor  # noqa: E402
from hvd.ray._executor import RayExecutor  # noqa: E402
from hvd.ray._worker import BaseHorovodWorker  # noqa: E402

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor", "ray_logger"]
