"""The policies of off-policy algorithms, which learn the values of actions."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from torch import nn

from sb3_marl.backends.rollouts import Choice, Request, RnnState
from sb3_marl.backends.threads import threads_for
from sb3_marl.buffers.batches import Batch
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.critics import Critics
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.stacks import AgentNetworks
from sb3_marl.policies.base import ActorPass, MultiAgentPolicy
from sb3_marl.policies.inputs import PredictInput, by_agent
from sb3_marl.policies.options import CRITIC_CLASS, CRITIC_KWARGS, POOLED_CRITIC
from sb3_marl.spaces.groups import CriticScope, Group, Sharing, group_numbers
from sb3_marl.spaces.roster import ACTING, JointObservation, Roster, agent_context
from sb3_marl.spaces.tensors import Observations, RnnSequence, action_tensors, batch_last
from sb3_marl.utils.settings import count, flag, setting

#: From normalised observations and actions to ``[agents, batch]`` in the critics' units.
ValueFunction = Callable[[Observations, list[th.Tensor]], th.Tensor]
#: Keeps a ratio finite where the actors reproduce the logs.
_TINY = 1e-4
#: Advantages below this share of the TD errors may well be errors too, and are not scaled up.
_ERROR_SHARE = 1 / 3
_Networks = TypeVar("_Networks", bound=AgentNetworks)


class ValuePolicy(MultiAgentPolicy):
    """A policy that learns the values of actions, in normalised units of reward.

    In training, its RNN state is one array, with the states of all networks end to end in the order of their building.
    A target network starts from the state of its online network.
    """

    batch_norm: bool = setting(
        False, "Puts BatchNorm after each hidden layer. Acting and targets use its running statistics.", flag
    )
    normalize_rewards: bool = setting(
        True, "Learns values for rewards that are divided by their running root mean square.", flag
    )

    #: Whether targets choose an action at the next observation, and so must obey its mask.
    targets_choose_actions: ClassVar[bool] = True

    reward_moments: Moments | None
    #: The networks with LSTMs, from the actors on.
    _recurrent: tuple[AgentNetworks, ...] = ()

    @abstractmethod
    def values(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        """Each agent's value of the joint action: ``[agents, batch]``, in the critics' units."""

    def cloning_term(self, batch: Batch, critic_metrics: Mapping[str, th.Tensor]) -> th.Tensor:
        """``[agents, batch]``: what keeps the actors near a batch's logged actions, in the units of their own loss."""
        return self.cloning_losses(batch.observations, batch.actions)

    @property
    def value_moments(self) -> Moments | None:
        return self.reward_moments

    def make_actors(self) -> Actors:
        return self._with_rnn_state(super().make_actors())

    def _with_rnn_state(self, networks: _Networks) -> _Networks:
        """Give new networks the next part of the RNN state."""
        if networks.rnn_size:
            start = sum(self.rnn_sizes)
            for network in networks.networks:
                network.rnn_start = start
            self._recurrent += (networks,)
            self.rnn_sizes = (start + networks.rnn_size,)
        return networks

    def run_critics(self, actors: ActorPass, rnn_state: tuple[th.Tensor, ...], request: Request) -> Choice:
        """Show the step to the LSTMs that do not act, such as the critics', so that replay has their state."""
        if not rnn_state:
            return Choice(actors.actions, {}, ())
        states = [] if actors.next_state is None else [actors.next_state]
        for networks in self._recurrent[len(states) :]:
            states.append(networks.next_state(networks.encode(actors.observations), actors.observations))
        return Choice(actors.actions, {}, (th.cat(states, dim=1),))

    def build_reward_moments(self, equally_scaled: Sequence[Group]) -> None:
        """Add the rewards' running statistics, which the agents of each of these groups share."""
        groups = group_numbers(equally_scaled)
        self.reward_moments = Moments(groups, np.ones(1, bool), centred=False) if self.normalize_rewards else None

    def refresh_statistics(self) -> None:
        for statistics in (self.normalizer, self.reward_moments):
            if statistics is not None:
                statistics.refresh()

    @th.no_grad()
    def action_values(
        self,
        observation: JointObservation,
        actions: np.ndarray,
        rnn_state: RnnState,
        value_function: ValueFunction | None = None,
    ) -> np.ndarray:
        """``[envs, agents]`` values in the env's reward units, of joint actions that are scaled to [-1, 1].

        :param rnn_state: that of all networks, from before this observation.
        :param value_function: in place of ``values``.
        """
        observations = self.normalized(self.tensors(observation))
        if rnn_state:
            observations = observations._replace(sequence=RnnSequence(batch_last(rnn_state[0], self.device)))
        values = (value_function or self.values)(observations, action_tensors(self.roster, actions, self.device))
        return self.to_reward_units(values).cpu().numpy().T

    def ask_critics(
        self,
        value_function: ValueFunction,
        observations: Any,
        actions: Any,
        global_state: np.ndarray | None,
        state: Any = None,
        episode_start: Any = None,
    ) -> Any:
        """Answer a user's ``{agent: observation}`` and ``{agent: action}`` with values in the env's reward units.

        :return: the values or, with an LSTM, ``(values, next state)``.
        """
        self.require_critics()
        roster = self.roster
        inputs = PredictInput(roster, observations, must_act=False)
        chosen = by_agent(roster, actions, "actions")
        if not inputs.agents or set(inputs.agents) != set(chosen):
            raise ValueError(f"Got observations for {inputs.agents} and actions for {list(chosen)}. Pass both.")
        if self.uses_state:
            inputs.add_state(global_state)
        joint = np.zeros((len(inputs.observation[ACTING]), roster.action_size), np.float32)
        for agent, action in chosen.items():
            block, row = roster.locate(agent)
            with agent_context("action", agent):
                block.actions_in(joint)[:, row] = block.action.pack(action, inputs.batch)
        rnn_state = inputs.rnn_state(state, episode_start, self.rnn_sizes) if self.rnn_sizes else ()
        with threads_for(self.training_cost * len(joint)):
            values = self.action_values(inputs.observation, self.scale_action(joint), rnn_state, value_function)
        if not rnn_state:
            return inputs.numbers(values.T)
        _, _, next_state = self.act(inputs.observation, rnn_state, sample=False, with_critics=True)
        return inputs.numbers(values.T), next_state


