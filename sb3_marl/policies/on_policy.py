"""The policy of on-policy algorithms: stochastic actors, and critics of the state's value."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_marl.backends.arrays import networks as array_networks
from sb3_marl.backends.arrays.heads import ArrayOutputs
from sb3_marl.backends.arrays.policy import ArrayValues, is_watched, joined_actions
from sb3_marl.backends.threads import threads_for
from sb3_marl.networks.critics import ConcatCritics, Critics
from sb3_marl.networks.custom import module_spec
from sb3_marl.networks.distributions import Distribution, distributions_of
from sb3_marl.networks.heads import Head
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.pooled_critics import PooledCritics
from sb3_marl.networks.stacks import EncoderFactory, join
from sb3_marl.policies.base import MultiAgentPolicy, Sharing
from sb3_marl.policies.inputs import PredictInput
from sb3_marl.spaces.groups import group_numbers
from sb3_marl.spaces.roster import ACTING, JointObservation, Roster
from sb3_marl.spaces.tensors import Memory, Observations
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
    """What the policy now makes of stored steps. The tensors are ``[agents, batch]``."""

    log_probs: th.Tensor
    entropy: th.Tensor
    #: In the critics' units.
    values: th.Tensor
    #: One for each block.
    distributions: list[Distribution]


class StochasticPolicy(MultiAgentPolicy):
    """Stochastic actors and state-value critics.

    :param log_std_init: The first log standard deviation of continuous actions, while they are scaled to [-1, 1].
    :param state_dependent_std: The log standard deviation is an output of the actor, and not a parameter.
    :param pooled_critic: Critics average embeddings of the agents in their scope, and do not concatenate them. Their
        cost then grows linearly with the number of agents.
    :param share_features_extractor: Critics read the actors' features, and train them too.
    :param normalize_values: Critics predict returns that are standardised with running statistics.
    :param critic_class: A torch module of your own, in place of the critics' hidden and output layers. Each group gets
        one, built as ``critic_class(n_inputs, 1, **critic_kwargs)``.
    :param critic_kwargs: Further arguments of ``critic_class``.
    """

    #: Holds one ``Critics``.
    critic: Any
    actor_target: Any
    n_critics = 1
    #: As in SB3. Once a task is solved the gradients vanish, and with 1e-8 Adam would scale them up to full steps.
    _adam_eps = 1e-5

    def __init__(
        self,
        roster: Roster,
        sharing: Sharing,
        *,
        log_std_init: float = -0.5,
        state_dependent_std: bool = False,
        pooled_critic: bool = False,
        share_features_extractor: bool = False,
        normalize_values: bool = True,
        critic_class: type[nn.Module] | None = None,
        critic_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        check_flag("state_dependent_std", state_dependent_std)
        check_flag("pooled_critic", pooled_critic)
        check_flag("share_features_extractor", share_features_extractor)
        check_flag("normalize_values", normalize_values)
        self._custom_critic = module_spec("critic", critic_class, critic_kwargs)
        if self._custom_critic and pooled_critic:
            raise ValueError("pooled_critic shapes the built-in critic. With critic_class, drop it.")
        self._head = Head(check_number("log_std_init", log_std_init, -math.inf), state_dependent_std, small=True)
        super().__init__(roster, sharing, **kwargs)
        self._squash_output = False
        self.pooled_critic = pooled_critic
        self.share_features_extractor = share_features_extractor
        self.normalize_values = normalize_values
        self.concatenates_agents = not (pooled_critic or self._custom_critic)

    def head(self) -> Head:
        return self._head

    def make_critics(self) -> nn.ModuleList:
        """New state-value critics, to be assigned to ``policy.critic``."""
        if self.share_features_extractor:
            encoder_factory = EncoderFactory(borrowed=self.actor.feature_widths())
        else:
            encoder_factory = self.encoder_factory("critic")
        groups = self.sharing.critics
        scopes = self.sharing.scopes
        critics: Critics
        if self.pooled_critic:
            widths = self.critic_widths
            critics = PooledCritics(
                self.roster, groups, scopes, widths, encoder_factory, self._style, with_actions=False
            )
        else:
            hidden = self._custom_critic or self.critic_widths
            critics = ConcatCritics(
                self.roster, groups, scopes, hidden, encoder_factory, self._style, with_actions=False
            )
        return nn.ModuleList([critics])

    def build_value_moments(self) -> None:
        groups = group_numbers(self.sharing.critics)
        self.value_moments = Moments(groups, np.ones(1, bool)) if self.normalize_values else None

    def start_training(self) -> None:
        super().start_training()
        #: The size of the actors' and of the critics' LSTM state.
        self.rnn_sizes: tuple[int, int] = self.rnn_size, self.critic[0].rnn_size
        self._array_values = ArrayValues(self) if array_networks.ArrayCritics.can_run(self.critic[0]) else None

    def _act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        distributions = distributions_of(self.roster, self.actor(observations), observations)
        return [distribution.packed(sample, generator) for distribution in distributions]

    def act_on_arrays(self, outputs: ArrayOutputs, sample: bool, generator: th.Generator | None) -> np.ndarray:
        return outputs.packed(sample, generator, squash=False)

    def assess(
        self, observations: Observations, actions: list[th.Tensor], lstm_inputs: Sequence[Sequence[th.Tensor]]
    ) -> Assessment:
        """A training pass of the actors and the critics over the parts of a minibatch.

        :return: the actions' log-probabilities, the entropy and the values, each ``[agents, batch]``, and a fourth
            entry that is internal.
        """
        memories = [Memory(*inputs) for inputs in lstm_inputs]
        distributions, values = self._run(observations, memories, training=True)
        log_probs = _log_probs(distributions, actions)
        entropy = join([distribution.entropy() for distribution in distributions])
        return Assessment(log_probs, entropy, values, distributions)

    def act(self, observation, rnn_state, *, sample, generator=None, with_critics=False):
        if not with_critics:
            return super().act(observation, rnn_state, sample=sample, generator=generator)
        decision = self.decide(observation, rnn_state, None, sample, generator)
        return decision.actions, {"values": decision.values, "log_probs": decision.log_probs}, decision.state

    def decide(
        self,
        observation: JointObservation,
        state: Any,
        starts: Any,
        sample: bool,
        generator: th.Generator | None = None,
    ) -> Decision:
        arrays = self.array_policy(observation)
        if arrays is None or any(self.rnn_sizes):
            return self._decide_in_torch(observation, state, starts, sample, generator)
        vectors = arrays.vectors(observation)
        outputs = arrays.outputs(observation, vectors)
        actions = [self.act_on_arrays(part, sample, generator) for part in outputs]
        log_probs = array_networks.join([part.log_prob(action) for part, action in zip(outputs, actions, strict=True)])
        if self._array_values is None or is_watched(self._array_values.critics):
            values = self._values_in_torch(observation)
        else:
            values = self._array_values(observation, vectors)
        return Decision(joined_actions(actions), values.T, log_probs.T, state)

    @th.inference_mode()
    def _values_in_torch(self, observation: JointObservation) -> np.ndarray:
        return self.to_reward_units(self.critic[0](self.normalized(self.tensors(observation)), [])).numpy()

    @th.inference_mode()
    def _decide_in_torch(
        self, observation: JointObservation, state: Any, starts: Any, sample: bool, generator: th.Generator | None
    ) -> Decision:
        memories = []
        if any(self.rnn_sizes):
            n_envs = len(observation[ACTING])
            memories = [self.recall(state, starts, n_envs, size, part) for part, size in enumerate(self.rnn_sizes)]
        table = self.decision_table(self.tensors(observation), memories, sample, generator)
        return self.decision_from(table, tuple(memory.next_state() for memory in memories) or state)

    def decision_table(
        self, observations: Observations, memories: list[Memory], sample: bool, generator: th.Generator | None
    ) -> th.Tensor:
        """For raw observations, a row each: the joint action, the values and the log-probabilities.

        In one tensor, they take one transfer from a device.
        """
        distributions, values = self._run(self.normalized(observations), memories, training=False)
        actions = [part.packed(sample, generator) for part in distributions]
        one_hot = [part.with_one_hot_choices(action) for part, action in zip(distributions, actions, strict=True)]
        rows = [action.flatten(0, 1) for action in actions]
        return th.cat([*rows, self.to_reward_units(values), _log_probs(distributions, one_hot)]).T

    def decision_from(self, table: th.Tensor, state: Any) -> Decision:
        columns = table.cpu().numpy()
        n_agents = len(self.roster)
        actions = np.ascontiguousarray(columns[:, : -2 * n_agents])
        return Decision(actions, columns[:, -2 * n_agents : -n_agents], columns[:, -n_agents:], state)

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
        inputs = PredictInput(self.roster, observation, action_masks)
        if not inputs.agents:
            return {}, {}, {}, state
        inputs.require_masks(self.masked_agents)
        if self.rnn_size:
            self._forgotten_state.check(inputs.agents[0], state, episode_start)
        if self.sharing.uses_state:
            inputs.add_state(global_state)
        with threads_for(self.training_cost * len(inputs.observation[ACTING])):
            decision = self.decide(inputs.observation, state, episode_start, sample=not deterministic)
        actions = inputs.actions(self.unscale_action(decision.actions))
        return actions, inputs.numbers(decision.values.T), inputs.numbers(decision.log_probs.T), decision.state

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
        return distributions_of(self.roster, outputs, observations), self.critic[0](for_critics, [], training)


def _log_probs(distributions: list[Distribution], actions: list[th.Tensor]) -> th.Tensor:
    return join([distribution.log_prob(action) for distribution, action in zip(distributions, actions, strict=True)])
