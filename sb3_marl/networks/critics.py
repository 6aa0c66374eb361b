"""Critics that concatenate the observations and actions of the agents in their scope."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
import torch as th

from sb3_marl.networks.custom import CustomModules, ModuleSpec
from sb3_marl.networks.joint_rows import JointRows
from sb3_marl.networks.layers import (
    LayerStyle,
    MemberBias,
    StackedLayers,
    StackedLinear,
    index_buffer,
    join,
    uniform_parameter,
)
from sb3_marl.networks.mlps import AddedProduct, Layers, run_mlp
from sb3_marl.networks.stacks import AgentNetworks, Encoded, EncoderFactory, StackNetwork
from sb3_marl.spaces.groups import CriticScope, Group, Stack, make_stacks
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations

_Network = TypeVar("_Network", bound=StackNetwork)


class Critics(AgentNetworks[_Network], ABC):
    """One critic for each agent. Values are ``[all agents, batch]``; actions are given per block."""

    #: Whether it takes actions that pick entities.
    _has_picks: bool

    @abstractmethod
    def forward(
        self,
        observations: Observations,
        actions: list[th.Tensor],
        training: bool = False,
        encoded: Sequence[Encoded] | None = None,
    ) -> th.Tensor:
        """Each agent's value of the joint action.

        :param encoded: internal: the result of ``encode``, for a caller that needs the RNN state too.
        """

    @abstractmethod
    def with_own_actions(self, observations: Observations, actions: list[th.Tensor], own: list[th.Tensor]) -> th.Tensor:
        """Each agent's value when it alone swaps its action for the one in ``own``.

        The gradient that reaches an agent's entry of ``own`` comes from its own value only.
        """

    def _with_picked(
        self, observations: Observations, actions: list[th.Tensor], encoded: Sequence[Encoded]
    ) -> list[th.Tensor]:
        """The actions, with the entities that they pick."""
        if not self._has_picks:
            return actions
        by_stack = zip(self.networks, encoded, strict=True)
        read = [network.read_actions(observations, actions, part) for network, part in by_stack]
        return self.by_block(read, observations)

    def _taken(
        self, observations: Observations, actions: list[th.Tensor], encoded: Sequence[Encoded]
    ) -> list[th.Tensor]:
        """The actions as a critic reads them. An agent that does not act has none."""
        actions = self._with_picked(observations, actions, encoded)
        return actions if observations.all_acting else self._masked(actions, observations.acting, observations)

    def _masked(self, by_block: list[th.Tensor], flags: th.Tensor, observations: Observations) -> list[th.Tensor]:
        """Zeros in place of the samples whose ``[all agents, batch]`` flags are 0."""
        rows = observations.rows_of(self.roster.blocks)
        return [tensor * flags[own_rows, None] for tensor, own_rows in zip(by_block, rows, strict=False)]


class CriticInputs(NamedTuple):
    """Each is ``[rows, batch]`` if a stack's agents have one scope, and else ``[slots, rows, members * batch]``."""

    first: th.Tensor
    #: With ``late_actions``, the actions, which are then no part of ``first``.
    late: th.Tensor | None


