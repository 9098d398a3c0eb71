"""Run by every interpreter that a test starts, which has this folder on its path."""

import gc

gc.set_threshold(100_000)  # by default, collections take a sixth of a framework's import
