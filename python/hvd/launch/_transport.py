"""Whether a job runs on MPI or over TCP."""

from hvd.launch._messages import say
from hvd.launch._mpi import Installation, installation
from hvd.launch._spec import JobSpec


def choose(job: JobSpec, is_elastic: bool, python: str) -> Installation | None:
    """The MPI for ranks of the interpreter `python`, or None for TCP."""
    has_mpi_flags = bool(job.mpi_arguments or job.binding_arguments)
    if job.controller == "jsrun":
        say("jsrun was asked for; the job runs on MPI, through its own launcher.")
    if job.controller in ("mpi", "jsrun") or (is_elastic and has_mpi_flags and not job.controller):
        try:
            return installation.find(python)
        except RuntimeError as error:
            raise RuntimeError(f"{error}\nOr give --gloo, to run over TCP.") from None
    if not (job.controller or is_elastic) and (mpi := _find_mpi(python)):
        return mpi
    if has_mpi_flags:
        say("the job runs over TCP, so --mpi-args and --binding-args are ignored.")
    return None


def _find_mpi(python: str) -> Installation | None:
    try:
        library = installation.find_library(python)
    except RuntimeError:
        return None
    try:
        return installation.find_launcher(library)
    except RuntimeError:  # its owner may count on InfiniBand
        say(f"found no launcher for {library}, so the job runs over TCP. See --check-build.")
        return None
