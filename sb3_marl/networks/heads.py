"""Heads, which turn an actor's outputs into actions. Every action that the package takes is chosen by one.

A head has no weights, and works on one block at a time. Its tensors are ``[agents, entries, batch]``:

=============== ====================================================================================
outputs         the continuous values, then each choice's logits, then any log standard deviations
mask            True for the logits that are allowed; None if all are
actions to take the continuous values, then the index of each choice
for a critic    the continuous values, then each choice one-hot, or as a Gumbel-softmax sample
=============== ====================================================================================
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch as th
from torch.nn import functional

from sb3_marl.networks.layers import MASKED, join
from sb3_marl.spaces.layouts import ActionLayout
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations

LOG_STD_RANGE = -20.0, 2.0
HALF_LOG_TAU = math.log(math.tau) / 2
#: A critic is only trained at one-hot actions, so its slope there says nothing. Below a temperature of 1, the gradient
#: of a nearly certain choice comes from the samples between two options, and so from the difference of their values.
_GUMBEL_TEMPERATURE = 0.3

Mask = th.Tensor | None
#: None is torch's global generator.
Generator = th.Generator | None


class Exploration(NamedTuple):
    """How a ``QHead`` samples."""

    #: The chance of a uniformly random allowed action.
    epsilon: float = 0.0
    #: With a number, Boltzmann exploration takes the place of that: ``softmax(Q / temperature)``.
    temperature: float | None = None


GREEDY = Exploration()


@dataclass(frozen=True)
class Head:
    """DDPG's head: tanh for continuous values, which get no noise here, and a categorical distribution for each choice.

    :param small: the actor's last layer starts near zero.
    :param squash: continuous values pass through tanh.
    """

    small: bool = False
    squash: bool = True

    def mode(self, layout: ActionLayout, outputs: th.Tensor, mask: Mask) -> th.Tensor:
        """The likeliest actions to take."""
        return self._to_take(layout, outputs[:, : layout.n_continuous], _scores(layout, outputs, mask))

    def sample(
        self, layout: ActionLayout, outputs: th.Tensor, mask: Mask, generator: Generator, exploration: Exploration
    ) -> th.Tensor:
        """Random actions to take."""
        scores = _scores(layout, outputs, mask, sample=True, generator=generator)
        return self._to_take(layout, outputs[:, : layout.n_continuous], scores)

    def log_prob(
        self, layout: ActionLayout, outputs: th.Tensor, mask: Mask, actions: th.Tensor, exploration: Exploration
    ) -> th.Tensor:
        """``[agents, batch]``: the log probability that ``sample`` makes the choices in these actions to take."""
        log_probs = th.zeros_like(outputs[:, 0])
        for column, logits in enumerate(_scores(layout, outputs, mask), layout.n_continuous):
            log_probs = log_probs + logits.log_softmax(1).gather(1, actions[:, column, None].long())[:, 0]
        return log_probs

    def probabilities(
        self, layout: ActionLayout, outputs: th.Tensor, mask: Mask, exploration: Exploration
    ) -> th.Tensor:
        """``[agents, logits, batch]``: for each choice, the probability that ``sample`` takes each of its options."""
        if not layout.categories:
            return outputs[:, :0]
        return join([logits.softmax(1) for logits in _scores(layout, outputs, mask)], dim=1)

    def for_critics(
        self,
        layout: ActionLayout,
        outputs: th.Tensor,
        mask: Mask,
        sample: bool = False,
        generator: Generator = None,
        relaxed: bool = False,
    ) -> th.Tensor:
        """Actions for a critic, with the likeliest or with sampled choices. The continuous values are the tanh.

        :param relaxed: Gumbel-softmax samples (Jang et al. 2017), which can be differentiated. A critic is only trained
            at one-hot actions, so its slope there says little about the other options. Soft samples measure the slope
            all the way between them, which straight-through ones do not.
        """
        if not layout.categories:
            return outputs.tanh()
        scores = _scores(layout, outputs, mask, sample, generator)
        values = [outputs[:, : layout.n_continuous].tanh()] if layout.n_continuous else []
        return join(values + [score.softmax(1) if relaxed else _one_hot_of_largest(score) for score in scores], dim=1)

    def cloning_losses(self, layout: ActionLayout, outputs: th.Tensor, mask: Mask, actions: th.Tensor) -> th.Tensor:
        """``[agents, batch]``: the squared error of the continuous values, plus the choices' cross-entropy.

        :param actions: the expert's, as for a critic.
        """
        wanted, chosen = actions.split([layout.n_continuous, layout.n_logits], dim=1)
        values = outputs[:, : layout.n_continuous]
        losses = ((values.tanh() if self.squash else values) - wanted).square().sum(1)
        if not layout.categories:
            return losses
        # A forbidden action says nothing of the expert's taste. One that it took anyway must stay possible.
        scores = _scores(layout, outputs, None if mask is None else mask | (chosen > 0))
        return losses - (th.cat([logits.log_softmax(1) for logits in scores], dim=1) * chosen).sum(1)

    def _to_take(self, layout: ActionLayout, values: th.Tensor, scores: tuple[th.Tensor, ...]) -> th.Tensor:
        parts = [values.tanh() if self.squash else values] if layout.n_continuous else []
        return join(parts + [score.max(1, keepdim=True).indices.float() for score in scores], dim=1)


@dataclass(frozen=True)
class GaussianHead(Head):
    """A normal distribution for the continuous values, which SAC squashes and PPO does not.

    :param log_std_init: the first value of its log standard deviations.
    :param state_dependent_std: those are outputs of the actor's MLP, and not parameters.
    """

    small: bool = True
    log_std_init: float = -0.5
    state_dependent_std: bool = False

    def sample(
        self, layout: ActionLayout, outputs: th.Tensor, mask: Mask, generator: Generator, exploration: Exploration
    ) -> th.Tensor:
        values = outputs[:, : layout.n_continuous]
        if layout.n_continuous:
            noise = th.randn(values.shape, generator=generator).to(values.device)
            values = values + outputs[:, layout.width :].clamp(*LOG_STD_RANGE).exp() * noise
        return self._to_take(layout, values, _scores(layout, outputs, mask, sample=True, generator=generator))

    def log_prob(
        self, layout: ActionLayout, outputs: th.Tensor, mask: Mask, actions: th.Tensor, exploration: Exploration
    ) -> th.Tensor:
        """With the density of the continuous values, which must not have been squashed."""
        parts = [actions[:, : layout.n_continuous]] if layout.n_continuous else []
        for column, n_options in enumerate(layout.categories, layout.n_continuous):
            parts.append((actions[:, column, None] == th.arange(n_options, device=actions.device)[:, None]).float())
        return Distribution(layout, outputs, mask).log_prob(join(parts, dim=1))


@dataclass(frozen=True)
class QHead(Head):
    """The outputs are action values. Its mode is greedy, and it samples as an ``Exploration`` says."""

    def sample(
        self, layout: ActionLayout, outputs: th.Tensor, mask: Mask, generator: Generator, exploration: Exploration
    ) -> th.Tensor:
        if exploration.temperature:
            return super().sample(layout, outputs / exploration.temperature, mask, generator, GREEDY)
        # With the chance epsilon, random numbers stand in for the values, so any allowed action may be best.
        n_agents, n_options, batch_size = outputs.shape
        draws = th.rand(n_agents, 1 + n_options, batch_size, generator=generator).to(outputs.device)
        return self.mode(layout, th.where(draws[:, :1] < exploration.epsilon, draws[:, 1:], outputs), mask)

    def log_prob(
        self, layout: ActionLayout, outputs: th.Tensor, mask: Mask, actions: th.Tensor, exploration: Exploration
    ) -> th.Tensor:
        if exploration.temperature:
            return super().log_prob(layout, outputs / exploration.temperature, mask, actions, GREEDY)
        uniform = super().log_prob(layout, th.zeros_like(outputs), mask, actions, GREEDY).exp()
        is_greedy = (actions == self.mode(layout, outputs, mask)).all(1)
        return (exploration.epsilon * uniform + (1 - exploration.epsilon) * is_greedy).log()

    def probabilities(
        self, layout: ActionLayout, outputs: th.Tensor, mask: Mask, exploration: Exploration
    ) -> th.Tensor:
        if exploration.temperature:
            return super().probabilities(layout, outputs / exploration.temperature, mask, GREEDY)
        uniform = super().probabilities(layout, th.zeros_like(outputs), mask, GREEDY)
        greedy = join([_one_hot_of_largest(values) for values in _scores(layout, outputs, mask)], dim=1)
        return exploration.epsilon * uniform + (1 - exploration.epsilon) * greedy

    @staticmethod
    def greedy_values(layout: ActionLayout, outputs: th.Tensor, mask: Mask, values: th.Tensor) -> th.Tensor:
        """``[agents, batch]``: the entry of ``values`` at the mode. In double Q-learning, those are a target's."""
        scores = _scores(layout, outputs, mask)
        if len(scores) == 1:
            return values.gather(1, scores[0].max(1, keepdim=True).indices).squeeze(1)
        return (values * th.cat([_one_hot_of_largest(score) for score in scores], dim=1)).sum(1)


