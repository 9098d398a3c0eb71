"""Training that carries on when hosts come and go, for states made of Python objects.

Over TCP the ranks that remain form a new job, and `run` resumes there from the state's last commit.
An MPI job does not survive a lost rank, so under MPI horovodrun starts the script again.
"""

from hvd.elastic._run import run, run_fn
from hvd.elastic._state import ObjectState, State

__all__ = ["ObjectState", "State", "run", "run_fn"]
