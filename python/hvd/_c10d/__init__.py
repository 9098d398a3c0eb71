"""The back end "hvd" of torch.distributed. `_hvd_autoload` registers it."""

from hvd._c10d.init_method import rendezvous
from hvd._c10d.start import create_group

__all__ = ["create_group", "rendezvous"]
