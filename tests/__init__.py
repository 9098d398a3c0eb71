"""Imported as `tests.NAME` from the root, so that `tests/torch` never passes for `torch`."""
