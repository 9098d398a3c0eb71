import random
from pathlib import Path

import pytest

from hvd.launch._hosts import lists

TWO_HOSTS = [("alpha", 4), ("gpu-2.example", 2)]


def read(data):
    Path("hosts").write_bytes(data if isinstance(data, bytes) else data.encode())
    return lists.read_file("hosts")


@pytest.mark.parametrize(
    "data",
    [
        "alpha slots=4\ngpu-2.example slots=2\n",
        "alpha:4\ngpu-2.example:2",
        "# the rack\n\n  alpha\tslots = 4  # new\n \t\ngpu-2.example : 2\n\n",
        "\ufeffalpha slots=4\r\ngpu-2.example slots=2\r\n",
        "alpha slots=4\rgpu-2.example slots=2\r",
        "alpha\u00a0slots=4 max_slots=8\nspare slots=0\ngpu-2.example SLOTS=2\n",
        "alpha\nalpha\ngpu-2.example\nalpha:2\ngpu-2.example\n",
        "\ufeffalpha slots=4\n\ufeffgpu-2.example slots=2\n",
        "alpha:4 # café\ngpu-2.example:2\n".encode("cp1252"),
    ],
)
def test_host_files_as_people_save_them(data):
    assert read(data) == TWO_HOSTS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b slots=four", "'four' for its number of slots"),
        ("b slots=-1", "'-1' for its number of slots"),
        ("b slots=", "no number of slots"),
        ("b:2.5", "'2.5' for its number of slots"),
        ("b 4", "'b 4' is not a host"),
        ("b slots=2 c slots=2", "is not a host"),
        ("b;reboot:2", "'b;reboot' is not a host name"),
        ("$(id) slots=2", "is not a host name"),
        ("[::1;id]:2", "is not a host name"),
        ("fd00::1:2", "is not a host"),
        ("-oProxyCommand slots=2", "is not a host name"),
    ],
)
def test_a_wrong_line_is_named(line, cause):
    with pytest.raises(ValueError, match=r"^hosts, line 3: ") as error:
        read(f"a:1\r\n# note\r\n{line}\r\n")
    assert cause in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("start", ["", "\n", "# the rack\r\n"])
def test_utf_16_is_named_as_the_cause(encoding, mark, start):
    data = f"{mark}{start}alpha slots=4\r\n".encode(encoding)
    for parse in (read, lambda data: lists.parse_discovered(data, "hosts", 1)):
        with pytest.raises(ValueError, match=r"^hosts, line \d: .*UTF-16.*Save it as UTF-8"):
            parse(data)


def test_a_byte_that_is_not_utf_8_is_named_outside_a_comment():
    with pytest.raises(ValueError, match=r"line 2: .*not UTF-8\. Save it as UTF-8"):
        read("a:1 # café\nb\xa0slots=2\n".encode("latin-1"))


def test_the_wrong_file_is_refused():
    with pytest.raises(ValueError, match="hosts lists no host"):
        read("# nothing\n")
    with pytest.raises(ValueError, match="absent: No such file"):
        lists.read_file("absent")
    with pytest.raises(ValueError, match="larger than 8 MiB"):
        lists.read_file("/dev/zero")
    with pytest.raises(ValueError, match="line 1") as error:
        read(b"\x00\xff" * 100_000)
    assert len(str(error.value)) < 500


def test_a_list_of_hosts():
    assert lists.parse_list("alpha:3, gpu-2.example:2,alpha:1,") == TWO_HOSTS
    with pytest.raises(ValueError, match="b has no number of slots"):
        lists.parse_list("a:1,b")
    with pytest.raises(ValueError, match="not a host name"):
        lists.parse_list("a`id`:1")


def test_an_ipv6_address_stands_in_brackets():
    assert read("[FD00:0::2] slots=2\n[fd00::3]:4\n") == [("fd00::2", 2), ("fd00::3", 4)]


def test_the_default_is_this_host_or_the_lsf_allocation(monkeypatch):
    assert lists.choose(3, None, None) == (3, [("localhost", 3)])
    Path("allocation").write_text("a\na\nb\n")
    monkeypatch.setenv("LSB_DJOB_HOSTFILE", "allocation")
    assert lists.choose(None, None, None) == (3, [("a", 2), ("b", 1)])


def test_ranks_fill_hosts_in_order():
    rng = random.Random(0)
    for _ in range(200):
        hosts = [lists.Host(f"h{i}", rng.randint(1, 5)) for i in range(rng.randint(1, 6))]
        slots = [name for name, count in hosts for _ in range(count)]
        size = rng.randint(1, len(slots))
        placed = lists.place(hosts, size)
        assert [name for name, count in placed for _ in range(count)] == slots[:size]
        assert all(count for _, count in placed)


def test_a_launch_node_gets_no_rank_and_the_others_get_equally_many(monkeypatch):
    Path("allocation").write_text("launch\n" + "b\n" * 42 + "c\n" * 42)
    monkeypatch.setenv("LSB_DJOB_HOSTFILE", "allocation")
    monkeypatch.setenv("CSM_ALLOCATION_ID", "7")
    assert lists.choose(12, None, None) == (12, [("b", 6), ("c", 6)])
    with pytest.raises(ValueError, match="Give it with -np"):
        lists.choose(None, None, None)
