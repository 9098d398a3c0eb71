"""fit saves at SIGTERM and ends, and the next run equals one that was never stopped."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import hvd
from hvd.exceptions import PeerLostError
from hvd.train import load_checkpoint
from hvd.train._loop import termination
from tests.train import long_runs
from tests.train.long_runs import shuffled, sigterm_at, surviving, train


def saved(path):
    """The steps, and the finished epochs."""
    state = load_checkpoint(path, long_runs.network())
    return state["steps"], len(state["curve"])


@pytest.mark.parametrize(
    ("signalled", "options", "expected"),
    [
        ((2, 0), {}, (2, 0)),
        ((6, 1), {"accumulate": 2}, (4, 1)),
        ((5, 1), {"accumulate": 2}, (3, 0)),
        ((5, 1), {"accumulate": 2, "validation_batches": None}, (3, 1)),
        ((5, 1), {"max_steps": 5}, (5, 0)),
        ((7, 1), {"max_steps": 7}, (7, 1)),
        ((7, 1, False), {"keep_best": True}, (10, 1)),
        ((12, 1), {"average_from": 0}, (10, 2)),
    ],
    ids=[
        "in a step",
        "while accumulating",
        "in a short last step",
        "in a short last step before no validation",
        "at max_steps and the epoch's end",
        "at max_steps",
        "in a validation",
        "while the average is measured",
    ],
)
def test_one_ranks_signal_ends_all(on_ranks, tmp_path, signalled, options, expected):
    def run():
        with surviving():
            train(tmp_path, during=sigterm_at(*signalled), **options)
        assert saved(tmp_path) == expected
        assert train(tmp_path, 1, **options) == train(None, **options)

    on_ranks(2, run)


def test_a_signal_in_the_callback(on_ranks, tmp_path):
    def callback(result):
        if hvd.rank():
            signal.raise_signal(signal.SIGTERM)

    def run():
        with surviving():
            train(tmp_path, callback=callback)
        return saved(tmp_path)

    assert on_ranks(2, run) == [(5, 1)] * 2


def test_again_in_the_same_epoch_and_while_the_batches_are_skipped(on_ranks, tmp_path):
    def signalling(seed):
        def batches(epoch):
            for batch in shuffled():
                signal.raise_signal(signal.SIGTERM)
                yield batch

        return batches

    def stream(seed):
        return lambda epoch: (batch for batch in shuffled())

    def run():
        for seed, loader, steps in (0, stream, 2), (1, signalling, 2), (2, stream, 4):
            with surviving():
                train(tmp_path, seed, loader=loader, during=sigterm_at(2, 1))
            assert saved(tmp_path) == (steps, 0)
        assert train(tmp_path, 3, loader=stream) == train(None, loader=stream)

    on_ranks(2, run)


def test_workers_that_get_the_signal_too(on_ranks, tmp_path):
    """The step needs batches that they have yet to load."""

    def run():
        started = multiprocessing.Semaphore(0)

        def loader(seed):
            init = {"worker_init_fn": lambda worker: started.release()}
            return shuffled(num_workers=1, prefetch_factor=1, **init)

        def workers():
            assert started.acquire(timeout=60)
            return [child.pid for child in multiprocessing.active_children()]

        options = {"loader": loader, "accumulate": 4}
        with surviving():
            train(tmp_path, during=sigterm_at(1, 1, also=workers), **options)
        assert saved(tmp_path) == (1, 0)
        assert train(tmp_path, 1, **options) == train(None, **options)

    on_ranks(2, run)


def test_a_child_that_is_forked_meanwhile_can_be_terminated(on_ranks, tmp_path):
    def callback(result):
        child = multiprocessing.Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    on_ranks(1, lambda: train(tmp_path, epochs=1, callback=callback))


def test_the_signal_is_left_alone_where_it_cannot_or_need_not_be_caught(on_ranks, tmp_path):
    def handler_is(expected):
        def during(model):
            assert signal.getsignal(signal.SIGTERM) == expected

        return during

    def run():
        earlier = signal.getsignal(signal.SIGTERM)
        expected = train(None, during=handler_is(earlier))
        with ThreadPoolExecutor() as thread:
            assert thread.submit(train, tmp_path / "thread").result() == expected
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            train(tmp_path / "ignored", during=handler_is(signal.SIG_IGN))
        finally:
            signal.signal(signal.SIGTERM, earlier)

    on_ranks(2, run)


def test_an_error_does_not_swallow_the_signal(on_ranks, tmp_path):
    def during(model):
        signal.raise_signal(signal.SIGTERM)
        raise ZeroDivisionError

    def run():
        with surviving():
            train(tmp_path, during=during)

    on_ranks(1, run)


def test_in_an_elastic_job_the_other_ranks_stay(on_ranks, tmp_path):
    def run():
        lost = pytest.raises(PeerLostError, match="another rank is ending at SIGTERM")
        with mock.patch.object(termination, "this_worker"), surviving() if hvd.rank() else lost:
            train(tmp_path, during=sigterm_at(2, 1))
        return saved(tmp_path)

    assert on_ranks(2, run) == [(2, 0)] * 2


def train_until_terminated(path):
    hvd.init()
    signal.signal(signal.SIGTERM, lambda *_: open(f"{path}.{hvd.rank()}", "w").close())
    train(path, during=sigterm_at(3, 1))
    print("went on")


def test_the_job_dies_after_the_scripts_handlers(on_ranks, launch, tmp_path):
    path = tmp_path / "checkpoint"
    script = f"""
        from tests.train.test_sigterm import train_until_terminated
        train_until_terminated({str(path)!r})
    """
    result = launch(2, script)
    assert result.returncode in (signal.SIGTERM, 128 + signal.SIGTERM)
    assert "went on" not in result.stdout
    assert "Traceback" not in result.stderr
    assert all(os.path.exists(f"{path}.{rank}") for rank in range(2))
    assert on_ranks(2, saved, path) == [(3, 0)] * 2
    assert on_ranks(2, train, path, 1) == on_ranks(2, train, None)


def test_persistent_workers_let_the_script_exit(launch, tmp_path):
    script = """
        import hvd
        from tests.train.long_runs import shuffled, train

        hvd.init()
        loader = shuffled(num_workers=1, persistent_workers=True)
        train("checkpoint", loader=lambda _: loader)
        assert loader.worker_init_fn is None
        (worker,) = loader._iterator._workers
        worker.terminate()
        worker.join()
    """
    assert launch(1, script).returncode == 0
