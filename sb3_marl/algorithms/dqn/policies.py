"""The policies of the Q-learning family."""

from collections.abc import Mapping
from typing import Any

import torch as th

from sb3_marl.buffers.batches import Batch
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.heads import Head, QHead
from sb3_marl.networks.losses import chosen_values
from sb3_marl.networks.mixers import SumMixers
from sb3_marl.networks.sizes import check_weights_fit
from sb3_marl.policies.off_policy import ValuePolicy
from sb3_marl.spaces.groups import Sharing
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations
from sb3_marl.utils.settings import count, setting

#: In units of the normalised reward.
_CONSERVATISM = 0.3


class DqnPolicy(ValuePolicy):
    """An agent's actor is its Q-network. The value of a MultiDiscrete action is the sum of one value for each part."""

    #: Both are None where each agent is a team of its own.
    mixer: SumMixers | None
    mixer_target: SumMixers | None
    actor_target: Actors

    def make_head(self) -> Head:
        return QHead()

    def values(self, observations: Observations, actions: list[th.Tensor], training: bool = False) -> th.Tensor:
        """Each agent's own value of its action or, with a mixer, its team's value of their actions."""
        encoded = self.actor.encode(observations, training)
        chosen = chosen_values(self.actor(observations, training, encoded), actions)
        if self.mixer is None:
            return chosen
        return self.mixer(chosen, self.actor.features(encoded, observations), observations)

    def cloning_term(self, batch: Batch, critic_metrics: Mapping[str, th.Tensor]) -> th.Tensor:
        """``logsumexp Q - Q(logged action)``: conservative Q-learning (Kumar et al. 2020, arXiv 2006.04779)."""
        return _CONSERVATISM * super().cloning_term(batch, critic_metrics)


class QmixPolicy(DqnPolicy):
    """Q-networks whose values a learned mixer joins."""

    mixer_width: int = setting(32, "The width of the mixer's hidden layer. Its hypernetwork is twice as wide.", count())

    def __init__(self, roster: Roster, sharing: Sharing, **given: Any) -> None:
        super().__init__(roster, sharing, **given)
        # The hypernetwork's last layer gives a weight for each agent, a bias and a second weight to each unit.
        check_weights_fit(2 * self.mixer_width**2 * (len(roster) + 2), "The mixer", "Lower mixer_width.")
