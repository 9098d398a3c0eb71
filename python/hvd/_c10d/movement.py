"""The collectives that do no arithmetic, each as a `Plan`.

Where parts must be equal, a part is one row, whose length the engine compares among the ranks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from hvd._c10d.call import (
    BadArgument,
    Call,
    Members,
    Plan,
    only,
    pairs,
    require_alike,
    require_elements,
)
from hvd._c10d.tensors import Tensors, overlap, spans, spread
from hvd.exceptions import MismatchError


def broadcast(members: Members, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Call:
    tensors = outputs or [only(inputs).contiguous()]
    return Call("broadcast", tensors, tensors, root=members.world_rank("source", opts.rootRank))


def all_gather_into_tensor(
    members: Members, outputs: list[Tensor], inputs: list[Tensor], _: Any
) -> Call:
    for output, source in pairs(outputs, inputs):
        require_elements("the output", output, source.numel() * members.size)
    return Call("allgather", inputs, outputs)


def all_gather(members: Members, outputs: list[Tensor], inputs: list[Tensor], _: Any) -> Call:
    source = only(inputs)
    members.require_one_each("output", outputs, source)
    require_elements("this rank's own output", outputs[members.rank], source.numel())
    if all(output.numel() == source.numel() for output in outputs):
        return Call(
            "allgather", [_row(source)], flat=False, finish=lambda rows: spread(rows[0], outputs)
        )

    def finish(gathered: list[Any]) -> None:
        _require_counts("all_gather", members, gathered[1].tolist(), _counts(outputs))
        spread(gathered[0], outputs)

    parts = [source.reshape(-1), np.array([source.numel()])]
    return Call("allgather", parts, flat=False, finish=finish)


def all_gather_coalesced(
    members: Members, outputs: list[Tensor], inputs: list[Tensor], _: Any
) -> Call:
    """`outputs` has rank 0's tensors, then rank 1's."""
    for output, source in pairs(outputs, inputs * members.size):
        require_alike(output, source)
        require_elements("an output", output, source.numel())

    def finish(gathered: list[Tensor]) -> None:
        for index, rows in enumerate(gathered):
            spread(rows, outputs[index :: len(inputs)])

    return Call("allgather", list(map(_row, inputs)), flat=False, finish=finish)


def gather(members: Members, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Call:
    source, root = only(inputs), members.world_rank("destination", opts.rootRank)
    call = Call("gather", [_row(source)], root=root, flat=False)
    if opts.rootRank == members.rank:
        _require_equal_parts(members, "output", outputs, source)
        call.finish = lambda rows: spread(rows[0], outputs)
    return call


def gather_into_tensor(
    members: Members, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> Call:
    source, root = only(inputs), members.world_rank("destination", opts.rootRank)
    call = Call("gather", [_row(source)], root=root, flat=False)
    for output in outputs:
        require_alike(output, source)
        require_elements("the output", output, source.numel() * members.size)
        _deliver(call, output, (members.size, source.numel()))
    return call


def scatter(members: Members, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Call:
    output, root = only(outputs), members.world_rank("source", opts.rootRank)
    if opts.rootRank == members.rank:
        _require_equal_parts(members, "input", inputs, output)
        written = spans(outputs)
        rows = [_row(x.clone() if overlap(written, spans([x])) else x) for x in inputs]
    else:
        rows = [output.new_empty(0, output.numel())]
    call = Call("scatter", rows, root=root, flat=False, in_parts=True)
    _deliver(call, output, (1, output.numel()))
    return call


def with_splits(output_splits: Sequence[int], input_splits: Sequence[int]) -> Plan:
    def all_to_all_single(
        members: Members, outputs: list[Tensor], inputs: list[Tensor], _: Any
    ) -> Call:
        expected = _split_counts(members, "output", only(outputs), output_splits)
        sent = _split_counts(members, "input", only(inputs), input_splits)
        call = Call("alltoall", inputs, outputs, splits=sent if len(input_splits) else None)
        call.finish = lambda got: _require_counts("all_to_all_single", members, got[1], expected)
        return call

    return all_to_all_single


def all_to_all(members: Members, outputs: list[Tensor], inputs: list[Tensor], _: Any) -> Call:
    for what, tensors in ("input", inputs), ("output", outputs):
        members.require_one_each(what, tensors, (inputs or outputs)[0])

    def finish(results: list[Any]) -> None:
        _require_counts("all_to_all", members, results[1], _counts(outputs))
        spread(results[0], outputs)

    return Call("alltoall", inputs, splits=_counts(inputs), in_parts=True, finish=finish)


def _row(tensor: Tensor) -> Tensor:
    return tensor.reshape(1, tensor.numel())


def _deliver(call: Call, output: Tensor, shape: tuple[int, int]) -> None:
    if output.is_contiguous():
        call.outputs = [output.view(shape)]
    else:
        call.finish = lambda rows: spread(rows[0], [output])


def _counts(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _require_equal_parts(members: Members, what: str, parts: Tensors, like: Tensor) -> None:
    members.require_one_each(what, parts, like)
    for index, part in enumerate(parts):
        require_elements(f"{what} {index}", part, like.numel())


def _split_counts(members: Members, what: str, tensor: Tensor, splits: Sequence[int]) -> list[int]:
    """The elements for each rank, from torch's rows for each. No splits mean equal ones."""
    rows = tensor.shape[0] if tensor.ndim else 1
    counts = [int(split) for split in splits] or [rows // members.size] * members.size
    if len(counts) != members.size or sum(counts) != rows or min(counts) < 0:
        raise BadArgument(
            f"the {what} has {rows} rows, and its split sizes are {list(splits) or 'equal'}. Pass "
            f"{members.size} sizes, none negative, that add up to its rows."
        )
    row = tensor.numel() // rows if rows else 0
    return [count * row for count in counts]


def _require_counts(
    operation: str, members: Members, received: Sequence[int], expected: list[int]
) -> None:
    for rank, count, room in zip(members.ranks, received, expected, strict=True):
        if count != room:
            problem = (
                f"rank {rank} sent {count} elements, and the output has {room} for it. Pass the "
                "sizes that the other ranks send."
            )
            raise MismatchError(f"{members.label(operation)}: {problem}")
