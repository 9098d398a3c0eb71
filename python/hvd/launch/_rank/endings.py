"""Signals and exit statuses, as horovodrun and its rank processes both read them."""

import signal

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

# Once a signal has ended one rank, the others' time to save their work: what schedulers often give.
GRACE_SECONDS = 30.0


def exit_status(code: int) -> int:
    """An exit code, which is negative if a signal ended the process, as a shell shows it."""
    return code if code >= 0 else 128 - code
