"""The networks of MAPPO."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_marl.agents import PRESENT, Team, TeamObservation
from sb3_marl.base.front_ends import aliases_of
from sb3_marl.base.policy import Sharing, TeamPolicy, joined_actions
from sb3_marl.batches import Memory, Observations, action_tensors
from sb3_marl.checks import check_flag, check_number
from sb3_marl.groups import group_numbers
from sb3_marl.networks.actors import Head
from sb3_marl.networks.critics import ConcatCritics
from sb3_marl.networks.distributions import Distribution, distributions_of
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.pooled_critics import PooledCritics
from sb3_marl.networks.stacks import FrontEnd, join


class Decision(NamedTuple):
    #: ``[batch, joint action]``, scaled to [-1, 1] but not clipped
    actions: np.ndarray
    #: ``[batch, agents]``; the values are in the env's reward units
    values: np.ndarray
    log_probs: np.ndarray
    #: The next state of the actors' and of the critics' LSTMs
    state: tuple[np.ndarray, ...]


class MlpPolicy(TeamPolicy):
    """Stochastic actors and state-value critics.

    :param log_std_init: the first log standard deviation of continuous actions, while they are scaled to [-1, 1].
    :param state_dependent_std: that is an output of the actor, and not a parameter.
    :param pooled_critic: critics average embeddings of the agents in their scope, and do not concatenate them.
    :param share_features_extractor: critics read the actors' features, and train them too.
    :param normalize_values: critics predict returns that are standardised with running statistics.
    """

    critic: Any

    def __init__(
        self,
        team: Team,
        sharing: Sharing,
        *,
        log_std_init: float = -0.5,
        state_dependent_std: bool = False,
        pooled_critic: bool = False,
        share_features_extractor: bool = False,
        normalize_values: bool = True,
        **kwargs: Any,
    ) -> None:
        check_flag("state_dependent_std", state_dependent_std)
        check_flag("pooled_critic", pooled_critic)
        check_flag("share_features_extractor", share_features_extractor)
        check_flag("normalize_values", normalize_values)
        self._head = Head(check_number("log_std_init", log_std_init, -math.inf), state_dependent_std, small=True)
        super().__init__(team, sharing, **kwargs)
        self._squash_output = False
        self.pooled_critic, self.share_features_extractor = pooled_critic, share_features_extractor
        self.normalize_values = normalize_values
        self.concatenates_agents = not pooled_critic

    def head(self) -> Head:
        return self._head

    def build_for_training(self) -> None:
        shared, sharing = self.share_features_extractor, self.sharing
        front_end = FrontEnd(borrowed=self.actor.feature_widths()) if shared else self.front_end("critic")
        parts = self.team, sharing.critics, sharing.views, self.critic_widths, front_end, self._style
        kind = PooledCritics if self.pooled_critic else ConcatCritics
        self.critic = nn.ModuleList([kind(*parts, with_actions=False)])
        self.memory_sizes: tuple[int, int] = self.memory_size, self.critic[0].memory_size
        self.value_moments = (
            Moments(group_numbers(sharing.critics), np.ones(1, bool)) if self.normalize_values else None
        )
        self.to(self._device)
        self.optimizer = self.make_optimizer(self)
        self.can_train = True

    def act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        choices = distributions_of(self.team, self.actor.forward(observations), observations)
        return [choice.packed(sample, generator) for choice in choices]

    def assess(
        self, observations: Observations, memories: list[Memory], training: bool = False
    ) -> tuple[list[Distribution], th.Tensor]:
        """Each block's choice, and ``[agents, batch]`` values in the critics' units, from normalised tensors.

        :param memories: the actors' and the critics', or none if neither has an LSTM.
        """
        for_actors, for_critics = [observations._replace(memory=memory) for memory in memories] or [observations] * 2
        outputs, features = self.actor.run(for_actors, training)
        if self.share_features_extractor:
            for_critics = for_critics._replace(vectors=features, images=[{}] * len(features))
        return distributions_of(self.team, outputs, observations), self.critic[0].forward(for_critics, [], training)

    @th.inference_mode()
    def decide(
        self, observation: TeamObservation, state: Any, starts: Any, sample: bool, generator: th.Generator | None = None
    ) -> Decision:
        n_copies, sizes = len(observation[PRESENT]), self.memory_sizes
        memories = [self.recall(state, starts, n_copies, size, part) for part, size in enumerate(sizes) if any(sizes)]
        choices, values = self.assess(self.normalized(self.tensors(observation)), memories)
        actions = joined_actions([choice.packed(sample, generator) for choice in choices])
        log_probs = log_probs_of(choices, action_tensors(self.team, actions, self._device))
        state = tuple(memory.next_state() for memory in memories) or state
        return Decision(actions, self.to_reward_units(values).cpu().numpy().T, log_probs.cpu().numpy().T, state)

    def to_critic_units(self, returns: th.Tensor) -> th.Tensor:
        moments = self.value_moments
        return returns if moments is None else (returns - moments.shift[:, 0]) * moments.scale[:, 0]

    def to_reward_units(self, values: th.Tensor) -> th.Tensor:
        moments = self.value_moments
        return values if moments is None else moments.unnormalized(values)


def log_probs_of(choices: list[Distribution], actions: list[th.Tensor]) -> th.Tensor:
    return join([choice.log_prob(action) for choice, action in zip(choices, actions, strict=True)])


POLICIES = aliases_of(MlpPolicy, recurrent=True)
