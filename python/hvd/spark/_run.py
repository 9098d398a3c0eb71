"""`run`: a Python function as a job on Spark."""

import functools
import operator
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TextIO, TypeVar

import cloudpickle
from pyspark import SparkContext

from hvd import _bootstrap, _executors
from hvd._bootstrap import network
from hvd._compat import not_elastic
from hvd.launch import _spec
from hvd.spark._barrier_task import Task
from hvd.spark._driver import Driver
from hvd.spark._process import Lines
from hvd.spark._stage import Stage, await_slots

T = TypeVar("T")

_START_VARIABLE = "HOROVOD_SPARK_START_TIMEOUT"
_START_SECONDS = 600  # Horovod's default
# How long a task tries to reach the driver, and so the longest that a rank outlives a killed one.
_CONNECT_SECONDS = 30


def run(
    fn: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str | None] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[T]:
    """Call `fn(*args, **kwargs)` on `num_proc` ranks, and return the results in rank order.

    Each rank is a fresh interpreter beneath a task of one barrier stage, in which `fn` calls `init`
    itself. Modules from `addPyFile` and `--py-files` can be imported there.

    - `num_proc` defaults to the context's `defaultParallelism`. Each rank needs a task slot, all at
      the same time.
    - `start_timeout` bounds the wait for those slots, and then `TimeoutError` is raised. It
      defaults to `HOROVOD_SPARK_START_TIMEOUT`, or 600 seconds.
    - `env` is added to the task's environment. `None` removes a variable.
    - `stdout` and `stderr` are text streams for the ranks' lines, tagged as in `[0]<stdout>:`.
    - `nics` names the network interfaces for hvd and NCCL.
    - `executable` is the ranks' Python: by default the driver's, or the task's on a host that
      lacks it.
    - `use_gloo`, `use_mpi` and `extra_mpi_args` have no effect. The last two warn, unless
      `verbose` is 0.

    If a rank fails, the Spark job is cancelled, and `RuntimeError` gives the rank, its host, its
    exit code and its traceback. The context stays usable. Dynamic allocation is refused with
    `RuntimeError`, since barrier mode does not work with it.
    """
    if not callable(fn):
        raise TypeError(f"run: fn is {fn!r}. Pass the function itself, without calling it.")
    if use_gloo and use_mpi:
        raise ValueError("run: both use_gloo and use_mpi are set. Keep one.")
    seconds = _spec.seconds("run: start_timeout", start_timeout, _START_VARIABLE, _START_SECONDS)
    context = _active_context()
    size = context.defaultParallelism if num_proc is None else operator.index(num_proc)
    if size < 1:
        raise ValueError(f"run: num_proc is {size}. Ask for at least one rank.")
    if verbose and (use_mpi or extra_mpi_args):
        message = "run: use_mpi and extra_mpi_args have no effect. On Spark, hvd runs over TCP."
        warnings.warn(message, stacklevel=2)

    # The function may refer to modules beside the caller's script, if the ranks can see those.
    call = pickle.dumps((sys.path[:1], cloudpickle.dumps((fn, args, kwargs or {}))))
    streams = {"stdout": stdout or sys.stdout, "stderr": stderr or sys.stderr}
    driver = Driver(size, call, functools.partial(_show, streams, prefix_output_with_timestamp))
    interfaces = _executors.interface_names(nics)
    variables = {**(env or {}), **_executors.interface_variables(interfaces)}

    deadline = time.monotonic() + seconds
    await_slots(context, size, seconds)
    addresses = _addresses(context, interfaces)
    with _bootstrap.serving(driver.answer, addresses, _CONNECT_SECONDS) as invitation:
        task = Task(invitation, executable, sys.executable, variables)
        return driver.follow(Stage(context, size, task), deadline)


def run_elastic(*args: Any, **kwargs: Any) -> NoReturn:
    """Not provided: raises `NotImplementedError`. For an elastic job, use `horovodrun`."""
    raise not_elastic("horovod.spark.run_elastic", "horovod.spark.run")


def _active_context() -> Any:
    context = SparkContext._active_spark_context
    if context is None:
        raise Exception(
            "run: there is no active SparkContext. Start a SparkSession first, and not through "
            "Spark Connect."
        )
    is_dynamic = context.getConf().get("spark.dynamicAllocation.enabled", "").lower() == "true"
    if is_dynamic and not context._jsc.isLocal():
        raise RuntimeError(
            "run: Spark's barrier mode, which starts the ranks, does not work with "
            "spark.dynamicAllocation.enabled=true. Set it to false."
        )
    return context


def _addresses(context: Any, interfaces: Sequence[str]) -> list[str]:
    """At which the tasks may reach this process, the likeliest first. Empty if all are here."""
    known = context.getConf().get("spark.driver.host").strip("[]")
    if context.master.startswith("local") or known in ("localhost", network.LOOPBACK, "::1"):
        return []
    # The executors know the driver by that name, though it may be a proxy's, for Spark's ports.
    return list(dict.fromkeys([*network.addresses_for(known, interfaces), known]))


def _show(streams: Mapping[str, TextIO], timestamps: bool, rank: int, lines: Lines) -> None:
    stamp = time.ctime() if timestamps else ""
    for name, line in lines:
        tag = _spec.GLOO_TAG.format(rank=rank, stream=name)
        streams[name].write(stamp + tag + line.decode(errors="replace"))
    for name in {name for name, _ in lines}:
        streams[name].flush()
