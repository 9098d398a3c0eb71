"""`python -m tests.gpu.limit SECONDS COMMAND...` is `timeout`, but leaves no process behind.

An MPI launcher gives each rank a session of its own, which a signal to a process group misses.
"""

import contextlib
import ctypes
import signal
import subprocess
import sys

import psutil

TIMED_OUT = 124
_PR_SET_CHILD_SUBREAPER = 36


def signal_descendants(number):
    """Returns those that are still there a little later."""
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return psutil.wait_procs(descendants, timeout=4)[1]


def main(seconds, *command):
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay our descendants
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    try:
        return subprocess.Popen(command).wait(float(seconds))
    except subprocess.TimeoutExpired:
        return TIMED_OUT
    finally:
        signal_descendants(signal.SIGINT)  # at which pytest reports what it has
        if stuck := signal_descendants(signal.SIGKILL):
            print(f"these processes do not end: {stuck}")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
