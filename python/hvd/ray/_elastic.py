"""Horovod's elastic executor, by name only."""

from typing import Any, NoReturn

from hvd._compat import not_elastic


class ElasticRayExecutor:
    """Not provided: raises `NotImplementedError`. For an elastic job, use `horovodrun`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.create_settings()

    @staticmethod
    def create_settings(*args: Any, **kwargs: Any) -> NoReturn:
        """Not provided: raises `NotImplementedError`."""
        raise not_elastic("ElasticRayExecutor", "RayExecutor with num_workers")
