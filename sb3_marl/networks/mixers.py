"""From the values of a team's members to one value of the team."""

from collections.abc import Mapping, Sequence

import torch as th
from torch import nn
from torch.nn import functional

from sb3_marl.kernels.chains import LAYER_NORM, LINEAR, RELU, Chain
from sb3_marl.kernels.conditions import is_traced, plain_parameters, why_not_now
from sb3_marl.kernels.operator import run_chain
from sb3_marl.networks.layers import index_buffer
from sb3_marl.networks.losses import Transitions, group_weights, lambda_returns, td_target, weighted
from sb3_marl.spaces.groups import CriticScope, group_numbers
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import Observations


def teams_of(scopes: Sequence[CriticScope]) -> list[CriticScope]:
    """The teams that ``critic_scope`` makes, from each agent's scope."""
    teams = list(dict.fromkeys(scopes))
    if sum(len(team.agents) for team in teams) > len(scopes):
        raise ValueError(
            "critic_scope says whose values are mixed into one, so an agent's scope must be that of all whom it "
            "sees. Use 'all', 'role' or 'self' for whole teams."
        )
    return teams


class SumMixers(nn.Module):
    """VDN (Sunehag et al. 2018). Values are ``[all agents, batch]``: each agent gets that of its own team."""

    takes_packed_batches = True
    team_of_agent: th.Tensor
    #: ``[all agents, teams]``, one-hot
    membership: th.Tensor
    #: ``[all agents, 1]``
    team_sizes: th.Tensor

    def __init__(self, scopes: Sequence[CriticScope]) -> None:
        super().__init__()
        self.scopes = scopes
        self.teams = [scope.agents for scope in scopes]
        numbers = group_numbers(self.teams)
        index_buffer(self, "team_of_agent", numbers)
        self.register_buffer("membership", functional.one_hot(th.tensor(numbers)).float(), persistent=False)
        self.register_buffer("team_sizes", self.membership.sum(0)[numbers, None], persistent=False)

    def forward(self, values: th.Tensor, features: list[th.Tensor], observations: Observations) -> th.Tensor:
        return self.team_sums(values * observations.acting, observations)

    def team_target(self, batch: Transitions, next_values: th.Tensor) -> th.Tensor:
        """The TD target of each agent's team, which earns its members' mean reward, and goes on while any of them does.

        :param next_values: mixed already.
        """
        observations = batch.observations
        going_on = th.where(batch.discounts > 0, batch.next_observations.acting, 0.0)
        n_going_on = self.team_sums(going_on, observations)
        discounts = self.team_sums(batch.discounts * going_on, observations) / n_going_on.clamp(min=1)
        rewards = self.team_sums(batch.rewards, observations) / observations.for_rows(self.team_sizes)
        targets = td_target(rewards, discounts, next_values)
        return lambda_returns(targets, discounts, next_values, batch.columns)

    def averaged(self, losses: th.Tensor, observations: Observations, importance: th.Tensor | None = None) -> th.Tensor:
        """``[agents, batch]`` losses, weighted so that their sum is a mean within each team."""
        weights = group_weights(observations.counted, observations.for_rows(self.team_of_agent), observations.ranks)
        return weighted(losses, weights, importance)

    def team_sums(self, values: th.Tensor, observations: Observations) -> th.Tensor:
        return (observations.for_rows(self.membership).T @ values)[observations.for_rows(self.team_of_agent)]

    def clip_gradients(self, max_norm: float) -> None:
        """A sum has no weights."""


