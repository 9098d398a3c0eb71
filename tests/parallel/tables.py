"""Random batches for sharded tables, and the same tables in one piece. Runs on the ranks."""

import torch

import horovod.torch as hvd
from hvd import parallel
from hvd.parallel import SGD, Adagrad, Bags, RMSProp, Table
from tests.parallel.support import generator, randn

RMSPROP = RMSProp(0.1, rho=0.8, momentum=0.5, epsilon=0.01, initial_ms=0.3)
FEATURES = {"user": "users", "item": "items", "history": "items", "tags": "tags", "kind": "kinds"}


def configuration(sharding="div"):
    return [
        Table("users", 41, 3, Adagrad(0.2), sharding=sharding),
        Table("items", 67, 4, RMSPROP, "mean", sharding),
        Table("tags", 2, 5, SGD(0.3), "sqrtn", sharding),  # fewer rows than ranks
        Table("kinds", 5, 2, None, "sum", sharding),
    ]


def build(sharding="div", seed=0, **options):
    torch.manual_seed(seed)
    options = {"dtype": torch.float64} | options
    return parallel.ShardedEmbeddingTables(configuration(sharding), FEATURES, **options)


def batch(step, rank):
    """Some ranks have no examples, some bags are empty, and ids repeat within and across ranks."""
    rng = generator(100 * step + rank)
    count = (step + 2 * rank) % 5

    def ids(rows, *shape):
        return torch.randint(rows, shape, generator=rng)

    lengths, tag_counts = ids(4, count), ids(3, count)
    history, tags = ids(67, int(lengths.sum())), ids(2, int(tag_counts.sum()))
    weights = (torch.rand(len(history), generator=rng).double() + 0.5).requires_grad_()
    combiner = [None, "sum", "sqrtn"][step % 3]
    return {
        "history": Bags(history, lengths, weights=weights, combiner=combiner),
        "user": ids(41, count, 2).int(),
        "item": torch.cat([ids(67, count), torch.tensor([66] * (count > 0), dtype=torch.int64)]),
        "tags": Bags(tags, offsets=tag_counts.cumsum(0) - tag_counts),
        "kind": Bags(ids(5, count, 3)),
    }


def loss(outputs):
    return sum((output * randn(*output.shape)).sin().sum() for output in outputs.values())


def backward(tables, step, ranks=None):
    """One pass over the batches of `ranks` ranks, however many there are in fact."""
    ranks = ranks or hvd.size()
    for source in range(hvd.rank(), ranks, hvd.size()):
        (loss(tables(batch(step, source))) * hvd.size() / ranks).backward()


class WholeTables:
    """Plain loops over bags and rows, on the full matrices."""

    def __init__(self, tables):
        state = parallel.full_state_dict(tables)
        self.state = {key: value.requires_grad_("weight" in key) for key, value in state.items()}
        self.tables = {
            table.name: (f"shards.{i}.", table) for i, table in enumerate(configuration())
        }
        self.touched = set()

    def __call__(self, inputs):
        return {
            feature: self.look_up(FEATURES[feature], given) for feature, given in inputs.items()
        }

    def look_up(self, name, given):
        prefix, table = self.tables[name]
        weight, ids = self.state[prefix + "weight"], getattr(given, "ids", given)
        self.touched |= {(name, row) for row in ids.flatten().tolist()}
        if not isinstance(given, Bags):
            return weight[ids]
        if given.offsets is not None:
            lengths = given.offsets.diff(append=torch.tensor([len(ids)])).tolist()
        else:
            lengths = [3] * len(ids) if given.lengths is None else given.lengths.tolist()
        weights = torch.ones(ids.numel()).double() if given.weights is None else given.weights
        pooled = [weight[:0]]
        bags = zip(ids.flatten().split(lengths), weights.split(lengths), strict=True)
        for rows, a in bags if lengths else ():
            divisors = {"sum": 1, "mean": a.sum(), "sqrtn": a.norm()}
            divisor = divisors[given.combiner or table.combiner] if len(rows) else 1
            pooled.append((a @ weight[rows])[None] / divisor)
        return torch.cat(pooled)

    @torch.no_grad()
    def step(self):
        for name, row in self.touched:
            prefix, _ = self.tables[name]
            own = {key.removeprefix(prefix): value for key, value in self.state.items()}
            w, g = own["weight"][row], own["weight"].grad[row]
            if name == "users":
                own["accumulators"][row] += g * g
                w -= 0.2 * g / own["accumulators"][row].sqrt()
            elif name == "items":
                own["ms"][row] = 0.8 * own["ms"][row] + 0.2 * g * g
                own["mom"][row] = 0.5 * own["mom"][row] + 0.1 * g / (own["ms"][row] + 0.01).sqrt()
                w -= own["mom"][row]
            elif name == "tags":
                w -= 0.3 * g
        self.touched.clear()
        for value in self.state.values():
            value.grad = None
