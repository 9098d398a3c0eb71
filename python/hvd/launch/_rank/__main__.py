"""The script that mpiexec, ssh or horovodrun starts for a rank. It watches the user's command.

MPICH's and Intel's launchers leave the other ranks waiting for ever if one fails before MPI_Init,
and blend the exit statuses of all. Each launcher also tags output in its own way. So this process
tells horovodrun itself what its command writes, and how it fares.
"""

import os
import sys
from collections.abc import Callable
from types import ModuleType

if __name__ == "__main__":
    # Empty packages stand in for these three, whose `__init__` would need site-packages.
    _root = os.path.abspath(os.path.join(__file__, "../../../.."))
    for _name in ("hvd", "hvd._common", "hvd.launch"):
        sys.modules[_name] = ModuleType(_name)
        sys.modules[_name].__path__ = [os.path.join(_root, *_name.split("."))]

from hvd._common import launchers
from hvd.launch._rank import place
from hvd.launch._rank.command import Command
from hvd.launch._rank.endings import exit_status
from hvd.launch._rank.frames import Event
from hvd.launch._rank.line import Line
from hvd.launch._rank.orders import Orders
from hvd.launch._rank.relay import Relay


def _under_mpiexec(orders: Orders) -> int:
    # Open MPI puts its own folder first, which may hold another python.
    os.environ["PATH"] = orders.path
    os.environ.update(place.variables(orders.size, orders.gloo_placement))
    if orders.torch_placement:
        os.environ.update(place.as_torchrun(os.environ, orders.torch_placement))
    rank = int(os.environ[launchers.OPEN_MPI.rank])
    relay = Relay(rank, orders.silence_seconds, lingers=orders.relays_output)
    size = os.environ[launchers.OPEN_MPI.size].encode()
    return _watch(orders, relay, rank == 0, lambda: relay.send(Event.STARTED, size))


def _on_a_line() -> int:
    line = Line()
    orders, number, has_input, folder, env = line.briefing
    for name in list(filter(place.is_place_variable, os.environ)):
        del os.environ[name]
    os.environ.update(env)
    relay = Relay(number, orders.silence_seconds, lingers=False)
    try:
        os.chdir(folder)
    except OSError as error:
        problem = f"cannot enter {folder}: {error.strerror}. This rank runs in {os.getcwd()}.\n"
        relay.send(Event.STDERR, os.fsencode(problem))

    def announce() -> None:
        line.listen()
        relay.send(Event.STARTED)

    return _watch(orders, relay, has_input, announce)


def _watch(orders: Orders, relay: Relay, has_input: bool, announce: Callable[[], None]) -> int:
    given = relay.open(orders.relays_output, orders.relays_input, has_input)
    try:
        command = Command(orders.command, given, orders.carriers)
    except OSError as error:
        problem = (
            f"cannot start {orders.command[0]!r}: {error.strerror}. "
            "Check its path, or name its interpreter first, as in 'python train.py'.\n"
        )
        code = 127 if isinstance(error, FileNotFoundError) else 126
        announce()
        relay.send(Event.STDERR, problem.encode())
        relay.send_end(Event.FAILED, code)
        relay.await_end_of_input()
        return code
    for ours in given.values():
        os.close(ours)
    announce()  # only now, since horovodrun takes it as leave to signal us
    return exit_status(relay.watch(command))


if __name__ == "__main__":
    sys.exit(_under_mpiexec(Orders.from_arguments(sys.argv[1:])) if sys.argv[1:] else _on_a_line())
