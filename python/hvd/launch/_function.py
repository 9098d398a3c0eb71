"""`run`: a Python function as a job."""

import operator
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import cloudpickle

from hvd._bootstrap import RUN_VARIABLE, Message
from hvd.launch import _hosts, _spec, _transport
from hvd.launch._elastic import describe, supervisor
from hvd.launch._job import Outcome, monitor

T = TypeVar("T")


def run(
    func: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Iterable[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """Call `func(*args, **kwargs)` on `num_proc` ranks, and return the results in rank order.

    Each rank is a fresh interpreter (`executable`, by default this one), in which `func` calls
    `init` itself. It gets no standard input. The function, its arguments and the results travel by
    cloudpickle, so the modules that `func` imports must be on every host.

    - `min_num_proc` or `host_discovery_script` makes the job elastic. `func` is then called in each
      new process, and the results are those of the first `min_num_proc` ranks.
    - `slots` is `horovodrun`'s `--slots-per-host`, `cooldown_range` its
      `--blacklist-cooldown-range`, and `use_gloo` and `use_mpi` its `--gloo` and `--mpi`. The other
      options mean what the flags of the same names do.
    - `np`, `min_np`, `max_np` and `network_interface` are deprecated spellings.

    If a rank fails, the job ends with a `RuntimeError` that holds the first traceback. Ctrl-C,
    Ctrl-Z and SIGTERM go to the ranks and then to the caller, unless it has a handler of its own.
    """
    size = operator.index(_renamed("np", np, "num_proc", num_proc))
    least = _renamed("min_np", min_np, "min_num_proc", min_num_proc)
    most = _renamed("max_np", max_np, "max_num_proc", max_num_proc)
    names = _renamed(
        "network_interface", network_interface, "network_interfaces", network_interfaces
    )
    if not callable(func):
        raise TypeError(f"run: func is {func!r}. Pass the function itself, without calling it.")
    if use_gloo and use_mpi:
        raise ValueError("run: both use_gloo and use_mpi are set. Keep one.")
    elasticity = describe(
        size,
        least,
        most,
        listed=hosts,
        hostfile=hostfile,
        script=host_discovery_script and os.fspath(host_discovery_script),
        slots_per_host=slots,
        reset_limit=reset_limit,
        cooldown=cooldown_range,
    )
    python = os.path.expanduser(executable or sys.executable)
    job = _spec.JobSpec(
        [python, "-m", "hvd.launch._task"],
        *((size, elasticity.hosts) if elasticity else _hosts.choose(size, hosts, hostfile)),
        start_seconds=_spec.start_seconds(start_timeout),
        controller="gloo" if use_gloo else "mpi" if use_mpi else None,
        interfaces=_spec.interface_names(names),
        ssh_port=None if ssh_port is None else int(ssh_port),
        ssh_identity_file=ssh_identity_file,
        mpi_arguments=_spec.split_arguments("mpi_args", mpi_args),
        output_folder=output_filename,
        verbose=bool(verbose),
    )
    # The function may refer to modules beside the caller's script. Another interpreter has its
    # own libraries, which ours must not shadow.
    search_path = sys.path if python == sys.executable else sys.path[:1]
    call = cloudpickle.dumps((func, args, kwargs or {}))
    mpi = _transport.choose(job, elasticity is not None, python)
    calls = _Calls(pickle.dumps((search_path, call)))
    services = {RUN_VARIABLE: calls.answer}
    if elasticity is None:
        return calls.results(monitor.run(job, mpi, owns_process=False, services=services), size)
    outcome = supervisor.run(job, elasticity, mpi, owns_process=False, services=services)
    return calls.results(outcome, elasticity.least)


def _renamed(old_name: str, old: Any, new_name: str, new: Any) -> Any:
    if old is None:
        return new
    message = f"run: {old_name} is deprecated. Use {new_name}."
    warnings.warn(message, DeprecationWarning, stacklevel=3)
    return old


class _Calls:
    """Hands out the task, and collects what each rank makes of it."""

    def __init__(self, task: bytes) -> None:
        self._task = task
        # By the subject of a rank's messages:
        self._results: dict[int, bytearray] = {}
        self._failures: dict[int, bytearray] = {}  # tracebacks, in order of arrival

    def answer(self, message: Message, subject: int, body: bytearray) -> bytes:
        if message is Message.TASK:  # what is there is from before a restart
            self._results.pop(subject, None)
            self._failures.pop(subject, None)
            return self._task
        (self._results if message is Message.RESULT else self._failures)[subject] = body
        return b""

    def results(self, outcome: Outcome, size: int) -> list[Any]:
        if outcome.signal is not None:
            signal.raise_signal(outcome.signal)  # the ranks have had it, and now the caller does
        # The first failure is the cause; the later ones mostly say that a rank has left.
        traces = (
            f"\n\nRank {outcome.ranks[subject]} failed first:\n{text.decode().rstrip()}"
            for subject, text in self._failures.items()
            if subject in outcome.ranks
        )
        trace = next(traces, "")
        if outcome.status != 0:
            cause = outcome.cause and f": {outcome.cause}"
            raise RuntimeError(f"mpirun failed with exit code {outcome.status}{cause}{trace}")
        first = sorted(outcome.ranks, key=outcome.ranks.__getitem__)[:size]
        if missing := [outcome.ranks[subject] for subject in first if subject not in self._results]:
            raise RuntimeError(
                f"run: ranks {missing} exited without a result. Return from the function, rather "
                f"than exit.{trace}"
            )
        return [pickle.loads(self._results.pop(subject)) for subject in first]
