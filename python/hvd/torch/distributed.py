"""Importing this gives torch.distributed the back end "hvd".

`import torch` does so by itself, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
"""

import _hvd_autoload

_hvd_autoload.check_torch()
_hvd_autoload.offer()
