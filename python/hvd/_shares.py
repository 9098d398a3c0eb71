"""How things are shared out among ranks. A reducescatter shares its rows so too."""


def share_start(length: int, members: int, index: int) -> int:
    """Where member `index`'s run of `length` things starts. The first members get one more."""
    each, spare = divmod(length, members)
    return index * each + min(index, spare)