class _Hypernetwork(nn.Module):
    """One team's two mixing layers, whose weights are never negative, and come from what the team sees.

    The team's value is a product of both layers' weights, so it grows with the square of the hidden features. At a rare
    observation it would be far too large, and bootstrapping would feed that error back. LayerNorm bounds the features.
    """

    has_layer_norm: th.Tensor

    def __init__(self, n_inputs: int, n_agents: int, width: int) -> None:
        super().__init__()
        self._sizes = [n_agents * width, width, width, 1]
        self.layers = nn.Sequential(nn.Linear(n_inputs, 2 * width), nn.ReLU(), nn.Linear(2 * width, sum(self._sizes)))
        # It is saved with the weights, since those of earlier releases were trained without the norm.
        self.register_buffer("has_layer_norm", th.tensor(True))

    def forward(self, values: th.Tensor, inputs: th.Tensor) -> th.Tensor:
        """From the members' ``[members, batch]`` values and ``[features, batch]`` inputs to the team's values."""
        outputs = self._layers_in_kernel(inputs)
        if outputs is None:
            input_layer, activation, output_layer = self.layers
            features = input_layer(inputs.T)
            features = th.where(self.has_layer_norm, functional.layer_norm(features, features.shape[1:]), features)
            outputs = output_layer(activation(features)).T
        first, first_bias, second, second_bias = outputs.split(self._sizes)
        hidden = (first.abs().unflatten(0, (len(values), -1)) * values[:, None]).sum(0) + first_bias
        return (functional.elu(hidden) * second.abs()).sum(0) + second_bias.squeeze(0)

    def _layers_in_kernel(self, inputs: th.Tensor) -> th.Tensor | None:
        """``[outputs, batch]``, or None if torch must run the layers, as when a user has changed them."""
        if why_not_now(inputs) or is_traced():  # A compiled graph cannot branch on ``has_layer_norm``.
            return None
        if [*map(type, self.layers)] != [nn.Linear, nn.ReLU, nn.Linear]:
            return None
        first, activation, last = map(plain_parameters, self.layers)
        if first is None or activation is None or last is None:
            return None
        if any(linear.get(name) is None for linear in (first, last) for name in ("weight", "bias")):
            return None
        kinds = [LINEAR, RELU, LINEAR]
        tensors = [inputs, *_as_one_slot(first), *_as_one_slot(last)]
        if self.has_layer_norm:
            kinds.insert(1, LAYER_NORM)
            tensors[3:3] = th.ones_like(tensors[2]), th.zeros_like(tensors[2])
        outputs = run_chain(Chain(tuple(kinds), 0.0, n_slots=1, n_members=1, batch_size=inputs.shape[1]), tensors)
        return None if outputs is None else outputs.squeeze(0)


def _as_one_slot(linear: Mapping[str, th.Tensor]) -> tuple[th.Tensor, th.Tensor]:
    """An ``nn.Linear``'s weight and bias, in the shapes of a ``StackedLinear``'s."""
    return linear["weight"].unsqueeze(0), linear["bias"].view(1, -1, 1)


class MonotonicMixers(SumMixers):
    """QMIX (Rashid et al. 2018). It reads the state, or the features that the members' Q-networks have made."""

    #: It has weights for each agent.
    takes_packed_batches = False

    def __init__(
        self, scopes: Sequence[CriticScope], roster: Roster, feature_widths: dict[int, int], width: int
    ) -> None:
        super().__init__(scopes)
        #: For each agent, the index of its block, and its row there.
        self._places = [(block.index, row) for block in roster.blocks for row in range(len(block))]
        self.hypernetworks = nn.ModuleList()
        for scope in scopes:
            n_features = sum(feature_widths[self._places[index][0]] for index in scope.agents)
            n_inputs = roster.state_size * roster.n_frames if scope.uses_state else n_features
            self.hypernetworks.append(_Hypernetwork(n_inputs + len(scope.agents), len(scope.agents), width))

    def forward(self, values: th.Tensor, features: list[th.Tensor], observations: Observations) -> th.Tensor:
        mixed = []
        acting_values = values if observations.all_acting else values * observations.acting
        for scope, hypernetwork in zip(self.scopes, self.hypernetworks, strict=True):
            members = slice(None) if scope.agents == tuple(range(len(values))) else list(scope.agents)
            if scope.uses_state and observations.state is not None:
                seen = [observations.state[0]]
            elif observations.all_acting:
                seen = [self._features_of(index, features) for index in scope.agents]
            else:
                seen = [self._features_of(index, features) * observations.alive[index] for index in scope.agents]
            inputs = th.cat([*seen, observations.absent[members]])
            mixed.append(hypernetwork(acting_values[members], inputs))
        return th.stack(mixed).index_select(0, self.team_of_agent)

    def _features_of(self, index: int, features: list[th.Tensor]) -> th.Tensor:
        block, row = self._places[index]
        return features[block][row].detach()

    def clip_gradients(self, max_norm: float) -> None:
        for hypernetwork in self.hypernetworks:
            nn.utils.clip_grad_norm_(hypernetwork.parameters(), max_norm)
