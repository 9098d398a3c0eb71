"""safetensors files, read and written a part at a time."""

import json
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from hvd._storage import flush
from hvd.parallel._pretrained.deferred import Deferred, Index, row_blocks


class DeferringFile:
    """As `safetensors.safe_open`, but that a whole slice, `get_slice(key)[...]`, is deferred."""

    def __init__(self, path: str, *args: Any, **kwargs: Any) -> None:
        self._path = path
        self._file: Any = safetensors.safe_open(path, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "DeferringFile":
        return self

    def __exit__(self, *error: Any) -> None:
        self._file.__exit__(*error)

    def get_slice(self, key: str) -> "_DeferringSlice":
        return _DeferringSlice(self._path, key, self._file.get_slice(key))


class _DeferringSlice:
    def __init__(self, path: str, key: str, mapped: Any) -> None:
        self._path, self._key, self._mapped = path, key, mapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mapped, name)

    def __getitem__(self, index: Any) -> Tensor:
        view: Tensor = self._mapped[index]  # which touches no page
        if index is not ...:
            return view
        return Deferred(partial(_read, self._path, self._key), view.shape, view.dtype)


def _read(path: str, key: str, index: Index) -> Tensor:
    """Through a mapping of its own, since a lasting one would keep all read pages resident."""
    with safetensors.safe_open(path, "pt") as file:
        part: Tensor = file.get_slice(key)[index or ...]
    return part


def save_file(
    tensors: Mapping[str, Tensor], path: str, metadata: Mapping[str, str] | None = None
) -> None:
    """As safetensors' own, which would need all of the file's tensors in memory at once."""
    header: dict[str, object] = {"__metadata__": dict(metadata or {})}
    # The widest first, which leaves each aligned.
    ordered, end = sorted(tensors.items(), key=lambda item: -item[1].element_size()), 0
    for name, tensor in ordered:
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {
            "dtype": _name_of(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            for index in row_blocks(tensor):
                block = tensor.read(index) if isinstance(tensor, Deferred) else tensor[index]
                file.write(
                    block.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
                )
    flush(Path(path))


@cache
def _name_of(dtype: torch.dtype) -> str:
    """As the header of safetensors' own file has it."""
    header = json.loads(safetensors.torch.save({"": torch.empty(0, dtype=dtype)})[8:])
    return str(header[""]["dtype"])
