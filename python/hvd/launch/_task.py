"""A rank's side of `run`, as a script: fetch the function, call it, and send back the result."""

import os
import pickle
import sys
import traceback

import cloudpickle

from hvd._bootstrap import RUN_VARIABLE, Caller, Message


def _main() -> None:
    caller = Caller(os.environ.pop(RUN_VARIABLE))
    search_path, call = pickle.loads(caller.ask(Message.TASK))
    caller.close()  # a large job has more ranks than the caller may keep connections
    sys.path[:0] = [entry for entry in search_path if entry not in sys.path]
    try:
        function, args, kwargs = pickle.loads(call)
        del call
        result = cloudpickle.dumps(function(*args, **kwargs))
    except BaseException:
        caller.ask(Message.FAILURE, traceback.format_exc().encode(errors="backslashreplace"))
        raise
    else:
        caller.ask(Message.RESULT, result)
    finally:
        caller.close()


if __name__ == "__main__":
    _main()
