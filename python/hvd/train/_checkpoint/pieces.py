"""One rank's safetensors file: its *pieces* of tensors, and notes on where they belong.

A piece is a block of a tensor, or a span of a block's elements in row-major order. Together the
ranks' pieces hold each element once. A replica that differs from the first gets a key of its own.
"""

import json
import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from hvd import _runtime
from hvd._process_set import ProcessSet
from hvd._storage import Unfit
from hvd.train._checkpoint.blocks import Block
from hvd.train._checkpoint.plain import Json

_NOTES = "hvd"
# Longer notes go in a tensor. safetensors allows a header 100 MB, and quoting can double the text.
_HEADER_NOTES = 32 << 20

Checksums = dict[tuple[str, Block], tuple[str, int]]  # by key and block: the dtype and the CRC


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
    """A save is `add` for each tensor, `keep_differing` and `write`."""

    def __init__(self) -> None:
        self.checksums: Checksums = {}  # of the pieces that this rank writes for its replicas
        self._replicas: list[tuple[Tensor, Share, Json, tuple[str, int]]] = []
        self._tensors: dict[str, Tensor] = {}
        self._pieces: dict[str, Json] = {}
        self._references: dict[int, tuple[Tensor, Json]] = {}
        self._keys: set[str] = set()
        self._storages: set[int] = set()

    def add(self, tensor: Tensor, key: str, share: Share, holders: ProcessSet | None) -> Json:
        """A reference to the tensor of which `tensor` is this rank's share. Tied ones get one.

        The first of the share's `holders` writes it. None stands for this rank alone.
        """
        if id(tensor) in self._references:
            return self._references[id(tensor)][1]
        while key in self._keys:
            key += "'"
        self._keys.add(key)
        reference = {"key": key, "shape": list(share.shape), "dtype": dtype_name(tensor.dtype)}
        self._references[id(tensor)] = tensor, reference
        data = _storable(tensor)
        if holders is not None and holders.rank():
            self._replicas.append((tensor, share, reference, _checksum(data, tensor.dtype)))
            return reference
        self._keep(key, data, share)
        if holders is not None and holders.size() != 1:
            self.checksums[key, share.block] = _checksum(data, tensor.dtype)
        return reference

    def keep_differing(self, everyones: Iterable[Checksums]) -> None:
        """Keep each replica that is unlike the written one, and change its reference."""
        written = {piece: checksum for each in everyones for piece, checksum in each.items()}
        for tensor, share, reference, checksum in self._replicas:
            if written.get((reference["key"], share.block)) != checksum:
                reference["key"] = f"rank{_runtime.rank()}/{reference['key']}"
                self._keep(reference["key"], _storable(tensor), share)

    def write(self, file: Path, notes: dict[str, Json]) -> None:
        text = json.dumps({"pieces": self._pieces, **notes}, allow_nan=False)
        if len(text) <= _HEADER_NOTES:
            save_file(self._tensors, file, {_NOTES: text})
        else:
            data = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
            save_file(self._tensors | {_NOTES: data}, file)

    def _keep(self, key: str, data: Tensor, share: Share) -> None:
        if data.untyped_storage().data_ptr() in self._storages:  # which safetensors refuses
            data = data.clone()
        self._storages.add(data.untyped_storage().data_ptr())
        self._tensors[key], self._pieces[key] = data, share.to_json()


def _storable(tensor: Tensor) -> Tensor:
    """On the host, dense and real."""
    data = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return torch.view_as_real(data) if data.is_complex() else data


def _checksum(data: Tensor, dtype: torch.dtype) -> tuple[str, int]:
    flat = data.as_strided([data.numel()], [1])
    return dtype_name(dtype), zlib.crc32(flat.view(torch.uint8).numpy().data)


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

    def read(self, reference: Json, share: Share | None = None, *, copy: bool = True) -> Tensor:
        """A share of a tensor, by default all of it. With `copy`, in memory of its own.

        At another layout, this holds the share's block for a moment, and any saved block that has
        to be joined from spans.
        """
        key, dtype = reference["key"], _dtype(reference["dtype"])
        share = share or Share.whole(reference["shape"])
        for rank in self._order[:2]:
            if self.notes(rank)["pieces"].get(key) == share.to_json():
                piece = self._piece(rank, key, dtype)
                return piece.clone() if copy else piece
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
        if missing and key.startswith("rank"):
            raise Unfit(f"{key} is one rank's own shard. Split the model as it was split then.")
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
            text = (file.metadata() or {}).get(_NOTES) or file.get_tensor(_NOTES).numpy().tobytes()
            self._opened[rank] = file, json.loads(text)
        return self._opened[rank]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Unfit(f"it holds a tensor of dtype {name}, which this torch lacks. Upgrade torch.")
    return dtype
