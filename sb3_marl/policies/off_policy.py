"""The policies of off-policy algorithms, which learn the values of actions."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch as th
from torch import nn

from sb3_marl.backends.threads import threads_for
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.critics import ConcatCritics, Critics
from sb3_marl.networks.custom import module_spec
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.pooled_critics import PooledCritics
from sb3_marl.networks.stacks import AgentNetworks
from sb3_marl.policies.base import MultiAgentPolicy, Sharing
from sb3_marl.policies.inputs import PredictInput, by_agent
from sb3_marl.spaces.groups import CriticScope, Group, group_numbers
from sb3_marl.spaces.roster import ACTING, JointObservation, Roster, agent_context
from sb3_marl.spaces.tensors import Memory, Observations, action_tensors, observation_tensors
from sb3_marl.utils.validation import check_count, check_flag

#: From normalised observations and actions to ``[agents, batch]`` in the critics' units.
ValueFunction = Callable[[Observations, list[th.Tensor]], th.Tensor]
_Networks = TypeVar("_Networks", bound=AgentNetworks)


class ValuePolicy(MultiAgentPolicy):
    """A policy that learns the values of actions, in normalised units of reward.

    :param batch_norm: Puts BatchNorm after each hidden layer. Acting and targets use its running statistics.
    :param normalize_rewards: Learns values for rewards that are divided by their running root mean square.
    """

    reward_moments: Moments | None

    def __init__(
        self,
        roster: Roster,
        sharing: Sharing,
        *,
        batch_norm: bool = False,
        normalize_rewards: bool = True,
        **kwargs: Any,
    ) -> None:
        check_flag("normalize_rewards", normalize_rewards)
        self._batch_norm = batch_norm
        self.normalize_rewards = normalize_rewards
        #: The networks with LSTMs, from the actors on. In training, their states lie end to end in one memory.
        self._recurrent: list[AgentNetworks] = []
        super().__init__(roster, sharing, **kwargs)

    @abstractmethod
    def values(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        """Each agent's value of the joint action: ``[agents, batch]``, in the critics' units."""

    @property
    def value_moments(self) -> Moments | None:
        return self.reward_moments

    @property
    def training_rnn_size(self) -> int:
        """The width of one agent's state in all networks' LSTMs. A target network starts from its online one's."""
        return sum(networks.rnn_size for networks in self._recurrent)

    @property
    def rnn_sizes(self) -> tuple[int, ...]:
        return (self.training_rnn_size,) if self.training_rnn_size else ()

    @th.no_grad()
    def action_values(
        self, observation: JointObservation, actions: np.ndarray, rnn_state: tuple[np.ndarray, ...]
    ) -> np.ndarray:
        memory = self.recall(rnn_state, None, len(actions), self.training_rnn_size) if rnn_state else None
        normalized = self.normalized(self.tensors(observation))._replace(memory=memory)
        values = self.values(normalized, action_tensors(self.roster, actions, self._device))
        return self.to_reward_units(values).cpu().numpy().T

    def make_actors(self) -> Actors:
        return self._with_place_in_memory(super().make_actors())

    @th.inference_mode()
    def advance_other_lstms(self, observation: JointObservation, memory: Memory) -> None:
        """Show a step to the LSTMs that acting does not run, such as the critics', so that replay has their state."""
        others = [networks for networks in self._recurrent if networks is not self.actor]
        if not others:
            return
        observations = self.normalized(observation_tensors(self.roster, observation, self._device, memory=memory))
        for networks in others:
            for network in networks.networks:
                network.features(observations)

    def _with_place_in_memory(self, networks: _Networks) -> _Networks:
        if networks.rnn_size:
            for network in networks.networks:
                network.memory_start = self.training_rnn_size
            self._recurrent.append(networks)
        return networks

    def build_reward_moments(self, equally_scaled: Sequence[Group]) -> None:
        """Add the rewards' running statistics, which the agents of each of these groups share."""
        groups = group_numbers(equally_scaled)
        self.reward_moments = Moments(groups, np.ones(1, bool), centred=False) if self.normalize_rewards else None

    def to_critic_units(self, rewards: th.Tensor) -> th.Tensor:
        return rewards if self.reward_moments is None else rewards * self.reward_moments.scale[:, 0]

    def refresh_statistics(self) -> None:
        for statistics in (self.normalizer, self.reward_moments):
            if statistics is not None:
                statistics.refresh()

    def ask_critics(
        self, value_function: ValueFunction, observations: Any, actions: Any, global_state: np.ndarray | None
    ) -> Any:
        """Answer a user's ``{agent: observation}`` and ``{agent: action}`` with values in the env's reward units."""
        self.require_critics()
        if self.training_rnn_size:
            raise ValueError(
                "With an LSTM, a value depends on the whole episode so far, so one observation has none. Read the "
                "values in the logs, such as train/q_mean, or use a policy without an LSTM."
            )
        roster = self.roster
        inputs = PredictInput(roster, observations, must_act=False)
        chosen = by_agent(roster, actions, "actions")
        if not inputs.agents or set(inputs.agents) != set(chosen):
            raise ValueError(f"Got observations for {inputs.agents} and actions for {list(chosen)}. Pass both.")
        if self.sharing.uses_state:
            inputs.add_state(global_state)
        joint = np.zeros((len(inputs.observation[ACTING]), roster.action_size), np.float32)
        for agent, action in chosen.items():
            block, row = roster.locate(agent)
            with agent_context("action", agent):
                block.actions_in(joint)[:, row] = block.action.pack(action, inputs.batch)
        with th.no_grad(), threads_for(self.training_cost * len(joint)):
            normalized = self.normalized(self.tensors(inputs.observation))
            values = value_function(normalized, action_tensors(roster, self.scale_action(joint), self._device))
        return inputs.numbers(self.to_reward_units(values).cpu().numpy())


