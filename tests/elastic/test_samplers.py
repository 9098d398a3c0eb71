"""After a resize no sampler has its old share: it follows, is built again, or the job restarts."""

import pytest

from tests.elastic.resizing import of_kind, run_job

SCRIPT = """
    import torch, horovod.torch as hvd
    from events import log
    from resizing import die_once, resize
    from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler

    class Subclass(DistributedSampler):
        pass

    class OwnInit(DistributedSampler):
        def __init__(self, data, size, rank, _):
            self.indices = data[rank::size]
        def __iter__(self):
            return iter(self.indices)

    class Unrelated(Sampler):
        __hash__ = None
        def __init__(self, data, size, rank, _):
            self.data, self.world_size, self.rank = data, size, rank
        def __iter__(self):
            return iter(self.data[self.rank :: self.world_size])

    class Caching(Sampler):
        def __init__(self, *args):
            self.inner = DistributedSampler(*args)
            self.indices = list(self.inner)
        def __iter__(self):
            return iter(self.indices)

    def build(kind):
        sampler = kind(range(6), hvd.size(), hvd.rank(), False)
        loader = DataLoader(range(6), batch_sampler=BatchSampler(sampler, 1, False))
        loader.itself = loader  # so that only the collector frees it
        return loader

    def begun(loader):
        next(batches := iter(loader))
        return batches

    hvd.init()
    model, kept = torch.nn.Linear(1, 1), {{}}
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
    state = hvd.elastic.TorchState(model, optimizer)
    {before}

    @hvd.elastic.run
    def train(state):
        loader = {loader}
        {change}
        model(torch.ones(1)).sum().backward(), optimizer.step()
        log("read", indices=[int(batch) for batch in loader])

    train(state)
"""


def shares(horovodrun, before, loader="kept[0]", grows=False):
    """What each rank reads once two have become one or three, and how often the job restarted."""
    change = "resize(state, 3)" if grows else "die_once('died', 0)"
    script = SCRIPT.format(before=before, loader=loader, change=change)
    events, errors = run_job(horovodrun, 2, script=script)
    found = {event["rank"]: event["indices"] for event in of_kind(events, "read")}
    assert errors.count("starts its script again") == errors.count("was built for the old ranks")
    return [found[rank] for rank in sorted(found)], errors.count("starts its script again")


@pytest.mark.parametrize("kind", ["Subclass", "OwnInit", "Unrelated", "Caching"])
def test_a_sampler_that_cannot_follow_has_all_restart(horovodrun, kind):
    assert shares(horovodrun, f"kept[0] = build({kind})") == ([list(range(6))], 1)


def test_a_newcomer_restarts_with_the_survivors(horovodrun):
    found = shares(horovodrun, "kept[0] = build(Subclass)", grows=True)
    assert found == ([[0, 3], [1, 4], [2, 5]], 1)


@pytest.mark.parametrize(
    ("before", "loader"),
    [
        ("", "build(Subclass)"),
        (
            "(renew := lambda: kept.update({0: build(Subclass)}))(); "
            "state.register_reset_callbacks([renew])",
            "kept[0]",
        ),
        ("kept[0] = build(DistributedSampler)", "kept[0]"),
        ("kept[0] = build(DistributedSampler); alone = Subclass(range(6), 1, 0)", "kept[0]"),
        ("kept[0] = begun(build(DistributedSampler))", "kept[0]"),
        (
            "state = hvd.elastic.TorchState("
            "model, optimizer, sampler=hvd.elastic.ElasticSampler(range(6), False))",
            "DataLoader(range(6), sampler=state.sampler)",
        ),
    ],
    ids=["in the function", "in a callback", "batched", "alone", "iterator", "ElasticSampler"],
)
def test_a_sampler_that_follows_or_is_built_again_needs_no_restart(horovodrun, before, loader):
    assert shares(horovodrun, before, loader) == ([list(range(6))], 0)


def test_a_sampler_in_the_state_keeps_its_ranks_share(horovodrun):
    before = (
        "state = hvd.elastic.TorchState(model, optimizer, "
        "sampler=DistributedSampler(range(6), hvd.size(), hvd.rank(), False))"
    )
    found = shares(horovodrun, before, "DataLoader(range(6), sampler=state.sampler)", grows=True)
    assert found == ([[0, 3], [1, 4], [2, 5]], 0)


def test_a_state_refuses_what_would_give_all_ranks_one_share(on_ranks):
    def run():
        from torch.utils.data import DataLoader, DistributedSampler

        import horovod.torch as hvd

        class Subclass(DistributedSampler):
            pass

        share = range(6), hvd.size(), hvd.rank()
        for value in Subclass(*share), DataLoader(range(6), 2, sampler=DistributedSampler(*share)):
            with pytest.raises(ValueError, match=r"'data' is a .* the same share"):
                hvd.elastic.TorchState(data=value).sync()
        hvd.elastic.TorchState(data=DataLoader(range(6), 2)).sync()

    on_ranks(2, run)
