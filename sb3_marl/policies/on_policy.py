"""The policies of on-policy algorithms, which give the value of each step as they act."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_marl.backends.acting.backend import KernelActing
from sb3_marl.backends.rollouts import Acted, Choice, Request, RnnState
from sb3_marl.messages.channel import MESSAGE_DRAWS, draws_of
from sb3_marl.networks.critics import Critics
from sb3_marl.networks.heads import Distribution, GaussianHead, Head, QHead, distributions_of
from sb3_marl.networks.layers import join
from sb3_marl.networks.losses import chosen_values
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.stacks import Encoded, EncoderFactory
from sb3_marl.policies.base import ActorPass, MultiAgentPolicy
from sb3_marl.policies.options import CRITIC_CLASS, CRITIC_KWARGS, POOLED_CRITIC
from sb3_marl.spaces.groups import group_numbers
from sb3_marl.spaces.roster import JointObservation
from sb3_marl.spaces.tensors import Observations, RnnSequence
from sb3_marl.utils.settings import flag, number, setting

#: A minibatch's ``lstm_inputs``: for the actors and for the critics, the first RNN state and the episode starts.
LstmInputs = Sequence[Sequence[th.Tensor]]
#: Their places there, and in the RNN state.
ACTORS, CRITICS = 0, 1


class Assessment(NamedTuple):
    """What the policy now makes of stored steps. The tensors are ``[agents, batch]``."""

    log_probs: th.Tensor
    entropy: th.Tensor
    #: In the critics' units.
    values: th.Tensor
    #: One for each block.
    distributions: list[Distribution]


def with_sequence(observations: Observations, lstm_inputs: LstmInputs, part: int) -> Observations:
    """A minibatch's observations as the ``ACTORS`` or the ``CRITICS`` read them."""
    if not lstm_inputs:
        return observations
    state, starts = lstm_inputs[part]
    return observations._replace(sequence=RnnSequence(state, starts))


class RolloutPolicy(MultiAgentPolicy):
    """Its extras are each agent's value, in the env's reward units, and the log probability of its action.

    In training, its RNN state is two arrays: the actors' and the critics'. Either may have a width of 0.
    """

    normalize_values: bool = setting(
        True, "Critics predict returns that are standardised with running statistics.", flag
    )

    extras = ("values", "log_probs")
    #: As in SB3. Once a task is solved the gradients vanish, and with 1e-8 Adam would scale them up to full steps.
    _adam_eps = 1e-5

    def state_values(self, actors: ActorPass, rnn_state: th.Tensor | None) -> tuple[th.Tensor, th.Tensor | None]:
        """``[agents, batch]`` values of a step in the critics' units, and the next state of the critics' LSTMs."""
        raise NotImplementedError

    def run_critics(self, actors: ActorPass, rnn_state: tuple[th.Tensor, ...], request: Request) -> Choice:
        values, critic_state = self.state_values(actors, rnn_state[CRITICS] if rnn_state else None)
        by_block = zip(self.roster.blocks, actors.outputs, actors.observations.masks, actors.actions, strict=True)
        log_probs = [
            self.action_head.log_prob(block.action, outputs, mask, actions, request.exploration)
            for block, outputs, mask, actions in by_block
        ]
        states = zip(rnn_state, (actors.next_state, critic_state), strict=False)
        next_state = tuple(before if after is None else after for before, after in states)
        extras = {"values": self.to_reward_units(values), "log_probs": join(log_probs)}
        if self.message_loss:
            extras[MESSAGE_DRAWS] = draws_of(actors.observations)
        return Choice(actors.actions, extras, next_state)

    def sample_without_values(self, observation: JointObservation, generator: th.Generator) -> Acted | None:
        """A training step of ``act`` without the extra ``"values"``, or None if those cannot wait for ``values_of``."""
        kernel = self._kernel_acting()
        request = Request(sample=True, generator=generator, with_critics=True, with_values=False)
        return None if kernel is None else kernel.act(self, observation, (), request)

    def values_of(self, observation: JointObservation, rnn_state: RnnState = ()) -> dict[str, np.ndarray]:
        """The extras that do not depend on an action: ``"values"``, and any that a subclass adds."""
        kernel = self._kernel_acting()
        values = None if kernel is None or rnn_state else kernel.values(self, observation)
        if values is None:
            return self.act(observation, rnn_state, sample=False, with_critics=True)[1]
        return {"values": values}

    def _kernel_acting(self) -> KernelActing | None:
        """The first backend, unless calling it would pass over a subclass's own ``act``."""
        backend = self.backends[0]
        is_own_act = getattr(self.act, "__func__", None) is MultiAgentPolicy.act
        return backend if type(backend) is KernelActing and is_own_act else None

    def build_value_moments(self) -> None:
        groups = group_numbers(self.sharing.critics)
        self.value_moments = Moments(groups, np.ones(1, bool)) if self.normalize_values else None

    def start_training(self) -> None:
        super().start_training()
        critics = self.acting_critics
        self.rnn_sizes = self.rnn_size, 0 if critics is None else critics.rnn_size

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
        inputs = self.read(observation, action_masks)
        if not inputs.agents:
            return {}, {}, {}, state
        if self.rnn_size:
            self.forgotten_state.check(inputs.agents[0], state, episode_start)
        if self.uses_state:
            inputs.add_state(global_state)
        rnn_state = inputs.rnn_state(state, episode_start, self.rnn_sizes) if any(self.rnn_sizes) else ()
        scaled, extras, rnn_state = self.act(inputs.observation, rnn_state, sample=not deterministic, with_critics=True)
        actions = inputs.actions(self.unscale_action(scaled))
        return actions, inputs.numbers(extras["values"].T), inputs.numbers(extras["log_probs"].T), rnn_state or state


