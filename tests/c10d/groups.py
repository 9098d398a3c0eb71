"""Runs a test's function on the shared jobs, within a default group of the back end "hvd"."""

import contextlib
import os
import time
from unittest import mock

import pytest

import hvd


@contextlib.contextmanager
def default_group():
    """Yields torch.distributed. The group has the ranks of `hvd.init()`, in a world of its own."""
    import torch.distributed as dist

    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("hvd", init_method="hvd://")
        yield dist
        hvd.barrier()
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.fixture
def on_group(on_ranks):
    """As `on_ranks`, for a function of torch, torch.distributed and the rank."""

    def body(function, *args):
        import torch

        with default_group() as dist:
            return function(torch, dist, dist.get_rank(), *args)

    return lambda size, function, *args, **options: on_ranks(size, body, function, *args, **options)


def soon(condition):
    """Wait for what another thread does. The job's own limit ends a wait in vain."""
    while not condition():
        time.sleep(0.002)
