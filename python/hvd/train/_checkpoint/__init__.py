"""Checkpoints. docs/formats.md describes the format."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvd import _collectives, _runtime
from hvd._collectives import all_or_none
from hvd._common import explain, ops
from hvd._process_set import global_process_set
from hvd._storage import Unfit
from hvd.torch._sharding import parameters_of, replicas_of
from hvd.train._checkpoint import (
    differences,
    folder,
    optimizer_state,
    plain,
    randomness,
    shares,
    undo,
)
from hvd.train._checkpoint.errors import CheckpointError, step
from hvd.train._checkpoint.kept import keep
from hvd.train._checkpoint.model_state import ModelState
from hvd.train._checkpoint.names import Names
from hvd.train._checkpoint.pieces import Reader, Writer

__all__ = [
    "CheckpointError",
    "Copies",
    "Names",
    "PathLike",
    "keep",
    "load",
    "load_checkpoint",
    "prepare",
    "randomness",
    "save",
    "save_checkpoint",
]

PathLike = str | os.PathLike[str]
Copies = dict[str, dict[str, Any]]  # by name, other values for entries of the model's state dict


def save_checkpoint(
    path: PathLike, model: nn.Module, optimizer: Optimizer | None = None, *, state: Any = None
) -> None:
    """Replace the checkpoint in the folder `path`, all at once. Every rank must call this.

    All ranks must share the folder. Other files in it are left alone. The checkpoint holds the
    model, the optimizer, the random state and `state`: tensors, NumPy arrays and scalars, numbers,
    strings, bytes and None, in lists, tuples and dictionaries. What differs between ranks is saved
    for each, and a rank that passes no `state` will load rank 0's.

    Any other value in `state`, or a failure to write, raises `CheckpointError` on every rank and
    leaves the previous checkpoint.
    """
    save("save_checkpoint", path, model, optimizer, state)


def load_checkpoint(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    weights: str = "last",
    saved_by: int | None = None,
) -> Any:
    """Fill `model` and `optimizer` from a checkpoint, and return its `state`, on the host.

    Every rank must call this, but there may be any number. With an optimizer and as many ranks as
    saved, each rank's random state of Python, NumPy and torch is restored too.

    - `optimizer`: a plain, distributed or sharded one loads what any of these saved. Parameter
      groups that were added in training are added again.
    - `weights`: in a checkpoint of `fit`, `"last"`, `"best"` or `"average"`. The average has its
      own BatchNorm statistics once `fit` has returned, and until then the last epoch's.
    - `saved_by`: the rank whose values to take where the ranks differed. By default each takes its
      own.

    Lazy modules and load hooks work as in `load_state_dict`, and another dtype is converted. A
    missing or damaged file, a newer version, other names, shapes or optimizer groups, or a model on
    the meta device raises `CheckpointError` on every rank, and nothing has changed.
    """
    return load("load_checkpoint", path, model, optimizer, weights=weights, saved_by=saved_by).state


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
    position: Any = None,
) -> None:
    """`position` is this rank's own, as its random state is, and is loaded only with that."""
    path, entries = _begin(operation, path, model, optimizer)
    writer = Writer()
    with step(operation, path):
        content = {
            "model": entries.encode(writer, "model", entries.live),
            "metadata": entries.metadata(),
            "copies": {
                name: entries.encode(writer, name, values)
                for name, values in (copies or {}).items()
            },
            "optimizer": optimizer and optimizer_state.encode(writer, entries, optimizer),
            "state": plain.encode(state, "state", shares.store_whole(writer)),
        }
        own, statistics = shares.store_whole(writer, None), entries.statistics()
        private = {
            name: plain.encode(value, f"{name}/{_runtime.rank()}", own)
            for name, value in (("random", randomness.capture(generators)), ("position", position))
        }
    everyones = _collectives.allgather_object((optimizer is None, writer.checksums), operation)
    with step(operation, path):
        if everyones[0][0] != (optimizer is None):
            raise Unfit(
                "of this rank and rank 0, only one has an optimizer. Pass it on all or none."
            )
        writer.keep_differing(checksums for _, checksums in everyones)
    steps_alone = getattr(optimizer, "op", None) == ops.Adasum
    notes = differences.notes_on(operation, content, statistics, steps_alone) | private
    folder.replace(operation, path, lambda file: writer.write(file, notes))


