"""Reserving room for the workers, and starting them in it."""

import contextlib
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hvd.ray._settings import Settings
from hvd.ray._worker import BaseHorovodWorker, Site

_ANY_BUNDLE = -1


@dataclass(frozen=True)
class Layout:
    strategy: str
    bundles: int
    workers_per_bundle: int
    cpus: float  # for each worker
    gpus: float

    def resources(self, workers: int) -> dict[str, float]:
        amounts = {"CPU": self.cpus, "GPU": self.gpus}
        return {name: amount * workers for name, amount in amounts.items() if amount}


def start_workers(
    layout: Layout, settings: Settings, may_borrow: bool, undo: contextlib.ExitStack
) -> tuple[list[Any], list[Site]]:
    """The actors, once all run, and where they are. `undo` ends them, and frees their room."""
    indices = [index for index in range(layout.bundles) for _ in range(layout.workers_per_bundle)]
    seconds, mend = settings.timeout_s, "Raise timeout_s in create_settings."
    if group := ray.util.get_current_placement_group() if may_borrow else None:
        indices = [_ANY_BUNDLE] * len(indices)
        seconds += settings.placement_group_timeout_s  # others may yet have to leave the group
        mend = (
            f"Each wants {layout.resources(1)} of the current placement group, which has "
            f"{group.bundle_specs} in all. Enlarge it, or pass use_current_placement_group=False."
        )
    else:
        group = _reserve(layout, settings.placement_group_timeout_s, undo)

    actor = ray.remote(num_cpus=layout.cpus, num_gpus=layout.gpus)(BaseHorovodWorker)
    workers = []
    for index in indices:
        where = PlacementGroupSchedulingStrategy(
            group, index, placement_group_capture_child_tasks=False
        )
        workers.append(actor.options(scheduling_strategy=where).remote())
        undo.callback(ray.kill, workers[-1])

    sites = [worker.site.remote() for worker in workers]
    if late := ray.wait(sites, num_returns=len(sites), timeout=seconds)[1]:
        raise TimeoutError(
            f"RayExecutor.start: {len(late)} of {len(sites)} workers did not start within "
            f"{seconds:g} s. {mend}"
        )
    return workers, ray.get(sites)


def _reserve(layout: Layout, seconds: float, undo: contextlib.ExitStack) -> Any:
    bundle = layout.resources(layout.workers_per_bundle)
    group = ray.util.placement_group([bundle] * layout.bundles, layout.strategy)
    undo.callback(ray.util.remove_placement_group, group)
    if ray.wait([group.ready()], timeout=seconds)[1]:
        apart = ", each on a node of its own" if layout.strategy == "STRICT_SPREAD" else ""
        raise TimeoutError(
            f"RayExecutor.start: the cluster had no room within {seconds:g} s. Wanted: "
            f"{layout.bundles} x {bundle}{apart}. Free: {ray.available_resources()}. Ask for less, "
            "add nodes, or raise placement_group_timeout_s in create_settings."
        )
    return group
