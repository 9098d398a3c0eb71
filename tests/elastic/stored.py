"""Commits written by hand, from the manual's account of the format, and jobs that find them."""

import contextlib
import json
import pickle
import struct
import zlib
from pathlib import Path
from unittest import mock

import hvd
from hvd.elastic import _journal, _keepers
from hvd.elastic._commits.folder import Folder

MAGIC = b"\x89HVDCMT\n"


def as_documented(step, number, resumes=0, form=1):
    rest = pickle.dumps({"attributes": {}, "values": {"step": step}})
    if form > 1:
        label = json.dumps({"finished": False, "call": []}).encode()
        numbers = struct.pack("<QQQ", number, resumes, 8 + len(label) + len(rest))
        rest = struct.pack("<II", zlib.crc32(numbers + label), len(label)) + label + rest
    start, rest = (
        MAGIC + struct.pack("<I", form),
        struct.pack("<QQQ", number, resumes, len(rest)) + rest,
    )
    return start + struct.pack("<I", zlib.crc32(start + rest if form > 1 else rest)) + rest


def store(*commits):
    for host, data in enumerate(commits):
        if data is not None:
            Folder(Path(str(host))).write(0, data)


@contextlib.contextmanager
def new_job():
    """Within this, a rank of a shared job is as one that has just been launched."""
    with mock.patch.object(_journal, "_taken", set()), mock.patch("sys.argv", ["script.py"]):
        try:
            yield
        finally:
            _keepers._held.close()
            hvd.barrier()


def as_new_job(script, *args):
    with new_job():
        return script(*args)