class ConcatStack(StackNetwork):
    """The critics of one stack, which read rows of the joint input. A subclass has the layers.

    Its ``forward(inputs, observations, training, change=None)`` gives ``[agents, batch]`` values. With a ``change``,
    each is the agent's value once its own action, and no other, has moved by its row of that.
    """

    #: The rows of the joint input that the first layer reads. None is all of them.
    first_rows: th.Tensor | None
    #: With ``late_actions``, the actions' rows of the joint input.
    late_rows: th.Tensor
    #: ``[slots, 1, members * action width]``: where each member's own action enters the layer that takes the actions.
    own_columns: th.Tensor
    late_actions = False

    def read(self, joint: th.Tensor) -> CriticInputs:
        """This stack's part of the joint input."""
        first = joint if self.first_rows is None else joint.index_select(0, self.first_rows)
        late = joint.index_select(0, self.late_rows) if self.late_actions else None
        if self.has_common_scope:
            return CriticInputs(first, late)
        shape = self.n_slots, -1, self.n_members * joint.shape[1]
        return CriticInputs(first.view(shape), None if late is None else late.view(shape))

    def read_own(self, features: list[th.Tensor], actions: list[th.Tensor], observations: Observations) -> CriticInputs:
        """What ``read`` gives if each critic sees only its own agent. This way needs no row for every agent."""
        parts = [by_block[self.block.index] for by_block in (features, actions) if by_block]
        folded = [self.fold(self.select(part, observations)) for part in parts]
        return CriticInputs(*folded) if self.late_actions else CriticInputs(join(folded, dim=1), None)

    def _find_rows(self, rows: JointRows, scopes: Sequence[CriticScope], late_actions: bool) -> tuple[int, np.ndarray]:
        """Set ``first_rows`` and ``own_columns``. Returns the first layer's width of input, and the actions' rows."""
        own_scopes = [scopes[index] for index in self.stack.agents]
        # A scope that all agents have is read once. Otherwise each agent reads its own rows.
        self.has_common_scope = len(set(own_scopes)) == 1
        distinct = own_scopes[:1] if self.has_common_scope else own_scopes
        observation_rows = np.stack([rows.observation_rows(scope) for scope in distinct])
        action_rows = np.stack([rows.action_rows(scope) for scope in distinct])
        first_rows = observation_rows if late_actions else np.hstack([observation_rows, action_rows])
        self._register_rows("first_rows", first_rows, rows.n_rows)

        own = np.array([rows.own_columns(index, scopes[index]) for index in self.stack.agents])
        own = own.reshape(self.n_slots, 1, own.size // self.n_slots)
        index_buffer(self, "own_columns", own if late_actions else own + observation_rows.shape[1])
        return first_rows.shape[1], action_rows

    def _register_rows(self, name: str, rows_by_scope: np.ndarray, n_rows: int) -> None:
        if self.has_common_scope:
            index_buffer(self, name, rows_by_scope[0], n_rows)
        else:
            # In this order, the rows come out folded.
            by_slot = rows_by_scope.reshape(self.n_slots, self.n_members, -1)
            index_buffer(self, name, by_slot.transpose(0, 2, 1).ravel())


class MlpCriticStack(ConcatStack):
    """The built-in critics.

    In an actor's loss, each agent ``i`` asks for the value of a joint input ``x'`` that differs from the replayed ``x``
    in its own action only. The layer that takes the actions is linear, so with ``W_i`` the columns for that action::

        W x' = W x + W_i (a'_i - a_i)

    ``W x`` is one product for all agents, and needs no gradient. Only the narrow second product is differentiated.
    """

    def connect(
        self,
        rows: JointRows,
        scopes: Sequence[CriticScope],
        hidden: Sequence[int],
        style: LayerStyle,
        late_actions: bool,
    ) -> None:
        """Build the layers, once the width of every agent's features is known.

        :param late_actions: whether the actions join after the first hidden layer.
        """
        n_inputs, action_rows = self._find_rows(rows, scopes, late_actions)
        widths = [*hidden, 1]
        self.late_actions = late_actions
        self.first = StackedLinear(self.n_slots, n_inputs, widths[0], hidden=bool(hidden))
        self.member = MemberBias(self.n_slots, self.n_members, widths[0], n_inputs) if self.n_members > 1 else None
        if late_actions:
            n_actions = action_rows.shape[1]
            self._register_rows("late_rows", action_rows, rows.n_rows)
            self.before_actions = StackedLayers(self.n_slots, widths[:2], style)
            self.action_weight = uniform_parameter(
                self.n_slots, widths[1], n_actions, fan_in=widths[0] + n_actions, hidden=True
            )
        self.rest = StackedLayers(self.n_slots, widths[1:] if late_actions else widths, style)

    def forward(
        self, inputs: CriticInputs, observations: Observations, training: bool, change: th.Tensor | None = None
    ) -> th.Tensor:
        batch_size = observations.acting.shape[1]
        batch_norm_mask, members = self.sample_labels(observations, training)
        if change is None and inputs.late is None:
            values = run_mlp([self.first, self.member, self.rest], inputs.first, batch_size, batch_norm_mask, members)
            return values.view(-1, batch_size)
        if change is None:
            hidden = self._up_to_actions(inputs, batch_size, batch_norm_mask, members)
            return run_mlp([self.rest], hidden, batch_norm_mask=batch_norm_mask).view(-1, batch_size)

        weight = (self.action_weight if self.late_actions else self.first.weight).detach()
        if self.n_members == 1 and inputs.late is None:
            own_weight = weight.gather(2, self.own_columns.expand(-1, weight.shape[1], -1))
            layers: Layers = [self.first, AddedProduct(own_weight, change, stops_gradient=True), self.rest]
            return run_mlp(layers, inputs.first).view(-1, batch_size)

        with th.no_grad():
            hidden = self._up_to_actions(inputs, batch_size, None, members)
        n_rows = len(change) // self.n_slots
        own_columns = self.own_columns[..., : n_rows * change.shape[1]]
        own_weight = weight.gather(2, own_columns.expand(-1, weight.shape[1], -1))
        by_agent = own_weight.unflatten(2, (n_rows, -1)).transpose(1, 2).flatten(0, 1)
        return run_mlp([self.rest], hidden + self.fold(by_agent @ change)).view(-1, batch_size)

    def _up_to_actions(
        self, inputs: CriticInputs, batch_size: int, batch_norm_mask: th.Tensor | None, members: th.Tensor | None
    ) -> th.Tensor:
        """The pre-activations of the layer that takes the actions."""
        if inputs.late is None:
            return run_mlp([self.first, self.member], inputs.first, batch_size, members=members)
        layers = [self.first, self.member, self.before_actions]
        hidden = run_mlp(layers, inputs.first, batch_size, batch_norm_mask, members)
        from_actions = self.action_weight @ inputs.late
        return (hidden.unflatten(2, (-1, batch_size)) + from_actions.unflatten(2, (-1, batch_size))).flatten(2)


class CustomCriticStack(ConcatStack):
    """A user's modules. Nothing is known of their first layer, so each agent's input is written out in full."""

    custom: CustomModules

    def connect(self, rows: JointRows, scopes: Sequence[CriticScope], spec: ModuleSpec) -> None:
        """Build the modules, once the width of every agent's features is known."""
        n_inputs, _ = self._find_rows(rows, scopes, late_actions=False)
        n_members = self.n_members if self.n_members > 1 else None
        self.custom = CustomModules(spec, self.n_slots, n_inputs, 1, n_members)

    def forward(
        self, inputs: CriticInputs, observations: Observations, training: bool, change: th.Tensor | None = None
    ) -> th.Tensor:
        batch_size = observations.acting.shape[1]
        _, members = self.sample_labels(observations, training)
        folded = inputs.first
        if folded.dim() == 2:
            folded = folded.repeat(1, self.n_members).expand(self.n_slots, -1, -1)
        if change is not None:
            own_columns = self.own_columns[..., : len(change) // self.n_slots * change.shape[1]]
            own_rows = own_columns.reshape(len(change), -1, 1).expand_as(change)
            folded = self.fold(self.unfold(folded, batch_size).scatter_add(1, own_rows, change))
        return self.custom(folded, training, members).reshape(-1, batch_size)


class ConcatCritics(Critics[ConcatStack]):
    """Every agent's critic, over the joined features and actions of the agents in its scope.

    :param hidden: the MLP's hidden widths, or a user's module to run in its place.
    :param with_actions: False makes state-value critics, which are given an empty list of actions.
    """

    def __init__(
        self,
        roster: Roster,
        groups: Sequence[Group],
        scopes: Sequence[CriticScope],
        hidden: Sequence[int] | ModuleSpec,
        encoder_factory: EncoderFactory,
        style: LayerStyle,
        late_actions: bool = False,
        with_actions: bool = True,
    ) -> None:
        if not with_actions:
            encoder_factory = encoder_factory._replace(picks={})
        stack_class = CustomCriticStack if isinstance(hidden, ModuleSpec) else MlpCriticStack
        stacks = _stacks_by_scope(roster, groups, scopes)
        networks = [stack_class(stack, encoder_factory, style) for stack in stacks]
        super().__init__(roster, networks)
        self._has_picks = bool(encoder_factory.picks)
        self.scopes = scopes
        self._uses_state = any(scope.uses_state for scope in scopes)
        self._sees_only_itself = not self._uses_state and all(len(scope.agents) == 1 for scope in scopes)

        n_features = {network.block.index: network.n_features for network in networks}
        readers = {network.block.index: network.action_reader for network in networks}
        action_widths = [readers[block.index].width if with_actions else 0 for block in roster.blocks]
        rows = JointRows(roster, n_features, self._uses_state, action_widths)
        for network in networks:
            if isinstance(hidden, ModuleSpec):
                assert isinstance(network, CustomCriticStack)
                network.connect(rows, scopes, hidden)
            else:
                assert isinstance(network, MlpCriticStack)
                network.connect(rows, scopes, hidden, style, late_actions)

    def forward(
        self,
        observations: Observations,
        actions: list[th.Tensor],
        training: bool = False,
        encoded: Sequence[Encoded] | None = None,
    ) -> th.Tensor:
        by_stack = self._inputs(observations, actions, encoded or self.encode(observations, training))
        values = [network(inputs, observations, training) for network, inputs in by_stack]
        return join(self.by_block(values, observations))

    def with_own_actions(self, observations: Observations, actions: list[th.Tensor], own: list[th.Tensor]) -> th.Tensor:
        with th.no_grad():
            encoded = self.encode(observations)
            by_stack = self._inputs(observations, actions, encoded)
        actions = self._with_picked(observations, actions, encoded)
        own = self._with_picked(observations, own, encoded)
        changes = [new - old for new, old in zip(own, actions, strict=True)]
        values = []
        for network, inputs in by_stack:
            change = network.select(changes[network.block.index], observations)
            values.append(network(inputs, observations, False, change))
        return join(self.by_block(values, observations))

    def _inputs(
        self, observations: Observations, actions: list[th.Tensor], encoded: Sequence[Encoded]
    ) -> list[tuple[ConcatStack, CriticInputs]]:
        """Each stack, with its part of the matrix that ``JointRows`` describes. Absent agents are zeros there."""
        actions = self._taken(observations, actions, encoded)
        features = self.by_block([part.features for part in encoded], observations)
        if not observations.all_acting:
            # An agent that waits for its turn shows its observation, though it has no action.
            features = self._masked(features, observations.alive, observations)
        if observations.packing is not None or self._sees_only_itself:
            return [(network, network.read_own(features, actions, observations)) for network in self.networks]
        # The flags mark the absent agents, so that they are all 0 in an env that nobody leaves.
        observed = [tensor.flatten(0, 1) for tensor in features] + [observations.absent]
        if self._uses_state and observations.state is not None:
            observed.append(observations.state[0])
        joint = th.cat(observed + [tensor.flatten(0, 1) for tensor in actions])
        return [(network, network.read(joint)) for network in self.networks]


def _stacks_by_scope(roster: Roster, groups: Sequence[Group], scopes: Sequence[CriticScope]) -> list[Stack]:
    """Critics stack only if their scopes give them inputs of one shape."""

    @cache
    def scope_shape(scope: CriticScope) -> Hashable:
        blocks = tuple(roster.locate(roster.agents[index])[0].index for index in scope.agents)
        return scope.uses_state, scope.keeps_observations, blocks

    def group_shape(group: Group) -> Hashable:
        shape = scope_shape(scopes[group[0]])
        for index in group:
            if scope_shape(scopes[index]) != shape:
                raise ValueError(
                    f"{roster.agents[group[0]]!r} and {roster.agents[index]!r} share a critic, but critic_scope gives "
                    "them inputs of different shapes. Give them the same scope, or separate them in critic_groups."
                )
        return shape

    return make_stacks(roster, groups, group_shape)
