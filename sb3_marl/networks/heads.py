"""From an actor's outputs to actions: tanh for continuous values, Gumbel-softmax for choices."""

import torch as th

from sb3_marl.layouts import ActionLayout
from sb3_marl.networks.stacks import join

#: Finite, so that an absent agent's all-zero mask gives no NaN.
_FORBIDDEN = -1e30


def _scores(
    layout: ActionLayout, outputs: th.Tensor, mask: th.Tensor | None, sample: bool, generator: th.Generator | None
) -> tuple[th.Tensor, ...]:
    """Masked logits for each choice. With Gumbel noise added, their largest is a sample of the softmax."""
    logits = outputs[:, layout.n_continuous :]
    if sample:
        uniform = th.rand(logits.shape, generator=generator).to(logits.device).clamp_(min=1e-20)
        logits = logits - uniform.log_().neg_().log_()
    if mask is not None:
        logits = th.where(mask, logits, _FORBIDDEN)
    return logits.split(layout.categories, dim=1)


def packed_actions(
    layout: ActionLayout,
    outputs: th.Tensor,
    mask: th.Tensor | None,
    sample: bool = False,
    generator: th.Generator | None = None,
) -> th.Tensor:
    """Actions to take, ``[agents, size, batch]``: values in [-1, 1], then the index of each choice."""
    if not layout.categories:
        return outputs.tanh()
    choices = [score.max(1, keepdim=True).indices for score in _scores(layout, outputs, mask, sample, generator)]
    return th.cat([outputs[:, : layout.n_continuous].tanh(), *choices], dim=1)


def critic_actions(
    layout: ActionLayout,
    outputs: th.Tensor,
    mask: th.Tensor | None,
    sample: bool = False,
    generator: th.Generator | None = None,
) -> th.Tensor:
    """Actions as a critic reads them, ``[agents, width, batch]``.

    Choices are one-hot, like those that the critic was trained on, but pass the softmax's gradient back.
    """
    if not layout.categories:
        return outputs.tanh()
    parts = [outputs[:, : layout.n_continuous].tanh()] if layout.n_continuous else []
    for score in _scores(layout, outputs, mask, sample, generator):
        one_hot = th.zeros_like(score).scatter_(1, score.detach().max(1, keepdim=True).indices, 1.0)
        if score.requires_grad:
            soft = score.softmax(1)
            one_hot = one_hot + (soft - soft.detach())
        parts.append(one_hot)
    return join(parts, dim=1)


def smoothed(
    layout: ActionLayout, actions: th.Tensor, sigma: float, limit: float, generator: th.Generator
) -> th.Tensor:
    """TD3's target smoothing: clipped noise on the continuous values. Choices are left alone."""
    values, choices = actions[:, : layout.n_continuous], actions[:, layout.n_continuous :]
    noise = th.randn(values.shape, generator=generator).to(values.device).mul_(sigma).clamp_(-limit, limit)
    return th.cat([(values + noise).clamp_(-1.0, 1.0), choices], dim=1)
