"""How a signal reaches ranks on any host: as one that their mpiexec forwards.

A connection of our own would be simpler, but a job must work where a firewall lets only MPI
through. Each mpiexec forwards only a few signals, and dies of or acts on the rest. Open MPI's
answers SIGINT and SIGTERM by killing the ranks within a second. So a signal may travel as another,
its carrier, which the rank's process turns back.

Two entries are special. The carrier of SIGTSTP pauses and resumes by turns, since MPICH has none to
spare. That of SIGKILL is for mpiexec itself: it ends the job at once, and leaves no files.
"""

from signal import (
    SIGALRM,
    SIGINT,
    SIGKILL,
    SIGQUIT,
    SIGTERM,
    SIGTSTP,
    SIGUSR1,
    SIGUSR2,
    SIGVTALRM,
    SIGXCPU,
)

from hvd.launch._mpi import Family

_HYDRA: dict[int, int] = {
    SIGINT: SIGINT,
    SIGTERM: SIGTERM,
    SIGUSR1: SIGUSR1,
    SIGUSR2: SIGQUIT,
    SIGKILL: SIGKILL,
}

CARRIERS: dict[Family, dict[int, int]] = {
    Family.MPICH: {**_HYDRA, SIGTSTP: SIGALRM},
    Family.INTEL: {**_HYDRA, SIGTSTP: SIGTSTP},
    Family.OPEN_MPI: {
        SIGINT: SIGVTALRM,
        SIGTERM: SIGXCPU,
        SIGUSR1: SIGUSR1,
        SIGUSR2: SIGUSR2,
        SIGTSTP: SIGALRM,
        SIGKILL: SIGTERM,
    },
}
