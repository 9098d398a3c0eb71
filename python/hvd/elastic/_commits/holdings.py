"""What a rank, or the launcher, has to offer to a state that looks for its commit."""

from typing import NamedTuple

from hvd.elastic._commits.encoding import Label
from hvd.elastic._commits.folder import Lock

# With this body, RECALL asks for the launcher's holdings and not for a commit.
HOLDINGS = b"holdings"


class Holdings(NamedTuple):
    """Labels are by the state's index."""

    own: dict[int, Label]  # of the commits that this horovodrun's job has made
    found: dict[int, Label | Exception]  # in the user's folder
    lock: Lock | None  # of that folder
