"""hvd-bench's flags."""

import pytest

from hvd.bench import _options


def test_sizes():
    assert _options.parse(["-b", "1.5K", "-e", "6KiB", "-f", "2"]).sizes == [1536, 3072, 6144]
    assert _options.parse(["-b", "8", "-e", "30", "-i", "10"]).sizes == [8, 18, 28]
    assert _options.parse(["-b", "1G"]).sizes == [1 << 30]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-b 1X", "'1X' is no size"),
        ("-b 2K -e 1K", "-b 2048 is above -e 1024"),
        ("-f 1", "'1' is no whole number from 2 up"),
        ("-i 1", "over 10,000 sizes"),
        ("-d float32,real", "no list of int8"),
        ("--gpu auto", "--gpu needs --device cuda"),
        ("--device cuda --gpu 0", "no list of auto, no-ipc, off, nccl"),
    ],
)
def test_bad_flags(capsys, flags, message):
    with pytest.raises(SystemExit):
        _options.parse(flags.split())
    assert message in capsys.readouterr().err
