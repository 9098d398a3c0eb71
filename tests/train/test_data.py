"""fit tells the epoch to every sampler and data set, however deep it lies."""

import torch
from torch.utils import data

import hvd
from hvd.train import fit

VALUES = torch.arange(16.0)


class Shifted(data.Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return VALUES[index] + 100 * self.epoch


class Prefetcher:
    def __init__(self, loader):
        self._inner = loader

    def __iter__(self):
        return iter(self._inner)


def orders(loader, **options):
    seen, model = [], torch.nn.Linear(1, 1)

    def loss_fn(model, batch):
        seen.append(batch.tolist())
        return model(batch[:, None]).mean(), len(batch)

    optimizer = torch.optim.SGD(model.parameters(), 0)
    fit(model, optimizer, loader, loss_fn, progress=False, **{"epochs": 3} | options)
    return seen


def test_a_sampler_within_others(on_ranks):
    def run():
        def sampler():
            return data.DistributedSampler(VALUES, hvd.size(), hvd.rank())

        reference, expected = sampler(), []
        for epoch in range(3):
            reference.set_epoch(epoch)
            expected.append(list(reference))
        batches = data.BatchSampler(sampler(), 8, drop_last=False)
        assert orders(data.DataLoader(VALUES, None, sampler=batches)) == expected
        assert orders(Prefetcher(data.DataLoader(VALUES, 8, sampler=sampler()))) == expected

    on_ranks(2, run)


def test_a_data_set_within_others_and_in_persistent_workers(on_ranks):
    def run():
        for options in {}, {"num_workers": 1, "persistent_workers": True}:
            nested = data.Subset(data.ConcatDataset([Shifted(), Shifted()]), [1, 17])
            assert orders(data.DataLoader(nested, 2, **options)) == [[1, 1], [101] * 2, [201] * 2]

    on_ranks(1, run)


def test_the_generator_of_a_sampler_within_another_is_saved(on_ranks, tmp_path):
    def loader():
        sampler = data.RandomSampler(VALUES, generator=torch.Generator().manual_seed(0))
        return data.DataLoader(VALUES, None, sampler=data.BatchSampler(sampler, 16, False))

    def run():
        first = orders(loader(), epochs=1, checkpoint=tmp_path)
        assert first + orders(loader(), checkpoint=tmp_path) == orders(loader())

    on_ranks(2, run)
