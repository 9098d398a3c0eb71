"""Starting jobs: `run` from Python, and `horovodrun` (cli.py) from a shell.

Either describes a `JobSpec`. `_job` hands it to the mpiexec of the MPI in use, which starts `_rank`
once for each rank, which starts the user's command. For an elastic job, `_elastic` does so again
after each failure or change of hosts.
"""

from hvd.launch._function import run

__all__ = ["run"]
