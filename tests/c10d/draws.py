"""Random calls of torch.distributed, each made on hvd and on an oracle. For the ranks.

Every rank draws the same numbers. Values are small integers, so every order of summation is exact.
"""

import functools
import operator
import random

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.utils._pytree import tree_map_only

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
INTEGERS = torch.uint8, torch.int8, torch.int32, torch.int64
LAYOUTS = "dense", "dense", "offset", "spaced", "transposed"
ARITHMETIC = {
    "SUM": operator.add,
    "PRODUCT": operator.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": operator.and_,
    "BOR": operator.or_,
    "BXOR": operator.xor,
}
# torch 2.13 has renamed these.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Draw:
    """One call's arguments. Gloo gets dense tensors, since it misreads the others."""

    def __init__(self, seed, group, device, is_oracle):
        self.seed, self.group, self.device, self.is_oracle = seed, group, device, is_oracle
        self.rank, self.size = group.rank(), group.size()
        self.rng = rng = random.Random(seed)
        self.call = rng.choice(GLOO_HAS + GLOO_LACKS)
        self.dtype = rng.choice([*FLOATS, *INTEGERS, torch.bool, torch.complex64])
        self.shape = rng.choice([(1,), (7,), (0,), (3, 5), (2, 0), (2, 3, 4), (3001,), (150, 301)])
        self.root = rng.randrange(self.size)
        self.op = rng.choice(self._ops())
        self.own = random.Random(f"{seed} {self.rank}")  # for what may differ among the ranks
        self.how = {"group": group, "async_op": self.own.random() < 0.5}
        self.inputs = []

    def __str__(self):
        return f"{self.seed}: {self.call.__name__} {self.op} of {self.dtype} {self.shape}"

    def _ops(self):
        if self.dtype.is_complex:
            return ["SUM"]
        return list(ARITHMETIC)[: 4 if self.dtype in FLOATS else None]

    def values(self, rank, index=0, shape=None):
        seed = random.Random(f"{self.seed} {rank} {index}").getrandbits(32)
        generator = torch.Generator().manual_seed(seed)
        low, high = {torch.bool: (0, 2), torch.uint8: (0, 4)}.get(self.dtype, (-3, 4))
        real, other = torch.randint(low, high, (2, *(shape or self.shape)), generator=generator)
        return (real + 1j * other if self.dtype.is_complex else real).to(self.dtype)

    def placed(self, values):
        layout = "dense" if self.is_oracle else self.own.choice(LAYOUTS)
        values = values.to(self.device, copy=True)
        if layout == "offset":
            return torch.stack([values, values])[1]
        if layout == "spaced":
            return torch.stack([values, values], dim=-1)[..., 1]
        if layout == "transposed":
            return values.transpose(0, -1).contiguous().transpose(0, -1)
        return values

    def mine(self, index=0, shape=None):
        return self.placed(self.values(self.rank, index, shape))

    def input(self, index=0, shape=None):
        """One that the call must leave as it is."""
        tensor = self.mine(index, shape)
        self.inputs.append((tensor, tensor.clone()))
        return tensor

    def output(self, shape=None):
        return self.mine("output", shape)

    def rows(self, count):
        return count, *self.shape[1:]

    def stacked(self):
        return self.rows(self.size * self.shape[0])

    def uneven(self):
        return [self.rng.randrange(self.shape[0] + 2) for _ in range(self.size)]

    def reduced(self, index, shape):
        terms = [self.values(rank, index, shape) for rank in range(self.size)]
        return functools.reduce(ARITHMETIC[self.op], terms)

    def run(self, function, *args, **named):
        if self.is_oracle and self.dtype.is_complex:  # which some of Gloo's calls refuse
            args = tree_map_only(torch.Tensor, torch.view_as_real, args)
        if pending := function(*args, **named, **self.how):
            pending.wait()

    def reduction(self, function, *args, **named):
        self.run(function, *args, op=getattr(ReduceOp, self.op), **named)


def all_reduce(draw):
    draw.reduction(dist.all_reduce, tensor := draw.mine())
    return [tensor]


def all_reduce_coalesced(draw):
    draw.reduction(dist.all_reduce_coalesced, tensors := [draw.mine(), draw.mine(1, (4,))])
    return tensors


def reduce(draw):
    is_root = draw.rank == draw.root
    tensor = draw.mine() if is_root or draw.is_oracle else draw.input()  # Gloo spoils the others'
    draw.reduction(dist.reduce, tensor, group_dst=draw.root)
    return [tensor] if is_root else []


def broadcast(draw):
    draw.run(dist.broadcast, tensor := draw.mine(), group_src=draw.root)
    return [tensor]


def all_gather(draw):
    draw.run(dist.all_gather, outputs := [draw.output() for _ in range(draw.size)], draw.input())
    return outputs


def all_gather_into_tensor(draw):
    draw.run(all_gather_single, output := draw.output(draw.stacked()), draw.input())
    return [output]


