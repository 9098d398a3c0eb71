"""`RayExecutor`: a job that lives between calls."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import ray

from hvd import _executors
from hvd._compat import not_elastic
from hvd.ray._placement import Layout, start_workers
from hvd.ray._results import gather
from hvd.ray._settings import Settings, write_identity
from hvd.ray._worker import Site

T = TypeVar("T")

# A worker that does not answer within this is still in a call. Longer would delay the `shutdown`
# that follows a failure.
_BUSY_SECONDS = 2.0
# Idle workers leave as soon as rank 0 has their timelines and reports. This only bounds a hang.
_LEAVE_SECONDS = 60.0


class RayExecutor:
    """Runs functions on Ray actors, in which `init` forms one job. Call `ray.init` first.

    `settings` comes from `create_settings`. Give one of `num_workers` and `num_hosts`.

    - `num_workers` packs that many workers onto few nodes.
    - `num_hosts` takes that many nodes, with `num_workers_per_host` on each.
    - `cpus_per_worker`, and with `use_gpu` `gpus_per_worker`, are what each worker reserves. All
      workers of a node see the job's GPUs there, in the order of their local ranks.
    - Within a placement group, as under Ray Tune, the workers take any of its bundles, unless
      `use_current_placement_group` is false.
    - The arguments from `min_workers` on are for elastic jobs, which raise `NotImplementedError`.
    """

    def __init__(
        self,
        settings: Settings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: int | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        _check_gpus(use_gpu, gpus_per_worker)
        _refuse_elasticity(num_workers, min_workers, max_workers)
        self.settings = settings
        self.num_workers = num_workers
        self.num_hosts = num_hosts
        self.num_workers_per_host = num_workers_per_host
        self.cpus_per_worker = cpus_per_worker
        self.use_gpu = use_gpu
        self.gpus_per_worker = gpus_per_worker or int(use_gpu)
        self.use_current_placement_group = use_current_placement_group
        self._workers: list[Any] = []  # in rank order
        self._undo = contextlib.ExitStack()

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> Settings:
        """Make the settings for a `RayExecutor`.

        `placement_group_timeout_s` bounds the wait for resources, and `timeout_s` the actors'
        start. `nics` names the network interfaces for hvd and NCCL. hvd uses no ssh here, but
        writes `ssh_str` to `ssh_identity_file` unless that file exists.
        """
        if ssh_str and ssh_identity_file:
            write_identity(ssh_identity_file, ssh_str)
        return Settings(timeout_s, ssh_identity_file, placement_group_timeout_s, nics)

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Start the workers, and build an `executable_cls` in each, for `execute` to use.

        All build theirs at the same time, so the class may call `init`. `extra_env_vars` are set
        first. Raises `TimeoutError` if a limit in the settings passes.
        """
        layout = self._layout()
        self.shutdown()
        with contextlib.ExitStack() as undo:
            borrows = self.use_current_placement_group
            workers, sites = start_workers(layout, self.settings, borrows, undo)
            workers = self._connect(workers, sites, extra_env_vars or {})
            if executable_cls is not None:
                make = _bind("start", executable_cls, executable_args, executable_kwargs)
                gather([worker.build.remote(make) for worker in workers])
            self._workers, self._undo = workers, undo.pop_all()

    def run(
        self,
        fn: Callable[..., T],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: object = None,
    ) -> list[T]:
        """Call `fn(*args, **kwargs)` on every worker, and return the results in rank order.

        A worker's exception is raised at once, as an instance of both its own class and
        `RayTaskError`. A killed worker gives `RayActorError`. `callbacks` has no effect.
        """
        workers, call = self._started("run"), _bind("run", fn, args, kwargs)
        return gather([worker.call.remote(call) for worker in workers])

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Start `fn(*args, **kwargs)` on every worker, and return an `ObjectRef` for each rank."""
        workers, call = self._started("run_remote"), _bind("run_remote", fn, args, kwargs)
        return [worker.call.remote(call) for worker in workers]

    def execute(self, fn: Callable[[Any], T], callbacks: object = None) -> list[T]:
        """Like `run`, but call `fn` with the object that `start` built there, or with `None`."""
        workers, call = self._started("execute"), _bind("execute", fn)
        return gather([worker.execute.remote(call) for worker in workers])

    def execute_single(self, fn: Callable[[Any], T]) -> T:
        """Like `execute`, on rank 0 alone."""
        first, call = self._started("execute_single")[0], _bind("execute_single", fn)
        result: T = gather([first.execute.remote(call)])[0]
        return result

    def shutdown(self) -> None:
        """End the workers, busy or not, and free what `start` reserved. `start` may follow.

        If none is busy, this completes the timeline, and has rank 0 print `HVD_REPORT`'s report.
        """
        workers, self._workers = self._workers, []
        if not (workers and ray.is_initialized()):  # `ray.shutdown` has ended them
            return
        with self._undo:
            answers = [worker.site.remote() for worker in workers]
            leaving = [worker.leave.remote() for worker in workers]
            _, busy = ray.wait(answers, num_returns=len(workers), timeout=_BUSY_SECONDS)
            if not busy:
                ray.wait(leaving, num_returns=len(workers), timeout=_LEAVE_SECONDS)
            for answer in answers:  # or Ray would log the error of each that was lost
                answer.future()

    def _layout(self) -> Layout:
        given = f"num_workers={self.num_workers} and num_hosts={self.num_hosts}"
        if self.num_workers and self.num_hosts:
            raise AssertionError(f"RayExecutor.start: {given} are both set. Keep one.")
        if self.num_workers is None and self.num_hosts is None:
            raise TypeError(f"RayExecutor.start: {given}. Give RayExecutor one of them.")
        if self.num_hosts:
            shape = "STRICT_SPREAD", self.num_hosts, self.num_workers_per_host
        else:
            shape = "PACK", self.num_workers or 0, 1
        if min(shape[1:]) < 1:
            raise ValueError(
                f"RayExecutor.start: {given}, with num_workers_per_host="
                f"{self.num_workers_per_host}, make no worker. Ask for at least one."
            )
        return Layout(*shape, self.cpus_per_worker, self.gpus_per_worker)

    def _connect(
        self, workers: list[Any], sites: list[Site], extra: Mapping[str, object]
    ) -> list[Any]:
        """Give each worker its variables. Returns the workers in rank order."""
        interfaces = _executors.interface_names(self.settings.nics)
        far = next((site.address for site in sites if site.node != sites[0].node), None)
        store = workers[0].serve_store.remote(far, interfaces, self.settings.timeout_s)
        invitation = ray.get(store)
        gpus: dict[str, list[str]] = {}
        for site in sites:
            gpus.setdefault(site.node, []).extend(site.gpus)

        places = _executors.assign([site.node for site in sites])
        ranked = sorted(zip(places, workers, strict=True), key=lambda pair: pair[0].rank)
        calls = []
        for place, worker in ranked:
            variables = place.variables(invitation)
            if self.use_gpu:  # Ray shows an actor only its own, and it could not map its peers'
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[place.host])
            variables |= {name: str(value) for name, value in extra.items()}
            variables |= _executors.interface_variables(interfaces)
            calls.append(worker.take_place.remote(place.rank, variables))
        gather(calls)
        return [worker for _, worker in ranked]

    def _started(self, operation: str) -> list[Any]:
        if not self._workers:
            raise AttributeError(f"RayExecutor.{operation}: it has no workers. Call start first.")
        return self._workers


def _bind(
    operation: str,
    function: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """The call, in Ray's object store, so that it is pickled once for all ranks."""
    if not callable(function):
        raise TypeError(
            f"RayExecutor.{operation}: {function!r} cannot be called. Pass the function or class "
            "itself, without calling it."
        )
    return ray.put(functools.partial(function, *(() if args is None else args), **(kwargs or {})))


def _check_gpus(use_gpu: bool, gpus: int | None) -> None:
    if gpus and not use_gpu:
        raise ValueError(f"RayExecutor: gpus_per_worker={gpus} needs use_gpu=True.")
    if use_gpu and gpus is not None and gpus < 1:
        raise ValueError(f"RayExecutor: gpus_per_worker={gpus}. With use_gpu, give 1 or more.")


def _refuse_elasticity(size: int | None, least: int | None, most: int | None) -> None:
    if most and (least is None or least < 1):
        raise ValueError(
            f"RayExecutor: max_workers={most} is for elastic jobs, and min_workers={least} makes "
            "none. Give num_workers instead."
        )
    if least and size:
        raise ValueError(
            f"RayExecutor: min_workers={least} and num_workers={size} are both set. Keep "
            "num_workers."
        )
    if least:
        raise not_elastic(f"RayExecutor(min_workers={least})", "num_workers")
