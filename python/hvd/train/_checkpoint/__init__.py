"""Checkpoints. docs/checkpoints.md describes the format."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._collectives import all_or_none
from hvd._common import explain
from hvd._process_set import global_process_set
from hvd._storage import Unfit
from hvd.torch._sharding import parameters_of, replicas_of
from hvd.train._checkpoint import folder, model_state, optimizer_state, plain, randomness, shares
from hvd.train._checkpoint.errors import CheckpointError, step
from hvd.train._checkpoint.pieces import Reader, Writer

__all__ = [
    "CheckpointError",
    "Copies",
    "PathLike",
    "load",
    "load_checkpoint",
    "prepare",
    "save",
    "save_checkpoint",
]

PathLike = str | os.PathLike[str]
Copies = dict[str, dict[str, Any]]  # by name, other values for entries of the model's state dict


def save_checkpoint(
    path: PathLike, model: nn.Module, optimizer: Optimizer | None = None, *, state: Any = None
) -> None:
    """Replace the checkpoint in the folder `path`, all at once. Every rank must call this.

    It holds the model, the optimizer, each rank's random state, and rank 0's `state`: tensors,
    arrays, numbers and strings, in lists, tuples and dictionaries.
    """
    save("save_checkpoint", path, model, optimizer, state)


def load_checkpoint(
    path: PathLike, model: nn.Module, optimizer: Optimizer | None = None, *, weights: str = "last"
) -> Any:
    """Fill `model` and `optimizer` from a checkpoint, and return its `state`. On every rank.

    Any number of ranks may load it. With an optimizer and as many ranks as saved, the random state
    is restored too. In a checkpoint of `fit`, `weights` may also be "best" or "average".
    After a CheckpointError, nothing has changed.
    """
    return load("load_checkpoint", path, model, optimizer, weights=weights).state


def prepare(operation: str, path: PathLike, state: Any) -> bool:
    """Whether there is a checkpoint at `path`. Raises if `state` could not be saved there."""
    found = False
    with step(operation, Path(path)):
        plain.encode(state, "state", lambda tensor, key: None)
        if _runtime.rank() == 0:
            found = folder.prepare(Path(path))
    return _collectives.broadcast_object(found, 0, operation)


def save(
    operation: str,
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizer | None,
    state: Any,
    copies: Copies | None = None,
    generators: Sequence[torch.Generator] = (),
) -> None:
    path, live = _begin(operation, path, model, optimizer)
    writer, is_root = Writer(), _runtime.rank() == 0
    with step(operation, path):
        content = {
            "model": model_state.encode(writer, "model", live, live),
            "copies": {
                name: model_state.encode(writer, name, values, live)
                for name, values in (copies or {}).items()
            },
            "optimizer": optimizer and optimizer_state.encode(writer, model, optimizer),
        }
        own = shares.store_whole(writer, writes=True)
        random = plain.encode(randomness.capture(generators), f"random/{_runtime.rank()}", own)
        notes = {"random": random}
        if is_root:
            notes["content"] = content | {"state": plain.encode(state, "state", own)}
    _check_same_tensors(operation, path, content)
    folder.replace(operation, path, lambda file: writer.write(file, notes))


class Loaded(NamedTuple):
    state: Any
    copies: Copies


def load(
    operation: str,
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizer | None,
    *,
    weights: str = "last",
    generators: Sequence[torch.Generator] = (),
    resumes: Callable[[Any], None] | None = None,
) -> Loaded:
    """Read everything, and only then change anything.

    `resumes(state)` raises Unfit if the caller cannot go on from it. With it, copies are read.
    """
    path, live = _begin(operation, path, model, optimizer)
    with folder.verified_files(operation, path) as files, step(operation, path):
        reader = Reader(files)
        content = reader.notes(0)["content"]
        model_state.check(content["model"], live)
        state = plain.decode(content["state"], reader.read)
        if resumes:
            resumes(state)
        choices = {"last": {}} | content["copies"]
        if weights not in choices:
            raise Unfit(f"it holds no {weights!r} weights. Pass one of {list(choices)}.")
        values = model_state.decode(reader, content["model"] | choices[weights], live)
        stepper = optimizer and optimizer_state.decode(
            reader, content["optimizer"], model, optimizer
        )
        copies = {
            name: model_state.decode(reader, nodes, live)
            for name, nodes in (content["copies"] if resumes else {}).items()
        }
        continues = optimizer is not None and reader.ranks == _runtime.size()
        random = continues and plain.decode(reader.notes(_runtime.rank())["random"], reader.read)
    with step(operation, path):
        if stepper:
            stepper.install()
        live.update(values)  # and not `values` itself, which lacks the modules' version numbers
        model.load_state_dict(live)
        if random:
            randomness.restore(random, generators)
    return Loaded(state, copies)


def _begin(
    operation: str, path: PathLike, model: nn.Module, optimizer: Optimizer | None
) -> tuple[Path, dict[str, Any]]:
    """Check the arguments. Returns the path, and the model's own tensors."""
    with all_or_none(operation):
        for name, value, kind, expected in (
            ("path", path, str | os.PathLike, "the path of a folder"),
            ("model", model, nn.Module, "a torch.nn.Module"),
            ("optimizer", optimizer, Optimizer | None, "a torch.optim.Optimizer, or None"),
        ):
            if not isinstance(value, kind):
                problem = f"{name} is a {type(value).__qualname__}. Pass {expected}."
                raise TypeError(explain(operation, problem))
        live = model.state_dict(keep_vars=True)
    # Finding a shard's replicas may take a collective the first time, which a `step` must not hold.
    for value in [*live.values(), *(parameters_of(optimizer) if optimizer else ())]:
        if isinstance(value, Tensor):
            replicas_of(value, global_process_set)
    return Path(path), live


def _check_same_tensors(operation: str, path: Path, content: Mapping[str, Any]) -> None:
    """Rank 0's description is the only one saved, so it must be true of every rank's pieces."""
    described = {part: _references(node) for part, node in content.items()}
    roots = _collectives.broadcast_object(described, 0, operation)
    with step(operation, path):
        for part, references in described.items():
            if difference := references ^ roots[part]:
                key, shape = min(difference)
                raise Unfit(
                    f"of this rank and rank 0, only one has {key} with shape {shape}. Build and "
                    "train the same model on every rank."
                )


def _references(node: plain.Json) -> set[tuple[str, tuple[int, ...]]]:
    match node:
        case {"tensor": {"key": str(key), "shape": shape}}:
            return {(key, tuple(shape))}
        case dict() | list():
            return set().union(*map(_references, node.values() if isinstance(node, dict) else node))
    return set()
