"""The script that lists an elastic job's hosts."""

import time
from contextlib import closing
from pathlib import Path

import pytest

from hvd.launch._elastic.discovery import Discovery


def test_what_a_discovery_script_may_print():
    script = Path("my $(script)")  # with no line that names its interpreter
    script.write_text(r"printf '\357\273\277a:2\r\n\n# spare\nb\nc slots=0\na:2\n'; sleep 1 &")
    script.chmod(0o755)
    for command in (str(script), "echo a:2; echo b"):
        with closing(Discovery(command, default_slots=3)) as discovery:
            assert discovery.hosts == [("a", 2), ("b", 3)]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("./absent.sh", "status 127 .*absent.sh.*must be executable"),
        ("echo a; echo no quota >&2; exit 3", r"status 3 \(no quota\)"),
        ("echo a; echo -oProxyCommand=x", "line 2: '-oProxyCommand=x' is not a host name"),
    ],
)
def test_a_discovery_script_must_work_at_first(command, message):
    with pytest.raises(ValueError, match=message):
        Discovery(command, 1)


def test_a_discovery_script_must_answer(monkeypatch):
    monkeypatch.setattr("hvd.launch._elastic.discovery._ANSWER_SECONDS", 0.1)
    with pytest.raises(ValueError, match=r"gave no answer within 0\.1 s"):
        Discovery("sleep 600", 1)


def test_the_last_list_stands_while_the_script_fails(monkeypatch, capsys):
    monkeypatch.setattr("hvd.launch._elastic.discovery._PAUSE_SECONDS", 0.01)
    Path("hosts").write_text("a")
    with closing(Discovery("echo >>calls; cat hosts", 1)) as discovery:
        Path("hosts").unlink()
        calls = Path("calls").stat().st_size
        while Path("calls").stat().st_size < calls + 3:
            time.sleep(0.01)
        assert discovery.hosts == [("a", 1)]
    assert capsys.readouterr().err.count("its last list stands") == 1
