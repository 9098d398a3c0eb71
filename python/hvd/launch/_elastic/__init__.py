"""Supervising an elastic job."""

from hvd.launch._elastic import supervisor
from hvd.launch._elastic.elasticity import Elasticity, describe

__all__ = ["Elasticity", "describe", "supervisor"]
