"""Runs each function that it is sent on ranks of its own, for tests that end processes.

A fork is far quicker than a job, and no launcher ends the ranks that survive.
"""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback

from tests.gpu.simulator.nccl_client import Client


def be_rank(library, function, rank, inboxes):
    def share(value, root):
        for inbox in inboxes[root] if rank == root else ():
            inbox.put(value)
        return inboxes[root][rank].get()

    signal.alarm(30)
    try:
        function(Client(library, rank, len(inboxes), share))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    ctypes.CDLL(None).exit(0)  # with the exit handlers of C, but not of Python


def run(library, size, function):
    """The ranks' exit codes and their errors. An abort of one ends the others."""
    inboxes = [[multiprocessing.SimpleQueue() for _ in range(size)] for _ in range(size)]
    running, codes = set(), []
    with tempfile.TemporaryFile("a+") as log:
        for rank in range(size):
            if (child := os.fork()) == 0:
                os.dup2(log.fileno(), sys.stderr.fileno())
                be_rank(library, function, rank, inboxes)
            running.add(child)
        while running:
            child, status = os.wait()
            running.remove(child)
            codes.append(os.waitstatus_to_exitcode(status))
            for other in running if codes[-1] == -signal.SIGABRT else ():
                os.kill(other, signal.SIGKILL)
        log.seek(0)
        return sorted(codes), log.read()


if __name__ == "__main__":
    while sys.stdin.buffer.peek():
        sys.stdout.buffer.write(pickle.dumps(run(*pickle.load(sys.stdin.buffer))))
        sys.stdout.flush()
