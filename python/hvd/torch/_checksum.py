"""Tells whether tensors hold the same bits, on any device and with any number of threads."""

import zlib
from collections.abc import Iterable
from typing import Final

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

# A prime count of words, so that an element that moves within a matrix lands in another column.
_ROW_WORDS: Final = 4093
_ROW_BYTES: Final = 8 * _ROW_WORDS
_MOST_JOINED: Final = 256  # small tensors, which bounds their copy


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """One for each. Cost: a pass over it on its device, and under 64 KiB copied to the host."""
    return _crcs([[tensor] for tensor in _dense(tensors)])


def joint_checksum(tensors: Iterable[Tensor]) -> int:
    """One for all. Small ones are joined, since torch's calls for each cost more than a copy."""
    runs, small = [], dict[object, list[Tensor]]()
    for tensor in _dense(tensors):
        if tensor.nbytes < _ROW_BYTES:
            small.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        else:
            runs.append([tensor])
    for alike in small.values():
        runs += [alike[i : i + _MOST_JOINED] for i in range(0, len(alike), _MOST_JOINED)]
    return digest(_crcs(runs))


def digest(value: object) -> int:
    """Of plain Python data. Unlike `hash`, it is the same in every process."""
    return zlib.crc32(repr(value).encode())


def _crcs(runs: list[list[Tensor]]) -> list[int]:
    """Of each run's bytes, whose rows are first added up as integers, which is far faster.

    So it misses changes that cancel within a column, such as a swap of two elements that lie a
    multiple of `_ROW_BYTES` apart.
    """
    crcs = []
    with torch.no_grad():
        for run in runs:
            flat = _flatten_dense_tensors(run).resolve_conj().resolve_neg()
            data = flat.as_strided([flat.numel()], [1]).view(torch.uint8)
            # The last row stays as it is, since two changes of sign can cancel in a sum.
            if (summed := (flat.nbytes - 1) // _ROW_BYTES * _ROW_BYTES) > 0:
                aligned = data.clone() if data.storage_offset() % 8 else data
                sums = aligned[:summed].view(torch.int64).view(-1, _ROW_WORDS).sum(0)
                data = torch.cat([sums.view(torch.uint8), data[summed:]])
            crcs.append(zlib.crc32(data.cpu().numpy().data))
    return crcs


def _dense(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [_entries(tensor) if tensor.is_sparse else tensor for tensor in tensors]


def _entries(sparse: Tensor) -> Tensor:
    summed = sparse.detach().coalesce()
    return torch.tensor(checksums([summed.indices(), summed.values()]), device="cpu")
