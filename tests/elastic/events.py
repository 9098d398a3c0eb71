"""How the scripts beside this file tell a test what has happened."""

import json
import os

import hvd


def log(event, **fields):
    place = {"rank": hvd.rank(), "size": hvd.size(), "host": os.environ["HOROVOD_HOSTNAME"]}
    with open("events", "a") as file:  # one write, so lines stay whole
        file.write(json.dumps({"event": event, "pid": os.getpid(), **place, **fields}) + "\n")


def is_time_to_finish():
    return hvd.broadcast_object(os.path.exists("finish"))
