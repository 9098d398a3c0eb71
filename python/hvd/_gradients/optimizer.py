"""`hvd.DistributedOptimizer`, which picks the front end."""

from typing import Any

from hvd import _frameworks
from hvd._common import explain


def DistributedOptimizer(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap `optimizer` so that it steps on gradients reduced over the ranks.

    The other arguments are those of its framework's front end: `hvd.torch`, `hvd.keras` or, for
    a v1 optimizer, `hvd.tensorflow`.
    """
    variables = _frameworks.load_for("variables", optimizer)
    if variables is None or not variables.is_optimizer(optimizer):
        problem = (
            f"got a {type(optimizer).__qualname__}. Pass a torch.optim.Optimizer, a Keras "
            "optimizer or a tf.compat.v1.train.Optimizer."
        )
        raise TypeError(explain("DistributedOptimizer", problem))
    front_end = _frameworks.load_for("front end", optimizer)
    return front_end.DistributedOptimizer(optimizer, *args, **kwargs)
