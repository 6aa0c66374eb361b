"""MAPPO and IPPO."""

import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_marl.algorithms.ppo.novelty import NoveltyBonus
from sb3_marl.buffers.batches import Minibatch
from sb3_marl.networks.heads import Distribution, distributions_of
from sb3_marl.networks.layers import join
from sb3_marl.networks.losses import add_scaled, clipped_surrogate_loss, group_sums, probability_leak_loss, td_loss
from sb3_marl.policies.on_policy import ACTORS, StochasticPolicy, with_sequence
from sb3_marl.policies.variants import policy_variants
from sb3_marl.training.updater import Loss
from sb3_marl.utils.schedules import DecayingRate, storable_schedule
from sb3_marl.utils.settings import number, optional, setting

#: The setting for the weight of ``probability_leak_loss``. Declare it as ``leak_coef: float = LEAK_COEF``.
LEAK_COEF = setting(
    100.0,
    "The weight of a loss that keeps probability from leaking to actions that no sample has tried. 0 is plain PPO, "
    "which can forget a solved task.",
    number(),
)


class MAPPO(NoveltyBonus):
    """PPO with critics that see the whole team (Yu et al. 2022, arXiv 2103.01955)."""

    algorithm_name = "MAPPO"
    policy_aliases = policy_variants(StochasticPolicy)
    policy: StochasticPolicy  # type: ignore[assignment]

    learning_rate: float | Schedule = DecayingRate(2e-3, halved_after=2000)
    gamma = 0.98
    clip_range: float | Schedule = setting(
        0.2, "PPO's clipping range for the probability ratio. A number or a schedule.", storable_schedule
    )
    clip_range_vf: float | Schedule | None = setting(
        None, "The clipping range for values, in normalised units. None does not clip.", optional(storable_schedule)
    )
    ent_coef: float | Schedule = setting(  # type: ignore[assignment]
        0.005, "The weight of the entropy. A number or a schedule.", storable_schedule
    )
    leak_coef: float = LEAK_COEF
    vf_coef: float = setting(0.5, "The weight of the critics' loss.", number())
    target_kl: float | None = setting(
        None,
        "Ends a round of updates once any actor's KL divergence exceeds 1.5 times this.",
        optional(number(above=True)),
    )
    anchor_coef: float | Schedule = setting(
        0.0,
        "The weight of each actor's KL divergence from a moving average of itself, which damps cycles in self-play. "
        "A number or a schedule.",
        storable_schedule,
        fixed_by="networks",
    )
    anchor_tau: float = setting(
        0.001, "The Polyak coefficient of that moving average, for each update.", number(high=1.0)
    )

    def build_networks(self) -> None:
        policy = self.policy
        policy.critic = policy.make_critics()
        self.add_optimizer("policy", policy.actor, policy.critic)
        if self.anchor_coef:
            policy.actor_target = self.add_target(policy.actor)

    def update(self, batch: Minibatch) -> None:
        loss = self.compute_loss(batch)
        if self.target_kl is not None:
            self.updater.stop_if(self._largest_divergence(batch, loss) > 1.5 * self.target_kl)
        self.updater.step("policy", loss)
        if self.anchor_coef:
            self.updater.update_targets(self.anchor_tau)

    def compute_loss(self, batch: Minibatch) -> Loss:
        """The clipped surrogate and the leak loss, less the entropy bonus, plus the critics' squared error."""
        policy = self.policy
        actor = policy.actor
        observations = batch.observations
        log_probs, entropy, values, distributions = policy.assess(observations, batch.actions, batch.lstm_inputs)

        log_ratios = log_probs - batch.old_log_probs
        if not observations.all_acting:
            # The stored action of an agent that does not act means nothing, and its ratio could overflow.
            log_ratios = log_ratios * observations.acting
        ratios = log_ratios.exp()
        clip_range = self.scheduled(self.clip_range)
        surrogate = clipped_surrogate_loss(ratios, batch.advantages, clip_range)
        actor_losses = surrogate
        if self.leak_coef:
            leak = probability_leak_loss(ratios, observations, actor.group_of_agent, actor.n_groups)
            actor_losses = add_scaled(actor_losses, leak, self.leak_coef)
        actor_losses = add_scaled(actor_losses, entropy, -self.scheduled(self.ent_coef))
        if self.anchor_coef:
            divergences = self._anchor_divergences(distributions, batch)
            actor_losses = add_scaled(actor_losses, divergences, self.scheduled(self.anchor_coef))
        actor_terms = actor.averaged(actor_losses, observations)

        if self.clip_range_vf is not None:
            limit = self.scheduled(self.clip_range_vf)
            values = batch.old_values + (values - batch.old_values).clamp(-limit, limit)
        value_losses = td_loss(values, batch.returns)
        critic_terms = policy.critic[0].averaged(value_losses, observations)

        changes = ratios.detach() - 1
        metrics = {
            "policy_gradient_loss": surrogate,
            "entropy_loss": -entropy.detach(),
            "value_loss": value_losses,
            "approx_kl": changes - log_ratios.detach(),  # SB3's estimate of the KL divergence.
            "clip_fraction": changes.abs() > clip_range,
        }
        return Loss(add_scaled(actor_terms, critic_terms, self.vf_coef), metrics)

    def _anchor_divergences(self, distributions: list[Distribution], batch: Minibatch) -> th.Tensor:
        """``[agents, batch]``: ``KL(actor || anchor)``, where an actor's anchor is a slowly following copy of it.

        Plain self-play circles around an equilibrium where information is hidden. With a pull towards the anchor it
        spirals in, as in magnetic mirror descent (Sokota et al. 2023, arXiv 2206.05825).
        """
        observations = with_sequence(batch.observations, batch.lstm_inputs, ACTORS)
        with th.no_grad():
            anchors = distributions_of(self.roster, self.policy.actor_target(observations), observations)
        return join([own.kl_divergence(anchor) for own, anchor in zip(distributions, anchors, strict=True)])

    def _largest_divergence(self, batch: Minibatch, loss: Loss) -> th.Tensor:
        """The KL divergence of the actor that has moved the most."""
        actor = self.policy.actor
        by_agent = actor.averaged(loss.metrics["approx_kl"], batch.observations).sum(1)
        ranks = batch.observations.ranks
        return group_sums(by_agent, actor.groups_in(batch.observations), None if ranks is None else ranks.mean).max()


class IPPO(MAPPO):
    """Independent PPO: each critic sees only its own agent."""

    algorithm_name = "IPPO"
    default_scope = "self"