def all_gather_coalesced(draw):
    outputs = [[draw.output(), draw.output((4,))] for _ in range(draw.size)]
    draw.run(dist.all_gather_coalesced, outputs, [draw.input(), draw.input(1, (4,))])
    return [output for row in outputs for output in row]


def gather(draw):
    outputs = [draw.output() for _ in range(draw.size) if draw.rank == draw.root]
    draw.run(dist.gather, draw.input(), outputs, group_dst=draw.root)
    return outputs


def scatter(draw):
    inputs = [draw.input(index) for index in range(draw.size) if draw.rank == draw.root]
    draw.run(dist.scatter, output := draw.output(), inputs, group_src=draw.root)
    return [output]


def reduce_scatter_tensor(draw):
    output, source = draw.output(), draw.input(0, draw.stacked())
    if draw.is_oracle and torch.__version__ < "2.8":  # whose Gloo sums, whatever the op
        draw.reduction(dist.all_reduce, source)
        return [source.view(draw.size, *draw.shape)[draw.rank]]
    draw.reduction(reduce_scatter_single, output, source)
    return [output]


def all_to_all_single(draw):
    output = draw.output(draw.stacked())
    draw.run(dist.all_to_all_single, output, draw.input(0, draw.stacked()))
    return [output]


def all_to_all_single_with_splits(draw):
    table = [draw.uneven() for _ in range(draw.size)]
    sent, received = table[draw.rank], [row[draw.rank] for row in table]
    output, source = draw.output(draw.rows(sum(received))), draw.input(0, draw.rows(sum(sent)))
    draw.run(dist.all_to_all_single, output, source, received, sent)
    return [output]


def ring(draw):
    if draw.size == 1:
        return []
    output, how = draw.output(), {"group": draw.group, "tag": draw.rng.randrange(3)}
    step = draw.rng.randrange(1, draw.size)
    ops = [
        dist.P2POp(dist.isend, draw.input(), group_peer=(draw.rank + step) % draw.size, **how),
        dist.P2POp(dist.irecv, output, group_peer=(draw.rank - step) % draw.size, **how),
    ]
    for work in dist.batch_isend_irecv(draw.own.sample(ops, 2)):
        work.wait()
    return [output]


def uneven_all_gather(draw):
    shapes = list(map(draw.rows, draw.uneven()))
    if draw.is_oracle:
        return [draw.values(rank, 0, shape) for rank, shape in enumerate(shapes)]
    outputs = list(map(draw.output, shapes))
    draw.run(dist.all_gather, outputs, draw.input(0, shapes[draw.rank]))
    return outputs


def reduce_scatter(draw):
    shapes = list(map(draw.rows, draw.rng.choice([draw.uneven(), [draw.shape[0]] * draw.size])))
    if draw.is_oracle:
        return [draw.reduced(draw.rank, shapes[draw.rank])]
    inputs = [draw.input(index, shape) for index, shape in enumerate(shapes)]
    draw.reduction(dist.reduce_scatter, output := draw.output(shapes[draw.rank]), inputs)
    return [output]


def all_to_all(draw):
    table = [list(map(draw.rows, draw.uneven())) for _ in range(draw.size)]
    if draw.is_oracle:
        return [draw.values(rank, draw.rank, row[draw.rank]) for rank, row in enumerate(table)]
    outputs = [draw.output(row[draw.rank]) for row in table]
    draw.run(dist.all_to_all, outputs, [draw.input(*each) for each in enumerate(table[draw.rank])])
    return outputs


def scaled_all_reduce(draw):
    draw.op, draw.dtype = "SUM", draw.rng.choice(FLOATS)
    op, factor = draw.rng.choice(
        [(ReduceOp.AVG, 1 / draw.size), (dist._make_nccl_premul_sum(2.0), 2)]
    )
    if draw.is_oracle:
        return [(draw.reduced(0, None).double() * factor).to(draw.dtype)]
    draw.run(dist.all_reduce, tensor := draw.mine(), op)
    return [tensor]


GLOO_HAS = [
    all_reduce,
    all_reduce_coalesced,
    reduce,
    broadcast,
    all_gather,
    all_gather_into_tensor,
    all_gather_coalesced,
    gather,
    scatter,
    reduce_scatter_tensor,
    all_to_all_single,
    all_to_all_single_with_splits,
    ring,
]
GLOO_LACKS = [uneven_all_gather, reduce_scatter, all_to_all, scaled_all_reduce]


def check(seed, ours, gloos, device="cpu"):
    """Returns the call's name."""
    draw, oracle = Draw(seed, ours, device, False), Draw(seed, gloos, "cpu", True)
    results = [tensor.cpu() for tensor in draw.call(draw)]
    tolerance = {} if draw.call is scaled_all_reduce else {"rtol": 0, "atol": 0}
    expected = oracle.call(oracle)
    torch.testing.assert_close(results, expected, **tolerance, msg=lambda text: f"{draw}: {text}")
    assert all(torch.equal(*pair) for pair in draw.inputs), f"{draw} changed its input"
    return draw.call.__name__
