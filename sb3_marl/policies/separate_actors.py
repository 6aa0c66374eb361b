"""The policy of on-policy algorithms whose actors learn one after another."""

from typing import Any

import torch as th
from torch import nn

from sb3_marl.networks.heads import Distribution
from sb3_marl.policies.on_policy import ACTORS, CRITICS, LstmInputs, StochasticPolicy, with_sequence
from sb3_marl.spaces.groups import Sharing
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations


class SeparateActorsPolicy(StochasticPolicy):
    """Stochastic actors that can be run and trained one at a time.

    ``actor.networks`` has one module for each of the ``policy_groups``, which ``add_optimizer`` takes.
    """

    separate_actors = True

    def __init__(self, roster: Roster, sharing: Sharing, **given: Any) -> None:
        super().__init__(roster, sharing, **given)
        if self.share_features_extractor:
            raise ValueError(
                "These actors learn one at a time, so the critics cannot train their features. "
                "Leave share_features_extractor out."
            )

    def networks_trained_by(self, group: int) -> list[nn.Module]:
        """What a group's loss trains: its own actor, and any whose messages it hears, as far as those shape them."""
        networks = self.actor.networks
        others = [] if self.actor.decentralized else [*networks[:group], *networks[group + 1 :]]
        return [networks[group], *others]

    def assess_actor(
        self, group: int, observations: Observations, actions: list[th.Tensor], lstm_inputs: LstmInputs
    ) -> tuple[th.Tensor, th.Tensor]:
        """Run one group's actor alone, over the parts of a minibatch.

        :param group: an index into ``actor.networks``.
        :return: the actions' log-probabilities and the entropy, each ``[agents, batch]`` with zeros for other groups.
        """
        network = self.actor.networks[group]
        block = network.block
        observations = with_sequence(observations, lstm_inputs, ACTORS)
        training = th.is_grad_enabled()
        if self.actor.decentralized:
            encoded = network.encode(observations, training)
        else:
            encoded = self.actor.encode(observations, training)[group]
        outputs = network(observations, encoded, training)
        mask = observations.masks[block.index]
        distribution = Distribution(block.action, outputs, None if mask is None else network.select(mask, observations))

        log_probs = th.zeros_like(observations.acting)
        log_probs[network.stack.agents] = distribution.log_prob(network.select(actions[block.index], observations))
        entropy = th.zeros_like(observations.acting)
        entropy[network.stack.agents] = distribution.entropy()
        return log_probs, entropy

    def assess_critics(self, observations: Observations, lstm_inputs: LstmInputs) -> th.Tensor:
        """Run the critics alone, over the parts of a minibatch: ``[agents, batch]`` values in their units."""
        return self.critic[0](with_sequence(observations, lstm_inputs, CRITICS), [], training=th.is_grad_enabled())