class StochasticPolicy(RolloutPolicy):
    """Stochastic actors and state-value critics."""

    log_std_init: float = setting(
        -0.5,
        "The first log standard deviation of continuous actions, while they are scaled to [-1, 1].",
        number(-math.inf),
    )
    state_dependent_std: bool = setting(
        False, "The log standard deviation is an output of the actor, and not a parameter.", flag
    )
    pooled_critic: bool = POOLED_CRITIC
    share_features_extractor: bool = setting(False, "Critics read the actors' features, and train them too.", flag)
    critic_class: type[nn.Module] | None = CRITIC_CLASS
    critic_kwargs: dict[str, Any] | None = CRITIC_KWARGS

    #: Holds one ``Critics``.
    critic: Any
    actor_target: Any
    n_critics = 1

    def make_head(self) -> Head:
        return GaussianHead(squash=False, log_std_init=self.log_std_init, state_dependent_std=self.state_dependent_std)

    def make_critics(self) -> nn.ModuleList:
        """New state-value critics, to be assigned to ``policy.critic``."""
        if self.share_features_extractor:
            factory = EncoderFactory(borrowed=self.actor.feature_widths())
        else:
            factory = self.encoder_factory("critic")
        return nn.ModuleList([self._make_critic(self.sharing.scopes, factory, with_actions=False)])

    @property
    def acting_critics(self) -> Critics | None:
        return next(iter(self.critic)) if self.can_train else None

    def assess(self, observations: Observations, actions: list[th.Tensor], lstm_inputs: LstmInputs) -> Assessment:
        """A training pass of the actors and the critics over the parts of a minibatch.

        :return: the actions' log-probabilities, the entropy and the values, each ``[agents, batch]``, and a fourth
            entry that is internal.
        """
        for_actors = with_sequence(observations, lstm_inputs, ACTORS)
        encoded = self.actor.encode(for_actors, training=True)
        distributions = distributions_of(self.roster, self.actor(for_actors, True, encoded), observations)
        for_critics = with_sequence(observations, lstm_inputs, CRITICS)
        if self.share_features_extractor:
            for_critics = self._with_actors_features(for_critics, encoded)
        values = self.critic[0](for_critics, [], True)
        log_probs = join([part.log_prob(action) for part, action in zip(distributions, actions, strict=True)])
        return Assessment(log_probs, join([part.entropy() for part in distributions]), values, distributions)

    def state_values(self, actors: ActorPass, rnn_state: th.Tensor | None) -> tuple[th.Tensor, th.Tensor | None]:
        critics = self.critic[0]
        observations = actors.observations
        if rnn_state is not None:
            observations = observations._replace(sequence=RnnSequence(rnn_state))
        if self.share_features_extractor:
            observations = self._with_actors_features(observations, actors.encoded)
        encoded = critics.encode(observations)
        next_state = critics.next_state(encoded, observations) if critics.rnn_size else None
        return critics(observations, [], False, encoded), next_state

    def _with_actors_features(self, observations: Observations, encoded: list[Encoded]) -> Observations:
        features = self.actor.features(encoded, observations)
        return observations._replace(vectors=features, images=[{}] * len(features))


class QPolicy(RolloutPolicy):
    """Each agent's actor is a Q-network of discrete actions, and there are no critics.

    The value of a step is that of its best allowed action. A MultiDiscrete action has the sum of its parts' values.
    """

    def make_head(self) -> Head:
        return QHead()

    def values(self, observations: Observations, actions: list[th.Tensor], lstm_inputs: LstmInputs) -> th.Tensor:
        """A training pass over the parts of a minibatch: ``[agents, batch]`` values, in the units of its returns."""
        return chosen_values(self.actor(with_sequence(observations, lstm_inputs, ACTORS), training=True), actions)

    def state_values(self, actors: ActorPass, rnn_state: th.Tensor | None) -> tuple[th.Tensor, None]:
        by_block = zip(self.roster.blocks, actors.outputs, actors.observations.masks, strict=True)
        return join([QHead.greedy_values(block.action, q, mask, q) for block, q, mask in by_block]), None
