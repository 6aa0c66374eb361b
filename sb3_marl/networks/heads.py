"""From an actor's outputs to actions: tanh for continuous values, Gumbel-softmax for choices."""

import torch as th

from sb3_marl.networks.stacks import join
from sb3_marl.spaces.layouts import ActionLayout

#: Finite, so that an absent agent's all-zero mask gives no NaN.
FORBIDDEN = -1e30


def choice_scores(
    layout: ActionLayout, outputs: th.Tensor, mask: th.Tensor | None, sample: bool, generator: th.Generator | None
) -> tuple[th.Tensor, ...]:
    """Masked logits for each choice. With Gumbel noise added, their largest is a sample of the softmax."""
    logits = outputs[:, layout.n_continuous :]
    if sample:
        uniform = th.rand(logits.shape, generator=generator).to(logits.device).clamp_(min=1e-20)
        logits = logits - uniform.log_().neg_().log_()
    if mask is not None:
        logits = th.where(mask, logits, FORBIDDEN)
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
    choices = [score.max(1, keepdim=True).indices for score in choice_scores(layout, outputs, mask, sample, generator)]
    return th.cat([outputs[:, : layout.n_continuous].tanh(), *choices], dim=1)


def relaxed_actions(
    layout: ActionLayout, outputs: th.Tensor, mask: th.Tensor | None, generator: th.Generator
) -> th.Tensor:
    """Actions to differentiate a critic at, ``[agents, width, batch]``, with a Gumbel-softmax sample for each choice.

    A critic is only trained at one-hot actions, so its slope there says little about the other choices. Soft samples
    measure the slope all the way between them, which straight-through ones do not.
    """
    if not layout.categories:
        return outputs.tanh()
    return _with_values(layout, outputs, [s.softmax(1) for s in choice_scores(layout, outputs, mask, True, generator)])


def sampled_actions(
    layout: ActionLayout, outputs: th.Tensor, mask: th.Tensor | None, generator: th.Generator
) -> th.Tensor:
    """Actions to ask a critic about, ``[agents, width, batch]``, with a one-hot sample for each choice."""
    return _one_hot_actions(layout, outputs, mask, True, generator)


def greedy_actions(
    layout: ActionLayout, outputs: th.Tensor, mask: th.Tensor | None, generator: th.Generator | None = None
) -> th.Tensor:
    """The same with the likeliest option of each choice."""
    return _one_hot_actions(layout, outputs, mask, False, None)


def cloning_losses(layout: ActionLayout, values: th.Tensor, logits: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """``[agents, batch]``: the squared error of the continuous values, plus the cross-entropy of the choices."""
    wanted, chosen = actions.split([layout.n_continuous, layout.n_logits], dim=1)
    losses = (values - wanted).square().sum(1)
    if not layout.categories:
        return losses
    return losses - (th.cat([part.log_softmax(1) for part in logits.split(layout.categories, 1)], 1) * chosen).sum(1)


def _one_hot_actions(
    layout: ActionLayout, outputs: th.Tensor, mask: th.Tensor | None, sample: bool, generator: th.Generator | None
) -> th.Tensor:
    if not layout.categories:
        return outputs.tanh()
    scores = choice_scores(layout, outputs, mask, sample, generator)
    one_hots = [th.zeros_like(score).scatter_(1, score.max(1, keepdim=True).indices, 1.0) for score in scores]
    return _with_values(layout, outputs, one_hots)


def _with_values(layout: ActionLayout, outputs: th.Tensor, choices: list[th.Tensor]) -> th.Tensor:
    values = [outputs[:, : layout.n_continuous].tanh()] if layout.n_continuous else []
    return join(values + choices, dim=1)


def smoothed(
    layout: ActionLayout, actions: th.Tensor, sigma: float, limit: float, generator: th.Generator
) -> th.Tensor:
    """TD3's target smoothing: clipped noise on the continuous values. Choices are left alone."""
    values, choices = actions[:, : layout.n_continuous], actions[:, layout.n_continuous :]
    noise = th.randn(values.shape, generator=generator).to(values.device).mul_(sigma).clamp_(-limit, limit)
    return th.cat([(values + noise).clamp_(-1.0, 1.0), choices], dim=1)


def squared_outputs(outputs: list[th.Tensor]) -> th.Tensor:
    """``[agents, batch]``: the mean square of an actor's outputs. As a penalty, it keeps tanh and softmax soft."""
    return join([output.square().mean(1) for output in outputs])
