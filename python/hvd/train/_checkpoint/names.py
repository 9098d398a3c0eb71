"""*Plain* names: those that a model's entries would have without torch's wrappers."""

from collections.abc import Callable, Collection, Mapping, Set
from typing import Final

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

# The attribute under which each kind of wrapper holds its module.
_COMPILED: Final = "_orig_mod"
_PARALLEL: Final = "module"
_CHECKPOINTED: Final = "_checkpoint_wrapped_module"  # in modules' paths, but not in a state dict


class Names:
    """The tables hold prefixes, so they also serve for a name that only a load hook knows."""

    def __init__(self, model: nn.Module) -> None:
        self._plain: dict[str, str] = {}
        self._keys: dict[str, str] = {}
        self._visit(model, "", "", "")

    def plain(self, name: str) -> str:
        """For a key of the state dict, a parameter's name, or a module's path and a dot."""
        return _with_prefix(name, self._plain)

    def module(self, path: str) -> str:
        """The plain path of a module, which its wrappers share."""
        return self.plain(path and f"{path}.").removesuffix(".")

    def key(self, plain: str) -> str:
        """The name under which `load_state_dict` takes that entry."""
        return _with_prefix(plain, self._keys)

    def guess(self, saved: Collection[str], own: Set[str]) -> Callable[[str], str]:
        """What makes plain the `saved` names, from a model that may have had other wrappers.

        A model's own "module" looks like a wrapper's, so the reading that gives most of `own` wins.
        """
        readings: list[Callable[[str], str]] = [
            self.plain,
            self._without_wrappers,
            lambda name: self._without_wrappers(name.replace(f"{_PARALLEL}.", "", 1)),
        ]
        return max(readings, key=lambda reading: len(own & set(map(reading, saved))))

    def _without_wrappers(self, name: str) -> str:
        *path, last = name.split(".")
        prefix = ""
        for part in path:
            if (
                part not in (_COMPILED, _PARALLEL, _CHECKPOINTED)
                or f"{prefix}{part}." in self._keys
            ):
                prefix += f"{part}."
        return prefix + last

    def _visit(self, module: nn.Module, plain: str, key: str, path: str) -> None:
        self._plain[key] = self._plain[path] = plain
        self._keys[plain] = key
        is_parallel = isinstance(module, DataParallel | DistributedDataParallel)
        for name, child in module._modules.items():
            if child is not None:
                is_wrapped = name in (_COMPILED, _CHECKPOINTED) or (
                    is_parallel and name == _PARALLEL
                )
                self._visit(
                    child,
                    plain if is_wrapped else f"{plain}{name}.",
                    key if name == _CHECKPOINTED else f"{key}{name}.",
                    f"{path}{name}.",
                )


def _with_prefix(name: str, replacements: Mapping[str, str]) -> str:
    """Replace the longest prefix that is listed. The empty one always is."""
    end = name.rfind(".")
    while name[: end + 1] not in replacements:
        end = name.rfind(".", 0, end)
    return replacements[name[: end + 1]] + name[end + 1 :]
