"""Small parameters that are gathered as one flat tensor, a *pack*."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvd._process_set import ProcessSet, engine_of
from hvd.torch._sharding.slices import own_span


def joined(flats: list[Tensor]) -> Tensor:
    """As `torch.cat`, which under autocast refuses some dtypes."""
    return torch.cat(flats, out=flats[0].new_empty(0))


class Pack:
    """Views of parameters of one dtype and device, whose sizes leave one remainder among the ranks.

    The ranks whose slices are as long then send a matrix, with a row from each rank and some
    columns for each parameter. So one copy or two fill a parameter, however many ranks there are.
    """

    def __init__(self, params: Sequence[Tensor], among: ProcessSet) -> None:
        wholes = list(map(Tensor.detach, params))  # a shard's own `detach` would mark its result
        dense = [whole.contiguous() for whole in wholes]
        self._copies = [pair for pair in zip(wholes, dense, strict=True) if pair[0] is not pair[1]]
        flats = [each.view(-1) for each in dense]
        self.slices = [flat[own_span(flat, among)] for flat in flats]
        self.length = sum(map(len, flats))
        members = len(among.ranks or ())
        longer = len(flats[0]) % members
        ends = [longer * (len(flat) // members + 1) for flat in flats]
        heads = [flat[:end] for flat, end in zip(flats, ends, strict=True) if longer]
        tails = [flat[end:] for flat, end in zip(flats, ends, strict=True)] if longer else flats
        self._matrices = [
            (rows, [len(part) // rows for part in parts], [part.view(rows, -1) for part in parts])
            for rows, parts in ((longer, heads), (members - longer, tails))
            if rows
        ]

    def refresh(self) -> None:
        """Bring `slices` up to date. Those of parameters that are not contiguous are no views."""
        for whole, copy in self._copies:
            copy.copy_(whole)

    def fill(self, gathered: Tensor) -> None:
        """Write the joined `slices` of all ranks to the parameters."""
        start = 0
        for rows, widths, blocks in self._matrices:
            end = start + rows * sum(widths)
            torch.split_with_sizes_copy(gathered[start:end].view(rows, -1), widths, 1, out=blocks)
            start = end
        for whole, copy in self._copies:
            whole.copy_(copy)


def gather_packs(packs: Sequence[Pack], name: str, among: ProcessSet) -> None:
    """One allgather, and two more copies than gathering each parameter in place would take."""
    owns = [joined(pack.slices) for pack in packs]
    outputs = [own.new_empty(pack.length) for pack, own in zip(packs, owns, strict=True)]
    engine_of(among, "allgather").run("allgather", owns, outputs, name)
    for pack, gathered in zip(packs, outputs, strict=True):
        pack.fill(gathered)
