"""Starting jobs: `run` from Python, and `horovodrun` from a shell."""

# Either describes a `JobSpec`. `_job` has `_rank` started once for each rank: by the mpiexec of the
# MPI in use, or for a job over TCP, directly or by ssh. That starts the user's command. For an
# elastic job, `_elastic` deals with each failure and each change of hosts.

from hvd.launch._function import run

__all__ = ["run"]
