import itertools
import threading

import pytest

from horovod.data import AsyncDataLoaderMixin, BaseDataLoader


class Plain(BaseDataLoader):
    def __init__(self, batches):
        self.batches = batches
        self.threads = set()

    def __len__(self):
        return 3

    def _iterate(self):
        self.threads.add(threading.current_thread())
        yield from self.batches()

    def _process_batch(self, batch):
        return [batch]


class Prefetching(AsyncDataLoaderMixin, Plain):
    pass


@pytest.mark.parametrize("queue_size", [0, 1, 64])
def test_every_epoch_has_the_plain_loaders_batches(queue_size):
    batches = [0, None, 2]
    loader = Prefetching(async_loader_queue_size=queue_size, batches=lambda: list(batches))
    assert list(loader) == list(Plain(lambda: batches)) == [[0], [None], [2]]
    batches.reverse()  # as set_epoch would
    assert list(loader) == [[2], [None], [0]]
    assert (threading.current_thread() in loader.threads) == (queue_size == 0)


def test_a_loop_that_stops_early_loses_nothing():
    loader = Prefetching(2, batches=lambda: range(3))
    assert next(iter(loader)) == [0]
    assert list(loader) == [[1], [2]]


def test_an_error_reaches_the_loop_after_the_batches_before_it():
    loader, seen = Prefetching(batches=lambda: (6 // n for n in (2, 1, 0))), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(loader)
    assert seen == [[3], [6]]


def test_prefetching_is_bounded_and_closing_ends_the_thread():
    counter = itertools.count()
    loader = Prefetching(4, batches=lambda: (number for number in counter))
    assert next(iter(loader)) == [0]
    loader.close_async_loader()
    loader.close_async_loader()
    assert not any(thread.is_alive() for thread in loader.threads)
    assert next(counter) <= 8