class Distribution:
    """The distribution that a ``GaussianHead`` samples from, with what losses need of it.

    Log probabilities, entropies and divergences add up an action's entries, and are ``[agents, batch]``.
    """

    def __init__(self, layout: ActionLayout, outputs: th.Tensor, mask: Mask) -> None:
        self.layout = layout
        self._outputs = outputs
        self._mask = mask
        if layout.n_continuous:
            self.means = outputs[:, : layout.n_continuous]
            self.log_stds = outputs[:, layout.width :].clamp(*LOG_STD_RANGE)
        if layout.categories:
            self.log_probabilities = join([logits.log_softmax(1) for logits in _scores(layout, outputs, mask)], dim=1)

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        """The log probability of actions whose values are not squashed, and whose choices are one-hot."""
        n_continuous = self.layout.n_continuous
        terms = []
        if n_continuous:
            deviations = (actions[:, :n_continuous] - self.means) * (-self.log_stds).exp()
            terms.append(-0.5 * deviations.square() - self.log_stds - HALF_LOG_TAU)
        if self.layout.categories:
            terms.append(self.log_probabilities * (actions[:, n_continuous:] if n_continuous else actions))
        return join(terms, dim=1).sum(1)

    def entropy(self) -> th.Tensor:
        terms = [self.log_stds + (0.5 + HALF_LOG_TAU)] if self.layout.n_continuous else []
        if self.layout.categories:
            terms.append(-self.log_probabilities.exp() * self.log_probabilities)
        return join(terms, dim=1).sum(1)

    def kl_divergence(self, other: "Distribution") -> th.Tensor:
        """``KL(self || other)``"""
        terms = []
        if self.layout.n_continuous:
            log_ratios = self.log_stds - other.log_stds
            distances = (self.means - other.means) * (-other.log_stds).exp()
            terms.append(((2 * log_ratios).exp() + distances.square() - 1) / 2 - log_ratios)
        if self.layout.categories:
            terms.append(self.log_probabilities.exp() * (self.log_probabilities - other.log_probabilities))
        return join(terms, dim=1).sum(1)

    def saturation(self, rare_share: float) -> th.Tensor:
        """The sum of squares by which allowed options' log probabilities lie below ``log(rare_share / options)``."""
        if not self.layout.categories:
            return th.zeros_like(self.means[:, 0])
        floor = math.log(rare_share / max(self.layout.categories))
        shortfalls = (floor - self.log_probabilities).relu()
        if self._mask is not None:
            shortfalls = th.where(self._mask, shortfalls, 0.0)
        return shortfalls.square().sum(1)

    def squashed_sample(self, generator: th.Generator, relaxed: bool) -> tuple[th.Tensor, th.Tensor]:
        """SAC's actions for a critic, and their entropy: exact for choices, and estimated after the tanh.

        :param relaxed: Gumbel-softmax samples, which can be differentiated, in place of one-hot ones.
        """
        actions = []
        entropies = [-self.log_probabilities.exp() * self.log_probabilities] if self.layout.categories else []
        if self.layout.n_continuous:
            noise = th.randn(self.means.shape, generator=generator).to(self.means.device)
            values = self.means + self.log_stds.exp() * noise
            # This is log(1 - tanh(x)^2), the logarithm of tanh's slope, in a form that stays finite.
            log_slope = 2 * (math.log(2) - values - functional.softplus(-2 * values))
            actions.append(values.tanh())
            entropies.append(self.log_stds + log_slope + (0.5 * noise.square() + HALF_LOG_TAU))
        for score in _scores(self.layout, self._outputs, self._mask, sample=True, generator=generator):
            actions.append((score / _GUMBEL_TEMPERATURE).softmax(1) if relaxed else _one_hot_of_largest(score))
        return join(actions, dim=1), join(entropies, dim=1).sum(1)


