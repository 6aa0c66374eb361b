"""FACMAC (Peng et al. 2021, arXiv 2003.06709), written outside the package with public names only.

Each agent has an actor, and a critic of its own observation and action. A mixer joins the critics' values into one
value of the team, which all actors climb together.

    python examples/facmac.py
    sb3-marl train --algo examples.facmac:FACMAC --env batched/simple_spread --conf-file examples/facmac.yml
"""

import torch as th

from sb3_marl import noise
from sb3_marl.extend import (
    Batch,
    DeterministicPolicy,
    Loss,
    Observations,
    OffPolicyLearner,
    TeamMixer,
    bounded_values,
    check_algorithm,
    count,
    number,
    one_of,
    policy_variants,
    setting,
    squared_outputs,
    td_loss,
)


class FacmacPolicy(DeterministicPolicy):
    def values(self, observations: Observations, actions: list[th.Tensor]) -> th.Tensor:
        """The team's value, which is also what ``model.q_values`` answers."""
        return self.mixer(self.critic[0](observations, actions), observations)


class FACMAC(OffPolicyLearner):
    """Factored multi-agent centralised policy gradients, for a team that shares its reward."""

    policy_aliases = policy_variants(FacmacPolicy)
    default_scope = "self"

    action_noise = noise.GaussianNoise(0.3)
    teams: str | dict = setting("shared", "Who is a team, in the forms of `policy_groups`.", fixed_by="networks")
    mixing: str = setting(
        "monotonic", '`"monotonic"` as in QMIX, or `"sum"` as in VDN.', one_of("monotonic", "sum"), fixed_by="networks"
    )
    policy_delay: int = setting(1, "Critic updates per actor update.", count())
    preactivation_penalty: float = setting(0.01, "The weight of the actors' mean squared outputs.", number())

    @property
    def mixed_teams(self) -> list[tuple[int, ...]]:
        return self.policy.mixer.teams

    def build_networks(self) -> None:
        policy = self.policy
        if policy.n_critics != 1:
            raise ValueError("FACMAC has one critic for each agent. Leave n_critics out.")
        policy.critic = policy.make_critics()
        policy.mixer = TeamMixer(policy.network_roster, self.teams, self.mixing)
        policy.actor_target = self.add_target(policy.actor)
        policy.critic_target = self.add_target(policy.critic)
        policy.mixer_target = self.add_target(policy.mixer)
        self.add_optimizer("actor", policy.actor, is_actor=True)
        self.add_optimizer("critic", policy.critic, policy.mixer)

    def update(self, batch: Batch) -> None:
        updater = self.updater
        updater.step("critic", self.compute_critic_loss(batch))
        if updater.every(self.policy_delay):
            if updater.actors_may_learn():
                updater.step("actor", self.compute_actor_loss(batch))
            updater.update_targets()

    @th.no_grad()
    def compute_targets(self, batch: Batch) -> th.Tensor:
        """``y = r + discount * Q_team'(s', mu'(s'))``"""
        policy = self.policy
        next_obs = batch.next_observations
        next_actions = policy.sampled_actions(policy.actor_target(next_obs), next_obs, self.generator)
        next_values = policy.mixer_target(policy.critic_target[0](next_obs, next_actions), next_obs)
        return policy.mixer.td_target(batch, bounded_values(next_values, batch))

    def compute_critic_loss(self, batch: Batch) -> Loss:
        """The critics and the mixer regress on the team's target."""
        policy = self.policy
        observations = batch.observations
        targets = self.compute_targets(batch)
        q_values = policy.mixer(policy.critic[0](observations, batch.actions, training=True), observations)
        losses = td_loss(q_values, targets, self.critic_loss)
        terms = policy.mixer.averaged(losses, observations, batch.importance)
        return Loss(terms, {"q": q_values, "td_target": targets})

    def compute_actor_loss(self, batch: Batch) -> Loss:
        """The centralised gradient: every action comes from its current actor, and none from the replay."""
        policy = self.policy
        observations = batch.observations
        outputs = policy.actor(observations, training=True)
        q_values = policy.values(observations, policy.relaxed_actions(outputs, observations, self.generator))
        penalty = self.preactivation_penalty * squared_outputs(outputs)
        return Loss(policy.mixer.averaged(-q_values, observations) + policy.actor.averaged(penalty, observations))


if __name__ == "__main__":
    check_algorithm(FACMAC)