class Loaded(NamedTuple):
    state: Any
    copies: Copies
    position: Any


def load(
    operation: str,
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizer | None,
    *,
    weights: str = "last",
    saved_by: int | None = None,
    generators: Sequence[torch.Generator] = (),
    resumes: Callable[[Any], None] | None = None,
) -> Loaded:
    """Load on all ranks, or leave all as they were.

    `resumes(state)` raises Unfit if the caller cannot go on from it. With it, copies are read, and
    the ranks are known to be replicas.
    """
    path, entries = _begin(operation, path, model, optimizer)
    with (
        folder.verified_files(operation, path) as files,
        undo.on_failure() as remember,
        step(operation, path),
    ):
        reader = Reader(files)
        # Without an optimizer no training goes on, so any rank's state will do.
        needed = [] if resumes else ["model", "optimizer", "state"] if optimizer else ["model"]
        content = differences.content_for(reader, saved_by, needed)
        if "metadata" not in content:
            content = _with_plain_names(content, entries)
        state = plain.decode(content["state"], reader.read)
        if resumes:
            resumes(state)
        choices = {"last": {}} | content["copies"]
        if weights not in choices:
            raise Unfit(f"it holds no {weights!r} weights. Pass one of {list(choices)}.")
        for each in undo.steps(model, optimizer, generators):
            remember(each)
        entries.load(reader, content["model"] | choices[weights], content["metadata"])
        if optimizer is not None:
            optimizer_state.load(reader, content["optimizer"], entries, optimizer)
        copies = {
            name: entries.decode(reader, nodes)
            for name, nodes in (content["copies"] if resumes else {}).items()
        }
        position = None
        if optimizer is not None and reader.ranks == _runtime.size():
            notes = reader.notes(_runtime.rank())
            randomness.restore(plain.decode(notes["random"], reader.read), generators)
            position = plain.decode(notes.get("position"), reader.read)
    return Loaded(state, copies, position)


def _with_plain_names(content: differences.Content, entries: ModelState) -> differences.Content:
    """hvd 0.1.0 saved no metadata, and left the wrappers' prefixes in the names."""
    plain_name = entries.names.guess(content["model"], set(map(entries.names.plain, entries.live)))

    def renamed(nodes: plain.Json) -> plain.Json:
        return {plain_name(name): node for name, node in nodes.items()}

    if optimizer := content["optimizer"]:
        groups = [list(map(plain_name, group)) for group in optimizer["names"]]
        optimizer = optimizer | {"names": groups}
    copies = {name: renamed(nodes) for name, nodes in content["copies"].items()}
    changed = {"model": renamed(content["model"]), "copies": copies, "optimizer": optimizer}
    return content | changed | {"metadata": {}}


def _begin(
    operation: str, path: PathLike, model: nn.Module, optimizer: Optimizer | None
) -> tuple[Path, ModelState]:
    """Check the arguments."""
    with all_or_none(operation):
        for name, value, kind, expected in (
            ("path", path, str | os.PathLike, "the path of a folder"),
            ("model", model, nn.Module, "a torch.nn.Module"),
            ("optimizer", optimizer, Optimizer | None, "a torch.optim.Optimizer, or None"),
        ):
            if not isinstance(value, kind):
                problem = f"{name} is a {type(value).__qualname__}. Pass {expected}."
                raise TypeError(explain(operation, problem))
        entries = ModelState(model)
    # Finding a shard's replicas may take a collective the first time, which a `step` must not hold.
    for value in [*entries.live.values(), *(parameters_of(optimizer) if optimizer else ())]:
        if isinstance(value, Tensor):
            replicas_of(value, global_process_set)
    return Path(path), entries
