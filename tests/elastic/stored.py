"""Commits written by hand, from the manual's account of the format."""

import pickle
import struct
import zlib
from pathlib import Path

from hvd.elastic._commits.folder import Folder


def as_documented(step, number, resumes=0, form=1):
    state = pickle.dumps({"attributes": {}, "values": {"step": step}})
    rest = struct.pack("<QQQ", number, resumes, len(state)) + state
    return b"\x89HVDCMT\n" + struct.pack("<II", form, zlib.crc32(rest)) + rest


def store(*commits):
    for host, data in enumerate(commits):
        if data is not None:
            Folder(Path(str(host))).write(0, data)
