"""Critics that concatenate the observations and actions of the agents in their scope."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import cache
from typing import TypeVar

import numpy as np
import torch as th

from sb3_marl.networks.layers import LayerStyle, MemberBias, StackedLayers, StackedLinear, uniform_parameter
from sb3_marl.networks.stacks import AgentNetworks, EncoderFactory, StackNetwork, index_buffer, join, take_rows
from sb3_marl.spaces.groups import CriticScope, Group, Stack, make_stacks
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations

_Network = TypeVar("_Network", bound=StackNetwork)


class Critics(AgentNetworks[_Network], ABC):
    """One critic for each agent. Values are ``[all agents, batch]``; actions are given per block."""

    _encoder_factory: EncoderFactory

    @abstractmethod
    def forward(self, observations: Observations, actions: list[th.Tensor], training: bool = False) -> th.Tensor:
        """Each agent's value of the joint action."""

    @abstractmethod
    def with_own_actions(self, observations: Observations, actions: list[th.Tensor], own: list[th.Tensor]) -> th.Tensor:
        """Each agent's value when it alone swaps its action for the one in ``own``.

        The gradient that reaches an agent's entry of ``own`` comes from its own value only.
        """

    def _values(self, by_stack: Sequence[th.Tensor]) -> th.Tensor:
        return join(self.by_block(by_stack)).squeeze(1)


