"""Epochs, and `fit` around them."""

from hvd.train._loop.epoch import one_epoch, standing_in, validation_one_epoch
from hvd.train._loop.fitting import fit

__all__ = ["fit", "one_epoch", "standing_in", "validation_one_epoch"]
