"""One rank's safetensors file: its *pieces* of tensors, and notes on where they belong.

A piece is a block of a tensor, or a span of a block's elements in row-major order. Together the
ranks' pieces hold each element once.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from hvd import _runtime
from hvd._storage import Unfit
from hvd.train._checkpoint.blocks import Block
from hvd.train._checkpoint.plain import Json

_NOTES = "hvd"


class Share(NamedTuple):
    """What a rank holds of a tensor of `shape`."""

    shape: tuple[int, ...]
    block: Block
    span: slice | None = None

    @classmethod
    def whole(cls, shape: Any) -> "Share":
        return cls(tuple(shape), Block.whole(shape))

    def to_json(self) -> Json:
        span = None if self.span is None else [self.span.start, self.span.stop]
        return {"block": self.block.to_json(), "span": span}


class Writer:
    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._pieces: dict[str, Json] = {}
        self._references: dict[int, tuple[Tensor, Json]] = {}
        self._keys: set[str] = set()
        self._storages: set[int] = set()

    def add(self, tensor: Tensor, key: str, share: Share, *, writes: bool) -> Json:
        """A reference to the tensor of which `tensor` is this rank's share. Tied ones get one."""
        if id(tensor) in self._references:
            return self._references[id(tensor)][1]
        while key in self._keys:
            key += "'"
        self._keys.add(key)
        if writes:
            self._tensors[key], self._pieces[key] = self._storable(tensor), share.to_json()
        reference = {"key": key, "shape": list(share.shape), "dtype": dtype_name(tensor.dtype)}
        self._references[id(tensor)] = tensor, reference
        return reference

    def write(self, file: Path, notes: dict[str, Json]) -> None:
        text = json.dumps({"pieces": self._pieces, **notes}, allow_nan=False)
        save_file(self._tensors, file, {_NOTES: text})

    def _storable(self, tensor: Tensor) -> Tensor:
        """On the host, dense, real, and sharing memory with no other."""
        data = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        if data.untyped_storage().data_ptr() in self._storages:
            data = data.clone()
        self._storages.add(data.untyped_storage().data_ptr())
        return torch.view_as_real(data) if data.is_complex() else data


class Reader:
    """Opens a file only when it needs it. With the saver's layout, that is two at most."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self._opened: dict[int, tuple[Any, Json]] = {}
        self._order = list(dict.fromkeys([_runtime.rank() % len(files), *range(len(files))]))

    @property
    def ranks(self) -> int:
        """How many saved."""
        return len(self._files)

    def notes(self, rank: int) -> Json:
        return self._open(rank)[1]

    def read(self, reference: Json, share: Share | None = None) -> Tensor:
        """A share of a tensor, by default all of it, in memory of its own.

        At another layout, this holds the share's block for a moment, and any saved block that has
        to be joined from spans.
        """
        key, dtype = reference["key"], _dtype(reference["dtype"])
        share = share or Share.whole(reference["shape"])
        for rank in self._order[:2]:
            if self.notes(rank)["pieces"].get(key) == share.to_json():
                return self._piece(rank, key, dtype).clone()
        block = self._assemble(key, dtype, share.block)
        return block if share.span is None else block.view(-1)[share.span].clone()

    def _assemble(self, key: str, dtype: torch.dtype, wanted: Block) -> Tensor:
        result = torch.empty(wanted.shape, dtype=dtype, device="cpu")
        missing = result.numel()
        spans: dict[Block, dict[int, Tensor]] = {}
        for rank in self._order:
            if not missing:
                break
            piece = self.notes(rank)["pieces"].get(key)
            if piece is None:
                continue
            block = Block.from_json(piece["block"])
            overlaps = list(wanted.overlaps(block))
            if not overlaps:
                continue
            data = self._piece(rank, key, dtype)
            if piece["span"] is not None:
                parts = spans.setdefault(block, {})
                parts[piece["span"][0]] = data
                if sum(map(len, parts.values())) < math.prod(block.shape):
                    continue
                data = torch.cat([parts[start] for start in sorted(parts)]).view(block.shape)
            for target, source in overlaps:
                result[target] = data[source]
                missing -= result[target].numel()
        if missing:
            raise Unfit(f"it is incomplete: its files do not hold all of {key}. Save it again.")
        return result

    def _piece(self, rank: int, key: str, dtype: torch.dtype) -> Tensor:
        """Mapped, so that only the pages that are used get read."""
        data: Tensor = self._open(rank)[0].get_tensor(key)
        return torch.view_as_complex(data) if dtype.is_complex else data

    def _open(self, rank: int) -> tuple[Any, Json]:
        if rank not in self._opened:
            file: Any = safe_open(self._files[rank], "pt")
            self._opened[rank] = file, json.loads(file.metadata()[_NOTES])
        return self._opened[rank]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Unfit(f"it holds a tensor of dtype {name}, which this torch lacks. Upgrade torch.")
    return dtype
