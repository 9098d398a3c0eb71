"""Running the user's host discovery script, again and again."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time

from hvd.launch import _hosts, _text_files
from hvd.launch._hosts import Host
from hvd.launch._messages import excerpt, say

_PAUSE_SECONDS = 1.0
# Enough for a cloud's slow answer. A script that hangs would otherwise freeze the list for good.
_ANSWER_SECONDS = 60.0
_POLL_SECONDS = 0.02


class Discovery:
    """`hosts` is the script's last good answer. Its first answer must be good, or ValueError."""

    def __init__(self, script: str, default_slots: int) -> None:
        self._source = f"the host discovery script {excerpt(script)}"
        # As in Horovod, it may be a whole command line. A file's name stays one word.
        path = os.path.abspath(os.path.expanduser(script))
        self._command = shlex.quote(path) if os.path.isfile(path) else script
        self._default_slots = default_slots
        self._closed = threading.Event()
        self.hosts = self._ask()
        self._thread = threading.Thread(target=self._keep_asking, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _keep_asking(self) -> None:
        warning = ""
        while not self._closed.wait(_PAUSE_SECONDS):
            try:
                self.hosts, warning = self._ask(), ""
            except (ValueError, OSError) as error:
                if not warning and not self._closed.is_set():
                    say(warning := f"{error} Until it answers, its last list stands.")

    def _ask(self) -> list[Host]:
        # Files rather than pipes, which something that the script left running could hold open.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            script = subprocess.Popen(
                ["/bin/sh", "-c", self._command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
            self._await(script)
            output.seek(0)
            if script.returncode == 0:
                data = _text_files.read_open(output, self._source)
                return _hosts.parse_discovered(data, self._source, self._default_slots)
            errors.seek(0)
            said = _text_files.decode(_text_files.read_open(errors, self._source)).strip()
        last_line = said.rpartition("\n")[2][:200]
        raise ValueError(
            f"{self._source} exited with status {script.returncode}"
            f"{f' ({last_line})' if said else ''}. It must be executable, print 'name:slots' "
            "on each line, and exit with 0."
        )

    def _await(self, script: "subprocess.Popen[bytes]") -> None:
        deadline = time.monotonic() + _ANSWER_SECONDS
        try:
            while script.poll() is None:
                if self._closed.wait(_POLL_SECONDS) or time.monotonic() > deadline:
                    raise ValueError(
                        f"{self._source} gave no answer within {_ANSWER_SECONDS:g} s. It must "
                        "print the hosts once, and exit."
                    )
        finally:
            if script.poll() is None:
                with contextlib.suppress(OSError):
                    os.killpg(script.pid, signal.SIGKILL)
                script.wait()
