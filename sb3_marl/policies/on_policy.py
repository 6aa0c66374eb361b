"""The policy of on-policy algorithms: stochastic actors, and critics of the state's value."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_marl.networks.actors import Head
from sb3_marl.networks.critics import ConcatCritics
from sb3_marl.networks.distributions import Distribution, distributions_of
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.pooled_critics import PooledCritics
from sb3_marl.networks.stacks import FrontEnd, join
from sb3_marl.policies.base import Sharing, TeamPolicy, joined_actions
from sb3_marl.policies.inputs import Query
from sb3_marl.spaces.groups import group_numbers
from sb3_marl.spaces.roster import PRESENT, Team, TeamObservation
from sb3_marl.spaces.tensors import Memory, Observations, action_tensors
from sb3_marl.utils.threads import threads_for
from sb3_marl.utils.validation import check_flag, check_number


class Decision(NamedTuple):
    """What the policy chose and expected at one step."""

    #: ``[batch, joint action]``, scaled to [-1, 1] but not clipped.
    actions: np.ndarray
    #: ``[batch, agents]``. The values are in the env's reward units.
    values: np.ndarray
    log_probs: np.ndarray
    #: The next state of the actors' and of the critics' LSTMs.
    state: tuple[np.ndarray, ...]


class Assessment(NamedTuple):
    """What the policy now makes of stored steps. All three are ``[agents, batch]``."""

    log_probs: th.Tensor
    entropy: th.Tensor
    #: In the critics' units.
    values: th.Tensor


class StochasticPolicy(TeamPolicy):
    """Stochastic actors and state-value critics.

    :param log_std_init: the first log standard deviation of continuous actions, while they are scaled to [-1, 1].
    :param state_dependent_std: the log standard deviation is an output of the actor, and not a parameter.
    :param pooled_critic: critics average embeddings of the agents in their scope, and do not concatenate them.
    :param share_features_extractor: critics read the actors' features, and train them too.
    :param normalize_values: critics predict returns that are standardised with running statistics.
    """

    #: Holds one ``Critics``.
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
        self.pooled_critic = pooled_critic
        self.share_features_extractor = share_features_extractor
        self.normalize_values = normalize_values
        self.concatenates_agents = not pooled_critic

    def head(self) -> Head:
        return self._head

    def make_critics(self) -> nn.ModuleList:
        """New state-value critics, to be assigned to ``policy.critic``."""
        if self.share_features_extractor:
            front_end = FrontEnd(borrowed=self.actor.feature_widths())
        else:
            front_end = self.front_end("critic")
        kind = PooledCritics if self.pooled_critic else ConcatCritics
        groups = self.sharing.critics
        views = self.sharing.views
        critics = kind(self.team, groups, views, self.critic_widths, front_end, self._style, with_actions=False)
        return nn.ModuleList([critics])

    def build_value_moments(self) -> None:
        groups = group_numbers(self.sharing.critics)
        self.value_moments = Moments(groups, np.ones(1, bool)) if self.normalize_values else None

    def start_training(self) -> None:
        super().start_training()
        #: The size of the actors' and of the critics' LSTM state.
        self.memory_sizes: tuple[int, int] = self.memory_size, self.critic[0].memory_size

    def act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        distributions = distributions_of(self.team, self.actor(observations), observations)
        return [distribution.packed(sample, generator) for distribution in distributions]

    def assess(
        self, observations: Observations, actions: list[th.Tensor], lstm_inputs: Sequence[Sequence[th.Tensor]]
    ) -> Assessment:
        """A training pass of the actors and the critics over the parts of a minibatch."""
        memories = [Memory(*inputs) for inputs in lstm_inputs]
        distributions, values = self._run(observations, memories, training=True)
        log_probs = _log_probs(distributions, actions)
        return Assessment(log_probs, join([distribution.entropy() for distribution in distributions]), values)

    @th.inference_mode()
    def decide(
        self, observation: TeamObservation, state: Any, starts: Any, sample: bool, generator: th.Generator | None = None
    ) -> Decision:
        memories = []
        if any(self.memory_sizes):
            n_envs = len(observation[PRESENT])
            memories = [self.recall(state, starts, n_envs, size, part) for part, size in enumerate(self.memory_sizes)]
        distributions, values = self._run(self.normalized(self.tensors(observation)), memories, training=False)
        actions = joined_actions([distribution.packed(sample, generator) for distribution in distributions])
        log_probs = _log_probs(distributions, action_tensors(self.team, actions, self._device))
        next_state = tuple(memory.next_state() for memory in memories) or state
        return Decision(actions, self.to_reward_units(values).cpu().numpy().T, log_probs.cpu().numpy().T, next_state)

    def predict_with_values(
        self,
        observation: Any,
        state: Any,
        episode_start: np.ndarray | None,
        deterministic: bool,
        action_masks: Any,
        global_state: np.ndarray | None,
    ) -> tuple[Any, Any, Any, Any]:
        self.require_critics()
        query = Query(self.team, observation, action_masks)
        if not query.agents:
            return {}, {}, {}, state
        self.warn_of_missing_masks(query.agents, observation, action_masks)
        if self.sharing.uses_state:
            query.add_state(global_state)
        with threads_for(self.training_cost * len(query.observation[PRESENT])):
            decision = self.decide(query.observation, state, episode_start, sample=not deterministic)
        actions = query.actions(self.unscale_action(decision.actions))
        return actions, query.numbers(decision.values.T), query.numbers(decision.log_probs.T), decision.state

    def to_critic_units(self, returns: th.Tensor) -> th.Tensor:
        moments = self.value_moments
        return returns if moments is None else (returns - moments.shift[:, 0]) * moments.scale[:, 0]

    def _run(
        self, observations: Observations, memories: list[Memory], training: bool
    ) -> tuple[list[Distribution], th.Tensor]:
        """Each block's distribution of actions, and ``[agents, batch]`` values in the critics' units.

        :param memories: the actors' and the critics', or none if neither has an LSTM.
        """
        for_actors = for_critics = observations
        if memories:
            for_actors = observations._replace(memory=memories[0])
            for_critics = observations._replace(memory=memories[1])
        if self.share_features_extractor:
            outputs, features = self.actor.run(for_actors, training)
            for_critics = for_critics._replace(vectors=features, images=[{}] * len(features))
        else:
            outputs = self.actor(for_actors, training)
        return distributions_of(self.team, outputs, observations), self.critic[0](for_critics, [], training)


def _log_probs(distributions: list[Distribution], actions: list[th.Tensor]) -> th.Tensor:
    return join([distribution.log_prob(action) for distribution, action in zip(distributions, actions, strict=True)])
