"""What is left of a Keras epoch when the number of ranks has changed, or little is known."""

import pytest

from hvd._keras.progress import Progress, Resumption


@pytest.mark.parametrize(
    ("steps", "ranks", "expected"),
    [
        (50, 4, Resumption(idle=20)),  # half the shard, of which as large a part is done
        (67, 3, Resumption(idle=26)),
        (100, 4, Resumption(idle=40)),  # smaller batches instead
        (30, 4, Resumption(left_out=40)),  # the script has skipped, so all is trained on
        (30, 2, Resumption(left_out=40)),
    ],
)
def test_40_of_100_batches_were_done_on_2_ranks(steps, ranks, expected):
    assert Progress(40, 100, 2, None, {}).plan(steps, ranks) == expected


def test_a_plain_number_drops_no_batch():
    assert Progress.of(0) is None
    assert Progress.of(3).plan(8, 2, b"digest") == Resumption(left_out=4)
