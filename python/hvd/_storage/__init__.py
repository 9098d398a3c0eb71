"""Saves that outlast a crash: a file, or a folder of shards, that is replaced all at once."""

from hvd._storage.collective import open_shards, save_shards
from hvd._storage.errors import Busy, Missing, Unfit
from hvd._storage.files import flush, remove_drafts, replace_file
from hvd._storage.folder import Format, Manifest, ShardFolder
from hvd._storage.locks import lock

__all__ = [
    "Busy",
    "Format",
    "Manifest",
    "Missing",
    "ShardFolder",
    "Unfit",
    "flush",
    "lock",
    "open_shards",
    "remove_drafts",
    "replace_file",
    "save_shards",
]
