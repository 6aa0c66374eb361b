"""An optional pull of each actor towards a slowly following copy of itself, its anchor.

Plain self-play circles around an equilibrium where information is hidden. With this pull it spirals in, as in magnetic
mirror descent (Sokota et al. 2023, arXiv 2206.05825).
"""

import torch as th

from sb3_marl.networks.actors import Actors
from sb3_marl.networks.distributions import Distribution, distributions_of
from sb3_marl.networks.stacks import join
from sb3_marl.spaces.tensors import Memory
from sb3_marl.training.rollout import Minibatch


def anchor_divergences(anchor: Actors, distributions: list[Distribution], batch: Minibatch) -> th.Tensor:
    """``[agents, batch]``: ``KL(actor || anchor)``."""
    observations = batch.observations
    if batch.lstm_inputs:
        observations = observations._replace(memory=Memory(*batch.lstm_inputs[0]))
    with th.no_grad():
        anchored = distributions_of(anchor.roster, anchor(observations), observations)
    return join([kl_divergence(own, other) for own, other in zip(distributions, anchored, strict=True)])


def kl_divergence(own: Distribution, other: Distribution) -> th.Tensor:
    terms = []
    if own.layout.n_continuous:
        log_ratios = own.log_stds - other.log_stds
        distances = (own.means - other.means) * (-other.log_stds).exp()
        terms.append(((2 * log_ratios).exp() + distances.square() - 1) / 2 - log_ratios)
    if own.layout.categories:
        terms.append(own.log_probabilities.exp() * (own.log_probabilities - other.log_probabilities))
    return join(terms, dim=1).sum(1)