def distributions_of(roster: Roster, outputs: list[th.Tensor], observations: Observations) -> list[Distribution]:
    """Each block's distribution, under its action mask."""
    by_block = zip(roster.blocks, outputs, observations.masks, strict=True)
    return [Distribution(block.action, output, mask) for block, output, mask in by_block]


def smoothed(
    layout: ActionLayout, actions: th.Tensor, sigma: float, limit: float, generator: th.Generator
) -> th.Tensor:
    """TD3's target smoothing: clipped noise on the continuous values. Choices are left alone."""
    values = actions[:, : layout.n_continuous]
    choices = actions[:, layout.n_continuous :]
    noise = th.randn(values.shape, generator=generator).to(values.device).mul_(sigma).clamp_(-limit, limit)
    return th.cat([(values + noise).clamp_(-1.0, 1.0), choices], dim=1)


def _scores(
    layout: ActionLayout, outputs: th.Tensor, mask: Mask, sample: bool = False, generator: Generator = None
) -> tuple[th.Tensor, ...]:
    """Each choice's masked logits. ``sample`` adds Gumbel noise, after which the largest is a sample of the softmax."""
    if not layout.categories:
        return ()
    logits = outputs[:, layout.n_continuous : layout.width] if layout.n_continuous else outputs
    if sample:
        uniform = th.rand(logits.shape, generator=generator).to(logits.device).clamp_(min=1e-20)
        logits = logits - uniform.log_().neg_().log_()
    if mask is not None:
        logits = th.where(mask, logits, MASKED)
    return logits.split(layout.categories, dim=1) if len(layout.categories) > 1 else (logits,)


def _one_hot_of_largest(scores: th.Tensor) -> th.Tensor:
    return th.zeros_like(scores).scatter_(1, scores.max(1, keepdim=True).indices, 1.0)
