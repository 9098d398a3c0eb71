"""The script that mpiexec starts for a rank. It starts the user's command, and watches it.

MPICH's and Intel's launchers leave the other ranks waiting for ever if one fails before MPI_Init,
and blend the exit statuses of all. Each launcher also tags output in its own way. So this process
tells horovodrun itself what its command writes, and how it fares.
"""

import os
import shutil
import signal
import sys
from types import ModuleType

if __name__ == "__main__":
    # Empty packages stand in for these three, whose `__init__` would need site-packages.
    _root = os.path.abspath(os.path.join(__file__, "../../../.."))
    for _name in ("hvd", "hvd._common", "hvd.launch"):
        sys.modules[_name] = ModuleType(_name)
        sys.modules[_name].__path__ = [os.path.join(_root, *_name.split("."))]

from hvd._common import launchers
from hvd.launch._rank import place
from hvd.launch._rank.endings import exit_status
from hvd.launch._rank.frames import Event
from hvd.launch._rank.orders import Orders
from hvd.launch._rank.relay import Relay


def _main(orders: Orders) -> int:
    # Open MPI puts its own folder first, which may hold another python.
    os.environ["PATH"] = orders.path
    os.environ.update(place.variables(orders.size, orders.gloo_placement))
    relay = Relay(int(os.environ[launchers.OPEN_MPI.rank]), orders.silence_seconds)
    relay.send(Event.STARTED, os.environ[launchers.OPEN_MPI.size].encode())
    try:
        child = _spawn(orders, relay)
    except OSError as error:
        problem = (
            f"cannot start {orders.command[0]!r}: {error.strerror}. "
            "Check its path, or name its interpreter first, as in 'python train.py'.\n"
        )
        relay.send(Event.STDERR, problem.encode())
        code = 127 if isinstance(error, FileNotFoundError) else 126
    else:
        code = relay.watch(child)
    relay.finish(code)
    return exit_status(code)


def _spawn(orders: Orders, relay: Relay) -> int:
    given = relay.open() if orders.relays_output else {}
    try:
        return os.posix_spawn(
            # Like mpiexec, fall back on a program in the working directory.
            shutil.which(orders.command[0]) or orders.command[0],
            list(orders.command),
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, ours, number) for number, ours in given.items()],
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores them
        )
    finally:
        for ours in given.values():
            os.close(ours)


if __name__ == "__main__":
    sys.exit(_main(Orders.from_arguments(sys.argv[1:])))
