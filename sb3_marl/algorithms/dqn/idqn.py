"""IDQN, whose update serves VDN and QMIX too."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_marl.algorithms.dqn.policies import DqnPolicy, QmixPolicy
from sb3_marl.buffers.batches import Batch
from sb3_marl.networks.heads import QHead
from sb3_marl.networks.layers import join
from sb3_marl.networks.losses import bounded_values, lambda_returns, td_loss, td_target
from sb3_marl.networks.mixers import MonotonicMixers, SumMixers, teams_of
from sb3_marl.policies.variants import policy_variants
from sb3_marl.spaces.groups import CriticScope, Group
from sb3_marl.training.epsilon_greedy import EpsilonGreedy
from sb3_marl.training.off_policy import TdLambdaLearner
from sb3_marl.training.updater import Loss
from sb3_marl.utils.schedules import DecayingRate
from sb3_marl.utils.settings import count, flag, optional, setting


class IDQN(EpsilonGreedy, TdLambdaLearner):
    """Independent Q-learning: a DQN for each agent or group, on discrete actions."""

    algorithm_name = "IDQN"
    default_scope = "self"
    scope_is_critic_input = False  # It names the teams whose values are mixed.
    policy_aliases = policy_variants(DqnPolicy)
    policy: DqnPolicy
    # It keeps values from running away where a network extrapolates (Gallici et al. 2024, arXiv 2407.04811).
    default_policy_kwargs = {"layer_norm": True}

    learning_rate: float | Schedule = DecayingRate(3e-3, halved_after=2000)
    gamma = 0.97
    tau = 0.05
    double_q: bool = setting(True, "The online network picks the next action, and the target network values it.", flag)
    target_update_interval: int | None = setting(
        None,
        "Timesteps between target updates, with `tau` 1 by default, as in SB3. None follows every update.",
        optional(count()),
    )

    def build_networks(self) -> None:
        policy = self.policy
        policy.mixer = self.make_mixer(teams_of(policy.sharing.scopes))
        policy.actor_target = self.add_target(policy.actor)
        # A Q-network acts and values alike. Its optimiser and its logged loss go by the name of a critic.
        if policy.mixer is None:
            policy.mixer_target = None
            self.add_optimizer("critic", policy.actor)
        else:
            policy.mixer_target = self.add_target(policy.mixer)
            self.add_optimizer("critic", policy.actor, policy.mixer)

    def make_mixer(self, teams: list[CriticScope]) -> SumMixers | None:
        return None

    def update(self, batch: Batch) -> None:
        self.updater.step("critic", self.compute_loss(batch))
        if self.target_update_interval is None or self.updater.every_timesteps(self.target_update_interval):
            self.updater.update_targets()

    @th.no_grad()
    def compute_targets(self, batch: Batch) -> th.Tensor:
        """``y = r + discount * Q'(s', the best allowed action)``, for each agent or, with a mixer, for each team."""
        policy = self.policy
        next_obs = batch.next_observations
        encoded = policy.actor_target.encode(next_obs)
        target_q_values = policy.actor_target(next_obs, encoded=encoded)
        choosing = policy.actor(next_obs) if self.double_q else target_q_values
        by_block = zip(self.roster.blocks, choosing, next_obs.masks, target_q_values, strict=True)
        next_q_values = join(
            [QHead.greedy_values(block.action, q, mask, target) for block, q, mask, target in by_block]
        )
        if policy.mixer_target is None:
            next_q_values = bounded_values(next_q_values, batch)
            targets = td_target(batch.rewards, batch.discounts, next_q_values)
            return lambda_returns(targets, batch.discounts, next_q_values, batch.columns)
        next_team_values = policy.mixer_target(next_q_values, policy.actor_target.features(encoded, next_obs), next_obs)
        return policy.mixer_target.team_target(batch, bounded_values(next_team_values, batch))

    def compute_loss(self, batch: Batch) -> Loss:
        policy = self.policy
        targets = self.compute_targets(batch)
        q_values = policy.values(batch.observations, batch.actions, training=True)
        losses = td_loss(q_values, targets, self.critic_loss)
        owner = policy.actor if policy.mixer is None else policy.mixer
        terms = owner.averaged(losses, batch.observations, importance=batch.importance)
        return Loss(terms, {"q": q_values, "td_target": targets})

    @property
    def mixed_teams(self) -> Sequence[Group]:
        return () if self.policy.mixer is None else self.policy.mixer.teams

    def check_settings(self) -> None:
        super().check_settings()
        if self.default_scope == "self" and self.critic_scope not in (None, "self"):
            raise ValueError("In IDQN each agent learns alone. Leave critic_scope out, or use VDN or QMIX.")
        if self.critic_groups not in (None, self.policy_groups):
            raise ValueError(
                "An agent's Q-network is its actor and its critic. Leave critic_groups out, and set policy_groups."
            )

    @classmethod
    def _dependent_defaults(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        tau = cls.SETTINGS["tau"].default if settings["target_update_interval"] is None else 1.0
        return super()._dependent_defaults(settings) | {"tau": tau}


class VDN(IDQN):
    """The sum of a team's values learns its mean reward (Sunehag et al. 2018, arXiv 1706.05296).

    ``critic_scope`` says who is a team: ``"all"`` agents, or each ``"role"``.
    """

    algorithm_name = "VDN"
    default_scope = "all"

    def make_mixer(self, teams: list[CriticScope]) -> SumMixers | None:
        if self.policy.sharing.uses_state:
            raise ValueError("A sum of values reads no state. Use critic_scope='all', or QMIX.")
        return None if len(teams) == len(self.roster) else SumMixers(teams)


class QMIX(VDN):
    """VDN with a learned, monotonic mix in place of the sum (Rashid et al. 2018, arXiv 1803.11485).

    The mixer reads the team's observations, or the env's ``state()`` under ``critic_scope="state"``.
    """

    algorithm_name = "QMIX"
    policy_aliases = policy_variants(QmixPolicy)
    policy: QmixPolicy

    def make_mixer(self, teams: list[CriticScope]) -> SumMixers:
        return MonotonicMixers(teams, self.roster, self.policy.actor.feature_widths(), self.policy.mixer_width)
