"""Commits as bytes and as files, for the ranks and for their launcher."""

from hvd.elastic._commits import encoding
from hvd.elastic._commits.encoding import Damaged, Version
from hvd.elastic._commits.folder import SPARE_VARIABLE, VARIABLE, Folder

__all__ = ["SPARE_VARIABLE", "VARIABLE", "Damaged", "Folder", "Version", "encoding"]