class ActorCriticPolicy(ValuePolicy):
    """Actors, and critics of the joint action."""

    n_critics: int = setting(1, "The number of critics per agent. Targets use the smallest of their values.", count())
    pooled_critic: bool = POOLED_CRITIC
    late_actions: bool = setting(
        False, "The actions join a critic after its first hidden layer, as in the DDPG paper.", flag
    )
    critic_class: type[nn.Module] | None = CRITIC_CLASS
    critic_kwargs: dict[str, Any] | None = CRITIC_KWARGS

    #: ``nn.ModuleList``s of ``n_critics`` ``Critics`` each.
    critic: Any
    critic_target: Any

    def __init__(self, roster: Roster, sharing: Sharing, **given: Any) -> None:
        super().__init__(roster, sharing, **given)
        if self.late_actions and self.critic_class:
            raise ValueError("late_actions shapes the built-in critic. With critic_class, drop it.")
        if self.late_actions and len(self.critic_widths) < 2:
            raise ValueError("late_actions needs a critic with at least two hidden layers. Lengthen net_arch.")
        if self.late_actions and self.pooled_critic:
            raise ValueError("pooled_critic embeds each observation with its action, so it excludes late_actions.")

    def values(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        return self.critic[0](observations, actions)

    def cloning_term(self, batch: Batch, critic_metrics: Mapping[str, th.Tensor]) -> th.Tensor:
        """The cloning loss, as in TD3+BC (Fujimoto and Gu 2021, arXiv 2106.06860), scaled to a typical advantage.

        So actors move from the logs' mean action by a share of the logs' own noise, whatever the rewards' scale and
        offset.
        """
        observations = batch.observations
        outputs = self.actor(observations, training=True)
        losses = self.cloning_losses_of(outputs, observations, batch.actions)
        unit = self.advantage_unit(self.logged_advantages(batch, outputs), observations, critic_metrics)
        return losses * unit / (self.actor.group_means(losses.detach(), observations) + _TINY)

    @th.no_grad()
    def logged_advantages(self, batch: Batch, outputs: list[th.Tensor]) -> th.Tensor:
        """``[agents, batch]``: how much more each logged action is worth than the actor's likeliest one.

        The others' actions stay as they were logged, so an agent gets no credit for those.
        """
        observations = batch.observations
        own_actions = [
            self.action_head.for_critics(block.action, own[:, : block.action.width], mask)
            for block, own, mask in zip(self.roster.blocks, outputs, observations.masks, strict=True)
        ]
        critic = self.critic[0]
        return critic(observations, batch.actions) - critic.with_own_actions(observations, batch.actions, own_actions)

    @th.no_grad()
    def advantage_unit(
        self, advantages: th.Tensor, observations: Observations, critic_metrics: Mapping[str, th.Tensor]
    ) -> th.Tensor:
        """``[agents, 1]``: their root mean square, or more if that is small beside the critics' own errors."""
        mean_square = self.actor.group_means(advantages.square(), observations)
        if "q" in critic_metrics and "td_target" in critic_metrics:
            errors = _ERROR_SHARE * (critic_metrics["q"] - critic_metrics["td_target"])
            mean_square = mean_square.maximum(self.actor.group_means(errors.square(), observations))
        return mean_square.sqrt() + _TINY

    def make_critics(self) -> nn.ModuleList:
        """``n_critics`` new critics for each agent, to be assigned to ``policy.critic``."""
        return nn.ModuleList(self.make_critic(self.sharing.scopes) for _ in range(self.n_critics))

    def make_critic(self, scopes: Sequence[CriticScope]) -> Critics:
        """One new critic for each agent, which sees what that agent's entry of ``scopes`` says."""
        factory = self.encoder_factory("critic")
        return self._with_rnn_state(
            self._make_critic(scopes, factory, with_actions=True, late_actions=self.late_actions)
        )


class DeterministicPolicy(ActorCriticPolicy):
    """Deterministic actors: tanh for continuous values, and a softmax for each choice.

    The three methods that end in ``_actions`` turn an actor's outputs into actions for a critic: per block,
    ``[agents, width, batch]``. They differ only for choices.
    """

    act_with_target: bool = setting(False, "Acts with the target actors, in training and in `predict`.", flag)

    actor_target: Actors

    @property
    def acting_actor(self) -> Actors:
        return self.actor_target if self.act_with_target and self.can_train else self.actor

    def relaxed_actions(
        self, outputs: list[th.Tensor], observations: Observations, noise: th.Generator
    ) -> list[th.Tensor]:
        """Gumbel-softmax samples, which can be differentiated."""
        return self._for_critics(outputs, observations, sample=True, generator=noise, relaxed=True)

    def sampled_actions(
        self, outputs: list[th.Tensor], observations: Observations, noise: th.Generator
    ) -> list[th.Tensor]:
        """One-hot samples."""
        return self._for_critics(outputs, observations, sample=True, generator=noise)

    def greedy_actions(self, outputs: list[th.Tensor], observations: Observations) -> list[th.Tensor]:
        """The likeliest options, one-hot."""
        return self._for_critics(outputs, observations)

    def _for_critics(self, outputs: list[th.Tensor], observations: Observations, **how: Any) -> list[th.Tensor]:
        by_block = zip(self.roster.blocks, outputs, observations.masks, strict=True)
        return [self.action_head.for_critics(block.action, output, mask, **how) for block, output, mask in by_block]
