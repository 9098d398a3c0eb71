"""horovodrun's flags and its configuration file."""

from hvd.launch._options import config, tuning
from hvd.launch._options.flags import parse

__all__ = ["config", "parse", "tuning"]
