"""Keeping a rank's last words ahead of its MPI_Abort.

MPICH's mpiexec exits the moment it hears of an abort, and what is still to be relayed then is lost:
often the message that says why. A rank talks to it on the socket that PMI_FD names. So the command
gets a socket of ours in its place, and its requests are passed on, unread, behind its output.
"""

import contextlib
import os
import socket

_READ_BYTES = 64 << 10


class Detour:
    def __init__(self, descriptor: int) -> None:
        self.launcher = descriptor
        self.is_used = False  # which it first is in MPI_Init
        ours, theirs = socket.socketpair()
        self.command, self.for_command = ours.detach(), theirs.detach()

    @classmethod
    def if_needed(cls) -> "Detour | None":
        descriptor = os.environ.get("PMI_FD", "")
        return cls(int(descriptor)) if descriptor.isdecimal() else None

    def pass_on(self, source: int) -> bool:
        """Copy what `source` has ready to the other end. False once either has closed."""
        target = self.launcher if source == self.command else self.command
        with contextlib.suppress(OSError):
            if data := os.read(source, _READ_BYTES):
                self.is_used = True
                while data:
                    data = data[os.write(target, data) :]
                return True
        if source == self.launcher:  # or a second MPI program in the command would wait for ever
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(target)) as end:
                end.shutdown(socket.SHUT_RDWR)
        return False
