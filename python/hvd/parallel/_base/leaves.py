"""Tensors that require a gradient and are no parameters, such as a model's input."""

import torch
from torch import Tensor

from hvd import _collectives
from hvd._common import explain, ops
from hvd.parallel._base.checks import CHANNEL
from hvd.parallel._base.roles import Walk
from hvd.torch._checksum import checksums


def is_whole(walk: Walk, leaf: Tensor) -> bool:
    """Whether all members have the same one. They all raise if that may be so by chance.

    Cost: a pass over it, and one small allreduce.
    """
    values = leaf.detach()
    [checksum] = checksums([values])
    is_varied = values.is_sparse or (values != values.flatten()[:1]).any()
    own = torch.tensor([checksum, -checksum, int(is_varied)], device="cpu")
    # This may take the place of the layer's own allreduce, if a member is refusing its input.
    [greatest] = _collectives.grouped_allreduce(
        [own], name=CHANNEL, op=ops.Max, process_set=walk.group.process_set
    )
    most, negated_least, is_varied = greatest.tolist()
    if most != -negated_least:
        return False
    if is_varied or leaf.ndim == 0 or leaf.numel() == 0:
        return True
    problem = (
        f"a tensor of shape {tuple(leaf.shape)} requires a gradient and acts on this layer's split "
        "input. Its elements are all equal, so it could be whole or each rank's own. Make it an "
        "nn.Parameter if it is whole, or else make it from the split activation, as with ones_like."
    )
    raise ValueError(explain(walk.label, problem))
