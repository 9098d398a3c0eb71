"""A launcher without MPI, as a script: SIZE COMMAND... It ends all ranks if one fails."""

import os
import signal
import subprocess
import sys

from hvd._bootstrap import Table, serving
from hvd._common import launchers


def place(store, rank, size):
    """The variables that have a process join a job over TCP."""
    return {launchers.STORE: store, launchers.GLOO.rank: str(rank), launchers.GLOO.size: str(size)}


def main(size, command):
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with serving(Table().answer, [], 60) as store:
        ranks = [
            subprocess.Popen(
                command, env=os.environ | place(store, rank, size), start_new_session=True
            )
            for rank in range(size)
        ]
        try:
            for _ in ranks:
                if code := os.waitstatus_to_exitcode(os.wait()[1]):
                    return code if code > 0 else 128 - code
            return 0
        finally:
            for rank in ranks:
                rank.kill()


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
