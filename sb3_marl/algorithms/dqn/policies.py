"""The policies of the Q-learning family."""

from typing import Any

import numpy as np
import torch as th

from sb3_marl.backends.arrays.heads import ArrayOutputs
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.heads import greedy_actions, packed_actions
from sb3_marl.networks.mixers import SumMixers
from sb3_marl.networks.sizes import check_weights_fit
from sb3_marl.networks.stacks import join
from sb3_marl.policies.base import Sharing
from sb3_marl.policies.encoders import WithEntities, WithEntitiesAndLstm, WithLstm
from sb3_marl.policies.off_policy import ValuePolicy
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations
from sb3_marl.utils.validation import check_count


class MlpPolicy(ValuePolicy):
    """An agent's actor is its Q-network. The value of a MultiDiscrete action is the sum of one value for each part."""

    #: Both are None where each agent is a team of its own.
    mixer: SumMixers | None
    mixer_target: SumMixers | None
    actor_target: Actors
    #: The algorithm keeps these up to date.
    epsilon: float = 0.0
    boltzmann_temperature: float | None = None

    def _act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        actions = []
        for block, q_values, mask in zip(self.roster.blocks, self.actor(observations), observations.masks, strict=True):
            if sample and self.boltzmann_temperature:
                logits = q_values / self.boltzmann_temperature
                actions.append(packed_actions(block.action, logits, mask, True, generator))
            elif sample:
                # With the chance epsilon, random numbers stand in for the values, so any allowed action may be best.
                n_agents, n_options, batch_size = q_values.shape
                draws = th.rand(n_agents, 1 + n_options, batch_size, generator=generator).to(q_values.device)
                scores = th.where(draws[:, :1] < self.epsilon, draws[:, 1:], q_values)
                actions.append(packed_actions(block.action, scores, mask))
            else:
                actions.append(packed_actions(block.action, q_values, mask))
        return actions

    def act_on_arrays(self, outputs: ArrayOutputs, sample: bool, generator: th.Generator | None) -> np.ndarray:
        if sample and self.boltzmann_temperature:
            outputs.logits /= self.boltzmann_temperature
            return outputs.packed(True, generator, squash=False)
        if sample:
            n_agents, n_options, batch_size = outputs.logits.shape
            draws = th.rand(n_agents, 1 + n_options, batch_size, generator=generator).numpy()
            outputs.logits = np.where(draws[:, :1] < self.epsilon, draws[:, 1:], outputs.logits)
        return outputs.packed(False, None, squash=False)

    def best_actions(self, q_values: list[th.Tensor], observations: Observations) -> list[th.Tensor]:
        """The allowed actions with the largest values, one-hot."""
        by_block = zip(self.roster.blocks, q_values, observations.masks, strict=True)
        return [greedy_actions(block.action, values, mask) for block, values, mask in by_block]

    def values(self, observations: Observations, actions: list[th.Tensor], training: bool = False) -> th.Tensor:
        """Each agent's own value of its action or, with a mixer, its team's value of their actions."""
        q_values, features = self.actor.run(observations, training)
        chosen = chosen_values(q_values, actions)
        return chosen if self.mixer is None else self.mixer(chosen, features, observations)


def chosen_values(q_values: list[th.Tensor], actions: list[th.Tensor]) -> th.Tensor:
    """``[agents, batch]``, from each block's values of all options and its one-hot actions."""
    return join([(values * one_hot).sum(1) for values, one_hot in zip(q_values, actions, strict=True)])


class CnnPolicy(MlpPolicy):
    images = "required"


class MultiInputPolicy(MlpPolicy):
    images = "cnn"


class EntityPolicy(WithEntities, MlpPolicy):
    pass


class MlpLstmPolicy(WithLstm, MlpPolicy):
    pass


class CnnLstmPolicy(MlpLstmPolicy):
    images = "required"


class MultiInputLstmPolicy(MlpLstmPolicy):
    pass


class EntityLstmPolicy(WithEntitiesAndLstm, MlpPolicy):
    pass


POLICIES: dict[str, type] = {
    "MlpPolicy": MlpPolicy,
    "CnnPolicy": CnnPolicy,
    "MultiInputPolicy": MultiInputPolicy,
    "EntityPolicy": EntityPolicy,
    "MlpLstmPolicy": MlpLstmPolicy,
    "CnnLstmPolicy": CnnLstmPolicy,
    "MultiInputLstmPolicy": MultiInputLstmPolicy,
    "EntityLstmPolicy": EntityLstmPolicy,
}


class QmixMlpPolicy(MlpPolicy):
    """Q-networks whose values a learned mixer joins.

    :param mixer_width: The width of the mixer's hidden layer. Its hypernetwork is twice as wide.
    """

    def __init__(self, roster: Roster, sharing: Sharing, *, mixer_width: int = 32, **kwargs: Any) -> None:
        super().__init__(roster, sharing, **kwargs)
        self.mixer_width = check_count("mixer_width", mixer_width)
        # The hypernetwork's last layer gives a weight for each agent, a bias and a second weight to each unit.
        check_weights_fit(2 * self.mixer_width**2 * (len(roster) + 2), "The mixer", "Lower mixer_width.")


class QmixCnnPolicy(QmixMlpPolicy):
    images = "required"


class QmixMultiInputPolicy(QmixMlpPolicy):
    images = "cnn"


class QmixEntityPolicy(WithEntities, QmixMlpPolicy):
    pass


class QmixMlpLstmPolicy(WithLstm, QmixMlpPolicy):
    pass


class QmixCnnLstmPolicy(QmixMlpLstmPolicy):
    images = "required"


class QmixMultiInputLstmPolicy(QmixMlpLstmPolicy):
    pass


class QmixEntityLstmPolicy(WithEntitiesAndLstm, QmixMlpPolicy):
    pass


QMIX_POLICIES: dict[str, type] = {
    "MlpPolicy": QmixMlpPolicy,
    "CnnPolicy": QmixCnnPolicy,
    "MultiInputPolicy": QmixMultiInputPolicy,
    "EntityPolicy": QmixEntityPolicy,
    "MlpLstmPolicy": QmixMlpLstmPolicy,
    "CnnLstmPolicy": QmixCnnLstmPolicy,
    "MultiInputLstmPolicy": QmixMultiInputLstmPolicy,
    "EntityLstmPolicy": QmixEntityLstmPolicy,
}
