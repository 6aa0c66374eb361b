"""From an actor's outputs to actions: tanh for continuous values, Gumbel-softmax for choices."""

from dataclasses import dataclass

import torch as th

from sb3_marl.networks.layers import MASKED
from sb3_marl.networks.stacks import join
from sb3_marl.spaces.layouts import ActionLayout


@dataclass(frozen=True)
class Head:
    """How an actor ends.

    :param log_std_init: with a number, a log standard deviation for each continuous value follows the logits.
    :param state_dependent_std: those are outputs, and not parameters. Either way they start at that number.
    :param small: the last layer starts near zero.
    """

    log_std_init: float | None = None
    state_dependent_std: bool = False
    small: bool = False


def choice_scores(
    layout: ActionLayout, outputs: th.Tensor, mask: th.Tensor | None, sample: bool, generator: th.Generator | None
) -> tuple[th.Tensor, ...]:
    """Masked logits for each choice. With Gumbel noise added, their largest is a sample of the softmax."""
    logits = outputs[:, layout.n_continuous :]
    if sample:
        uniform = th.rand(logits.shape, generator=generator).to(logits.device).clamp_(min=1e-20)
        logits = logits - uniform.log_().neg_().log_()
    if mask is not None:
        logits = th.where(mask, logits, MASKED)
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
    scores = choice_scores(layout, outputs, mask, sample=True, generator=generator)
    return _with_values(layout, outputs, [score.softmax(1) for score in scores])


def sampled_actions(
    layout: ActionLayout, outputs: th.Tensor, mask: th.Tensor | None, generator: th.Generator
) -> th.Tensor:
    """Actions to ask a critic about, ``[agents, width, batch]``, with a one-hot sample for each choice."""
    return _one_hot_actions(layout, outputs, mask, sample=True, generator=generator)


def greedy_actions(
    layout: ActionLayout, outputs: th.Tensor, mask: th.Tensor | None, generator: th.Generator | None = None
) -> th.Tensor:
    """Actions to ask a critic about, ``[agents, width, batch]``, with the likeliest option of each choice one-hot."""
    return _one_hot_actions(layout, outputs, mask, sample=False, generator=None)


def one_hot_of_largest(scores: th.Tensor) -> th.Tensor:
    """A 1 at the largest of ``[agents, options, batch]`` scores, and 0 at the other options."""
    return th.zeros_like(scores).scatter_(1, scores.max(1, keepdim=True).indices, 1.0)


def cloning_losses(layout: ActionLayout, values: th.Tensor, logits: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """``[agents, batch]``: the squared error of the continuous values, plus the cross-entropy of the choices."""
    wanted, chosen = actions.split([layout.n_continuous, layout.n_logits], dim=1)
    losses = (values - wanted).square().sum(1)
    if not layout.categories:
        return losses
    log_probabilities = th.cat([part.log_softmax(1) for part in logits.split(layout.categories, dim=1)], dim=1)
    return losses - (log_probabilities * chosen).sum(1)


def _one_hot_actions(
    layout: ActionLayout, outputs: th.Tensor, mask: th.Tensor | None, sample: bool, generator: th.Generator | None
) -> th.Tensor:
    if not layout.categories:
        return outputs.tanh()
    scores = choice_scores(layout, outputs, mask, sample, generator)
    return _with_values(layout, outputs, [one_hot_of_largest(score) for score in scores])


def _with_values(layout: ActionLayout, outputs: th.Tensor, choices: list[th.Tensor]) -> th.Tensor:
    values = [outputs[:, : layout.n_continuous].tanh()] if layout.n_continuous else []
    return join(values + choices, dim=1)


def smoothed(
    layout: ActionLayout, actions: th.Tensor, sigma: float, limit: float, generator: th.Generator
) -> th.Tensor:
    """TD3's target smoothing: clipped noise on the continuous values. Choices are left alone."""
    values = actions[:, : layout.n_continuous]
    choices = actions[:, layout.n_continuous :]
    noise = th.randn(values.shape, generator=generator).to(values.device).mul_(sigma).clamp_(-limit, limit)
    return th.cat([(values + noise).clamp_(-1.0, 1.0), choices], dim=1)


def squared_outputs(outputs: list[th.Tensor]) -> th.Tensor:
    """``[agents, batch]``: the mean square of an actor's outputs. As a penalty, it keeps tanh and softmax soft."""
    return join([output.square().mean(1) for output in outputs])
