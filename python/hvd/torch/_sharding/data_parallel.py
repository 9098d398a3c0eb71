"""torch's data-parallel wrappers, which would take a group's shards for copies of one tensor."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

from hvd import _runtime
from hvd._common import explain
from hvd.torch._patches import replace_everywhere
from hvd.torch._placement import placement_of


def guard_data_parallel() -> None:
    if not dist.is_available():
        return
    from torch.distributed import fsdp

    wrappers: list[Any] = [nn.parallel.DistributedDataParallel, fsdp.FullyShardedDataParallel]
    for wrapper in wrappers:
        wrapper.__init__ = _among_replicas(wrapper.__name__, wrapper.__init__)
    if fully_shard := getattr(fsdp, "fully_shard", None):  # since torch 2.6
        replace_everywhere({fully_shard: _among_replicas("fully_shard", fully_shard)})


def _among_replicas(operation: str, wrap: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wrap)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(wrap).bind(*args, **kwargs).arguments
        modules = given["module"] if isinstance(given["module"], list) else [given["module"]]
        for module in modules:
            ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                if (placement := placement_of(tensor)) and name not in ignored:
                    _check(operation, name, set(placement.group.ranks) & _ranks(given))
        return wrap(*args, **kwargs)

    return checked


def _ranks(given: dict[str, Any]) -> set[int]:
    if (mesh := given.get("mesh") or given.get("device_mesh")) is not None:
        return set(mesh.mesh.flatten().tolist())
    if not dist.is_initialized():  # the wrapper will raise, or start a group of all ranks
        return set(range(_runtime.size()))
    groups: Any = given.get("process_group") or dist.group.WORLD
    groups = groups if isinstance(groups, tuple) else [groups]
    return {rank for group in groups for rank in dist.get_process_group_ranks(group)}


def _check(operation: str, name: str, members: set[int]) -> None:
    if len(members) > 1:
        problem = (
            f"ranks {sorted(members)} hold different shards of {name}, and one's would overwrite "
            "the others'. Train with hvd.DistributedOptimizer or hvd.train.fit, or pass a process "
            "group of replicas alone."
        )
        raise ValueError(explain(operation, problem))
