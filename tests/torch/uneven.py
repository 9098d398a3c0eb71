"""What docs/pytorch.md has a step apply, if ranks clip without `synchronize()`. Plain torch."""

import torch


def gradient_of(model, loss):
    """As one vector, with zeros for what `loss` does not use. It leaves `.grad` alone."""
    params = list(model.parameters())
    pairs = zip(params, torch.autograd.grad(loss, params, allow_unused=True), strict=True)
    return torch.cat([(torch.zeros_like(p) if g is None else g).flatten() for p, g in pairs])


def clipped(gradient, most, share=1.0):
    """The average of the ranks' versions of `gradient`, if that share of them clip theirs."""
    return torch.lerp(gradient, gradient * (most / (gradient.norm() + 1e-6)).clamp(max=1), share)


def after_clipping(gradients, passes, announced, divisor, most):
    """Rank r has run `passes[r][h]` passes through head h, each of which adds `gradients[r][h]`."""
    sent = rest = torch.zeros_like(gradients[0][0])
    early = late = 0
    for own, counts in zip(gradients, passes, strict=True):
        pairs = list(zip(counts, own, strict=True))
        total = sum(count * each for count, each in pairs)
        if max(counts) < announced:  # with nothing sent, the rank clips only what is its own
            rest = rest + clipped(total, most) / divisor
            continue
        part = sum(announced * each for count, each in pairs if count >= announced)
        sent, rest = sent + part / divisor, rest + (total - part) / divisor
        # A rank that has sent all it has sees what was sent. Any other waits for the rest too.
        if set(counts) == {announced}:
            early += 1
        else:
            late += 1
    size = len(passes)
    if not rest.any():
        return clipped(sent, most, (early + late) / size)
    return clipped(clipped(sent, most, early / size) + rest, most, late / size)
