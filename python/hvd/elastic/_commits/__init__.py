"""Commits as bytes and as files, for the ranks and for their launcher."""

from hvd.elastic._commits import encoding
from hvd.elastic._commits.encoding import Call, Damaged, Label, Version
from hvd.elastic._commits.folder import SPARE_VARIABLE, VARIABLE, Folder, Lock, new_name
from hvd.elastic._commits.holdings import HOLDINGS, Holdings

__all__ = [
    "HOLDINGS",
    "SPARE_VARIABLE",
    "VARIABLE",
    "Call",
    "Damaged",
    "Folder",
    "Holdings",
    "Label",
    "Lock",
    "Version",
    "encoding",
    "new_name",
]
