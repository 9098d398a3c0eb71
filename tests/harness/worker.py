"""One rank of a Job."""

import gc
import os
import pickle
import sys
import traceback
from multiprocessing.connection import Client

import cloudpickle

import hvd
from hvd._runtime import process_sets


def has_process_sets():
    return len(process_sets.ranks_by_id()) > 1


def serve(connection):
    hvd.init()
    connection.send(hvd.rank())
    current, applied = [{}] * hvd.size(), {}
    while True:
        try:
            envs, env, task = connection.recv()
        except EOFError:
            return
        try:
            if envs != current or not hvd.is_initialized() or has_process_sets():
                hvd.shutdown()
                for name in applied:
                    os.environ.pop(name, None)
                os.environ.update(env)
                current, applied = envs, env
                hvd.init()
            function, args = pickle.loads(task)
            reply = cloudpickle.dumps((None, function(*args)))
        except BaseException:
            reply = cloudpickle.dumps((traceback.format_exc(), None))
        connection.send_bytes(reply)


if __name__ == "__main__":
    serve(Client(sys.argv[1]))
    gc.freeze()  # or collections take most of a framework's exit
