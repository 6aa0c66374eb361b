"""The networks of the Q-learning family."""

from typing import Any

import torch as th
from torch import nn

from sb3_marl.agents import Team
from sb3_marl.base.front_ends import aliases_of
from sb3_marl.base.policy import Sharing
from sb3_marl.base.value_policies import ValuePolicy
from sb3_marl.batches import Observations
from sb3_marl.checks import check_count
from sb3_marl.groups import View
from sb3_marl.networks.actors import Actors
from sb3_marl.networks.heads import packed_actions
from sb3_marl.networks.mixers import MonotonicMixers, SumMixers
from sb3_marl.networks.stacks import join


class MlpPolicy(ValuePolicy):
    """An agent's actor is its Q-network. The value of a MultiDiscrete action is the sum of one value for each part."""

    #: None where each agent is a team of its own.
    mixer: SumMixers | None
    mixer_target: SumMixers
    actor_target: Actors
    #: The algorithm keeps these up to date.
    epsilon: float = 0.0
    boltzmann_temperature: float | None = None

    def build_for_training(self) -> None:
        teams = list(dict.fromkeys(self.sharing.views))
        if sum(len(team.agents) for team in teams) > len(self.team):
            raise ValueError(
                "critic_scope says whose values are mixed into one, so an agent's scope must be that of all whom it "
                "sees. Use 'all', 'role' or 'self' for whole teams."
            )
        self.mixer = self._make_mixer(teams)
        if self.mixer is None:
            self._start_training(["actor"], self.sharing.actors)
        else:
            self._start_training(["actor", "mixer"], [team.agents for team in teams])
        self.add_trained("critic", nn.ModuleList(online for online, _ in self.followed))

    def act(self, observations: Observations, sample: bool, generator: th.Generator | None = None) -> list[th.Tensor]:
        actions = []
        for block, values, mask in zip(
            self.team.blocks, self.actor.forward(observations), observations.masks, strict=True
        ):
            if sample and self.boltzmann_temperature:
                actions.append(packed_actions(block.action, values / self.boltzmann_temperature, mask, True, generator))
                continue
            if sample:
                draws = th.rand(len(block), 1 + values.shape[1], values.shape[2], generator=generator).to(values.device)
                values = th.where(draws[:, :1] < self.epsilon, draws[:, 1:], values)
            actions.append(packed_actions(block.action, values, mask))
        return actions

    def values(self, observations: Observations, actions: list[th.Tensor], training: bool = False) -> th.Tensor:
        values, features = self.actor.run(observations, training)
        return self.mixed(self.mixer, values, features, actions, observations)

    @staticmethod
    def mixed(
        mixer: Any, values: list[th.Tensor], features: list[th.Tensor], actions: list[th.Tensor], seen: Observations
    ) -> th.Tensor:
        """For each agent, its team's value of the one-hot ``actions``."""
        chosen = join([(value * action).sum(1) for value, action in zip(values, actions, strict=True)])
        return chosen if mixer is None else mixer.forward(chosen, features, seen)

    def _make_mixer(self, teams: list[View]) -> SumMixers | None:
        if self.sharing.uses_state:
            raise ValueError("A sum of values reads no state. Use critic_scope='all', or QMIX.")
        return None if len(teams) == len(self.team) else SumMixers(teams)


class QmixPolicy(MlpPolicy):
    """:param mixer_width: the width of the mixer's hidden layer. Its hypernetwork is twice as wide."""

    def __init__(self, team: Team, sharing: Sharing, *, mixer_width: int = 32, **kwargs: Any) -> None:
        super().__init__(team, sharing, **kwargs)
        self.mixer_width = check_count("mixer_width", mixer_width)

    def _make_mixer(self, teams: list[View]) -> SumMixers:
        return MonotonicMixers(teams, self.team, self.actor.feature_widths(), self.mixer_width)


POLICIES, QMIX_POLICIES = aliases_of(MlpPolicy), aliases_of(QmixPolicy)