class ConcatStack(StackNetwork):
    """The layer where the actions join is split by columns, when an agent asks what another action is worth.

    That costs one shared product without gradient, and the agent's own columns, and not a pass over the joint input.
    """

    first_rows: th.Tensor | None
    late_rows: th.Tensor | None
    own_columns: th.Tensor

    def connect(
        self, rows: "_JointRows", scopes: Sequence[CriticScope], hidden: Sequence[int], style: LayerStyle, late: bool
    ) -> None:
        """Build the layers, once the width of every agent's features is known.

        :param late: whether the actions join after the first hidden layer.
        """
        own_scopes = [scopes[index] for index in self.stack.agents]
        # A view that all members have is read once. Otherwise each member reads its own rows.
        self._common_view, self._late = len(set(own_scopes)) == 1, late
        distinct = own_scopes[:1] if self._common_view else own_scopes
        observed = np.stack([rows.observation_rows(view) for view in distinct])
        actions = np.stack([rows.action_rows(view) for view in distinct])
        first = observed if late else np.hstack([observed, actions])
        self._register_rows("first_rows", first, rows.n_rows)
        own = np.array([rows.own_columns(index, scopes[index]) for index in self.stack.agents])
        own = own.reshape(self.n_slots, 1, own.size // self.n_slots)
        index_buffer(self, "own_columns", own if late else own + observed.shape[1])

        widths, n_inputs = [*hidden, 1], first.shape[1]
        self.first = StackedLinear(self.n_slots, n_inputs, widths[0], hidden=bool(hidden))
        self.member = MemberBias(self.n_slots, self.n_members, widths[0], n_inputs) if self.n_members > 1 else None
        if late:
            self._register_rows("late_rows", actions, rows.n_rows)
            self.before_actions = StackedLayers(self.n_slots, widths[:2], style)
            self.action_weight = uniform_parameter(
                self.n_slots, widths[1], actions.shape[1], fan_in=widths[0] + actions.shape[1], hidden=True
            )
        self.rest = StackedLayers(self.n_slots, widths[int(late) :], style)

    def joined(self, joint: th.Tensor, counted: th.Tensor | None) -> th.Tensor:
        """The pre-activations of the layer where the actions join."""
        batch_size = joint.shape[1]
        hidden = self.first.forward(self._read(joint, self.first_rows))
        if self.member is not None:
            hidden = self.member(hidden, batch_size)
        if not self._late:
            return hidden
        hidden, from_actions = (
            self.before_actions(hidden, counted),
            self.action_weight @ self._read(joint, self.late_rows),
        )
        return (hidden.unflatten(2, (-1, batch_size)) + from_actions.unflatten(2, (-1, batch_size))).flatten(2)

    def swapped(self, hidden: th.Tensor, change: th.Tensor) -> th.Tensor:
        """``hidden``, changed in place if it can be, once each member's action has moved by ``change``."""
        weight = (self.action_weight if self._late else self.first.weight).detach()
        own = weight.gather(2, self.own_columns.expand(-1, weight.shape[1], -1))
        if self.n_members == 1:
            return hidden.baddbmm_(own, change)
        by_member = own.unflatten(2, (self.n_members, -1)).transpose(1, 2).flatten(0, 1)
        return hidden + self.fold(by_member @ change)

    def _register_rows(self, name: str, rows_by_view: np.ndarray, n_rows: int) -> None:
        if self._common_view:
            index_buffer(self, name, rows_by_view[0], n_rows)
        else:
            index_buffer(self, name, rows_by_view.reshape(self.n_slots, self.n_members, -1).transpose(0, 2, 1).ravel())

    def _read(self, joint: th.Tensor, rows: th.Tensor | None) -> th.Tensor:
        taken = take_rows(joint, rows)
        return taken if self._common_view else taken.view(self.n_slots, -1, self.n_members * joint.shape[1])


class ConcatCritics(Critics[ConcatStack]):
    def __init__(
        self,
        roster: Roster,
        groups: Sequence[Group],
        scopes: Sequence[CriticScope],
        hidden: Sequence[int],
        encoder_factory: EncoderFactory,
        style: LayerStyle,
        late_actions: bool = False,
        with_actions: bool = True,
    ) -> None:
        """:param with_actions: False makes state-value critics, which are given an empty list of actions."""
        stacks = _stacks_by_view(roster, groups, scopes)
        super().__init__(roster, [ConcatStack(stack, encoder_factory, style) for stack in stacks])
        self._encoder_factory, self._uses_state = encoder_factory, any(view.uses_state for view in scopes)
        widths = {network.block.index: network.n_features for network in self.networks}
        action_widths = [encoder_factory.action_width(block) * with_actions for block in roster.blocks]
        rows = _JointRows(roster, widths, self._uses_state, action_widths)
        for network in self.networks:
            network.connect(rows, scopes, hidden, style, late_actions)

    def forward(self, observations: Observations, actions: list[th.Tensor], training: bool = False) -> th.Tensor:
        joint = self._joint_inputs(observations, self._encoder_factory.described(observations, actions), training)
        values = []
        for network in self.networks:
            counted = network.counted(observations, training)
            hidden = network.joined(joint, counted)
            values.append(network.unfold(network.rest.forward(hidden, counted)))
        return self._values(values)

    def with_own_actions(self, observations: Observations, actions: list[th.Tensor], own: list[th.Tensor]) -> th.Tensor:
        actions, own = (
            self._encoder_factory.described(observations, actions),
            self._encoder_factory.described(observations, own),
        )
        with th.no_grad():
            joint = self._joint_inputs(observations, actions, training=False)
            # Detached, because autograd would copy a view that is changed in place.
            hiddens = [network.joined(joint, None).detach() for network in self.networks]
        changes = [new - old for new, old in zip(own, actions, strict=True)]
        values = []
        for network, hidden in zip(self.networks, hiddens, strict=True):
            hidden = network.swapped(hidden, network.select(changes[network.block.index]))
            values.append(network.unfold(network.rest.forward(hidden)))
        return self._values(values)

    def _joint_inputs(self, observations: Observations, actions: list[th.Tensor], training: bool) -> th.Tensor:
        """A ``[rows, batch]`` matrix in the order of ``_JointRows``, with zeros for absent agents."""
        features = self.by_block([network.features(observations, training) for network in self.networks])
        if not observations.all_present:
            # An agent that waits for its turn shows its observation, and has no action.
            alive = [observations.alive[block.rows, None] for block in self.roster.blocks]
            present = [observations.present[block.rows, None] for block in self.roster.blocks]
            features = [tensor * flags for tensor, flags in zip(features, alive, strict=True)]
            actions = [tensor * flags for tensor, flags in zip(actions, present, strict=False)]
        # Absence is flagged and not presence, so that the input is 0 in a team that never changes.
        observed = [tensor.flatten(0, 1) for tensor in features] + [observations.absent]
        if self._uses_state and observations.state is not None:
            observed.append(observations.state[0])
        return th.cat(observed + [tensor.flatten(0, 1) for tensor in actions])


class _JointRows:
    """Where things are in the joint matrix: features, absence flags, the state, and actions."""

    def __init__(self, roster: Roster, n_features: dict[int, int], with_state: bool, action_widths: list[int]) -> None:
        blocks = [block for block in roster.blocks for _ in block.agents]
        self._features = _consecutive([n_features[block.index] for block in blocks])
        self._flags = self._features[-1][-1] + 1 + np.arange(len(roster))
        self._state = self._flags[-1] + 1 + np.arange(roster.state_size * roster.n_frames * with_state)
        n_observed = self._flags[-1] + 1 + len(self._state)
        widths = [action_widths[block.index] for block in blocks]
        self._actions = [n_observed + rows for rows in _consecutive(widths)]
        self.n_rows = int(n_observed) + sum(widths)

    def observation_rows(self, view: CriticScope) -> np.ndarray:
        flags = self._flags[list(view.agents)]
        features = [self._features[index] for index in view.agents]
        if view.uses_state:
            return np.concatenate([*features, flags, self._state] if view.keeps_observations else [flags, self._state])
        return np.concatenate([*features, flags]) if len(view.agents) > 1 else features[0]

    def action_rows(self, view: CriticScope) -> np.ndarray:
        return np.concatenate([self._actions[index] for index in view.agents])

    def own_columns(self, index: int, view: CriticScope) -> np.ndarray:
        """Where an agent's own action is among those that it sees."""
        return sum(len(self._actions[other]) for other in view.agents if other < index) + np.arange(
            len(self._actions[index])
        )


def _consecutive(sizes: Sequence[int]) -> list[np.ndarray]:
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])


def _stacks_by_view(roster: Roster, groups: Sequence[Group], scopes: Sequence[CriticScope]) -> list[Stack]:
    @cache
    def view_shape(view: CriticScope) -> Hashable:
        return (
            view.uses_state,
            view.keeps_observations,
            tuple(roster.locate(roster.agents[index])[0].index for index in view.agents),
        )

    def group_shape(group: Group) -> Hashable:
        for index in group:
            if view_shape(scopes[index]) != view_shape(scopes[group[0]]):
                raise ValueError(
                    f"{roster.agents[group[0]]!r} and {roster.agents[index]!r} share a critic, but critic_scope gives "
                    "them inputs of different shapes. Give them the same scope, or separate them in critic_groups."
                )
        return view_shape(scopes[group[0]])

    return make_stacks(roster, groups, group_shape)
