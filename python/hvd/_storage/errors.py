"""Why a save cannot be made or used. Callers raise these again as their own public errors."""


class Unfit(Exception):
    """What is wrong and how to mend it, to be reported with the operation and the path."""


class Missing(Unfit):
    """A file of the save is not there."""


class Busy(Unfit):
    """Another process holds the lock, or has saved at the same time."""