class ActorCriticPolicy(ValuePolicy):
    """Actors, and critics of the joint action.

    :param n_critics: The number of critics per agent. Targets use the smallest of their values.
    :param pooled_critic: Critics average embeddings of the agents in their scope, and do not concatenate them. Their
        cost then grows linearly with the number of agents.
    :param late_actions: The actions join a critic after its first hidden layer, as in the DDPG paper.
    :param critic_class: A torch module of your own, in place of the critics' hidden and output layers. Each group gets
        ``n_critics`` of them, built as ``critic_class(n_inputs, 1, **critic_kwargs)``.
    :param critic_kwargs: Further arguments of ``critic_class``.
    """

    #: ``nn.ModuleList``s of ``n_critics`` ``Critics`` each.
    critic: Any
    critic_target: Any

    def __init__(
        self,
        roster: Roster,
        sharing: Sharing,
        *,
        n_critics: int = 1,
        pooled_critic: bool = False,
        late_actions: bool = False,
        critic_class: type[nn.Module] | None = None,
        critic_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.n_critics = check_count("n_critics", n_critics)
        super().__init__(roster, sharing, **kwargs)
        check_flag("pooled_critic", pooled_critic)
        check_flag("late_actions", late_actions)
        self._custom_critic = module_spec("critic", critic_class, critic_kwargs)
        if self._custom_critic and (pooled_critic or late_actions):
            raise ValueError("pooled_critic and late_actions shape the built-in critic. With critic_class, drop them.")
        if late_actions and len(self.critic_widths) < 2:
            raise ValueError("late_actions needs a critic with at least two hidden layers. Lengthen net_arch.")
        if late_actions and pooled_critic:
            raise ValueError("pooled_critic embeds each observation with its action, so it excludes late_actions.")
        self.pooled_critic = pooled_critic
        self.late_actions = late_actions
        self.concatenates_agents = not (pooled_critic or self._custom_critic)

    def values(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        return self.critic[0](observations, actions)

    def make_critics(self) -> nn.ModuleList:
        """``n_critics`` new critics for each agent, to be assigned to ``policy.critic``."""
        return nn.ModuleList(self.make_critic(self.sharing.scopes) for _ in range(self.n_critics))

    def make_critic(self, scopes: Sequence[CriticScope]) -> Critics:
        """One new critic for each agent, which sees what that agent's entry of ``scopes`` says."""
        groups = self.sharing.critics
        encoder_factory = self.encoder_factory("critic")
        critics: Critics
        if self.pooled_critic:
            critics = PooledCritics(self.roster, groups, scopes, self.critic_widths, encoder_factory, self._style)
        else:
            hidden = self._custom_critic or self.critic_widths
            late_actions = self.late_actions
            critics = ConcatCritics(self.roster, groups, scopes, hidden, encoder_factory, self._style, late_actions)
        return self._with_place_in_memory(critics)
