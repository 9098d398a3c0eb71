from horovod.ray import ray_logger
from hvd.ray import BaseHorovodWorker, ElasticRayExecutor, RayExecutor

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor", "ray_logger"]
