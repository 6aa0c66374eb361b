"""IDQN, whose ``train`` serves VDN and QMIX too."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_marl.agents import Team, TeamObservation
from sb3_marl.algorithms.dqn.policies import POLICIES, QMIX_POLICIES, MlpPolicy
from sb3_marl.base.value_learning import ValueLearner
from sb3_marl.batches import Batch
from sb3_marl.checks import check_count, check_flag, check_number, keyword_defaults
from sb3_marl.losses import group_weights, td_loss, td_target, weighted
from sb3_marl.networks.heads import greedy_actions
from sb3_marl.schedules import storable_schedule


class IDQN(ValueLearner):
    """Independent Q-learning: a DQN for each agent or group, on discrete actions.

    It takes MADDPG's arguments for the buffer, the updates and ``policy_groups``, and these:

    :param double_q: the online network picks the next action, and the target network values it.
    :param target_update_interval: timesteps between target updates, with ``tau`` 1 by default, as in SB3. None
        follows every update.
    :param exploration_initial_eps: the chance of a random action at first.
    :param exploration_final_eps: the floor of that chance.
    :param exploration_fraction: the share of training over which it falls to the floor in a line.
    :param exploration_decay: in place of that line, the factor by which it falls at the end of each episode.
    :param boltzmann_temperature: in place of random actions, sample from the softmax of the values divided by this
        number or schedule, in units of the normalised reward.
    """

    algorithm_name = "IDQN"
    default_scope = "self"
    policy_aliases = POLICIES
    policy: MlpPolicy
    _targets_updated_at = 0

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: Any,
        learning_rate: float | Schedule = 1e-3,
        *,
        double_q: bool = True,
        target_update_interval: int | None = None,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        exploration_fraction: float = 0.1,
        exploration_decay: float | None = None,
        boltzmann_temperature: float | Schedule | None = None,
        **kwargs: Any,
    ) -> None:
        self.double_q, self.target_update_interval = double_q, target_update_interval
        self.exploration_initial_eps, self.exploration_final_eps = exploration_initial_eps, exploration_final_eps
        self.exploration_fraction, self.exploration_decay = exploration_fraction, exploration_decay
        self.boltzmann_temperature: Any = boltzmann_temperature
        if target_update_interval is not None:
            kwargs.setdefault("tau", 1.0)
        super().__init__(policy, env, learning_rate, **kwargs)

    @property
    def exploration_rate(self) -> float:
        """The chance of a random action now."""
        first, floor = self.exploration_initial_eps, self.exploration_final_eps
        if self.exploration_decay is not None:
            return max(floor, first * self.exploration_decay**self._episode_num)
        done = 1 - self._current_progress_remaining
        return (
            floor if done >= self.exploration_fraction else first + (floor - first) * done / self.exploration_fraction
        )

    def train(self, gradient_steps: int, batch_size: int = 256) -> None:
        """Update every agent ``gradient_steps`` times, each time from one batch that all of them share."""
        self._prepare_updates()
        for batch in self._batches(gradient_steps, batch_size):
            self._n_updates += 1
            self._descend("critic", self._losses(batch))
            interval = self.target_update_interval
            if interval is None or self.num_timesteps // interval != self._targets_updated_at // interval:
                self._update_targets()
                self._targets_updated_at = self.num_timesteps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def dump_logs(self) -> None:
        if self.boltzmann_temperature is None:
            self.logger.record("rollout/exploration_rate", self.exploration_rate)
        super().dump_logs()

    @classmethod
    def refusal(cls, team: Team) -> str | None:
        if not (block := next((block for block in team.blocks if block.action.n_continuous), None)):
            return None
        others = "MAPPO or IPPO" if super().refusal(team) else "MADDPG, MASAC, MAPPO or one of their relatives"
        return (
            f"Agent {block.agents[0]!r} has continuous actions ({block.action.space}), but Q-learning needs discrete "
            f"ones. Use {others}."
        )

    def _sample(self, batch_size: int) -> Batch:
        assert self.replay_buffer is not None
        mixer = self.policy.mixer
        if mixer is None:
            return super()._sample(batch_size)
        learned_reward = self._worlds.learned_reward if self._worlds else None
        relabel = learned_reward._rewards if learned_reward else None
        teams = [view.agents for view in mixer.views]
        batch = self.replay_buffer.sample(batch_size, self._rng, self.n_steps, self.gamma, relabel, teams)
        return self._normalized(batch)

    @th.no_grad()
    def _td_targets(self, batch: Batch) -> th.Tensor:
        """``r + discount * Q'(s', the best allowed actions)``"""
        policy, following = self.policy, batch.next_observations
        values, features = policy.actor_target.run(following)
        judged = policy.actor.forward(following) if self.double_q else values
        best = [
            greedy_actions(b.action, q, m) for b, q, m in zip(self.team.blocks, judged, following.masks, strict=True)
        ]
        rewards, discounts = policy.to_critic_units(batch.rewards), batch.discounts
        if (mixer := policy.mixer) is not None:
            # A team is paid its members' mean reward, and goes on while any of them does.
            going_on = (discounts > 0) * following.present
            discounts = mixer.team_sums(discounts * going_on) / mixer.team_sums(going_on).clamp(min=1)
            rewards = mixer.team_means(rewards)
        next_values = policy.mixed(mixer and policy.mixer_target, values, features, best, following)
        return td_target(rewards, discounts, next_values)

    def _losses(self, batch: Batch) -> th.Tensor:
        policy, observations = self.policy, batch.observations
        targets, values = self._td_targets(batch), policy.values(observations, batch.actions, training=True)
        self._note_values(batch, values.detach(), targets)
        if policy.mixer is None:
            weights = policy.actor.loss_weights(observations)
        else:
            weights = group_weights(observations.present, policy.mixer.team_of_agent)
        return weighted(td_loss(values, targets, self.critic_loss), self._with_importance(weights, batch))

    def _explore(self, observation: TeamObservation) -> np.ndarray:
        self._set_exploration()
        return super()._explore(observation)

    def _set_exploration(self) -> None:
        showing_the_clone = self._cloned and self.num_timesteps < self.learning_starts
        self.policy.epsilon = self.exploration_final_eps if showing_the_clone else self.exploration_rate
        self.policy.boltzmann_temperature = self._scheduled(self.boltzmann_temperature)

    def _setup_model(self) -> None:
        super()._setup_model()
        # Until training says otherwise, ``predict`` explores as little as a run's last steps do.
        self.policy.epsilon, cold = self.exploration_final_eps, self.boltzmann_temperature
        self.policy.boltzmann_temperature = cold(0.0) if callable(cold) else cold

    def _check_settings(self) -> None:
        super()._check_settings()
        check_flag("double_q", self.double_q)
        if self.default_scope == "self" and self.critic_scope not in (None, "self"):
            raise ValueError("In IDQN each agent learns alone. Leave critic_scope out, or use VDN or QMIX.")
        if self.critic_groups not in (None, self.policy_groups):
            raise ValueError(
                "An agent's Q-network is its actor and its critic. Leave critic_groups out, and set policy_groups."
            )
        if self.target_update_interval is not None:
            self.target_update_interval = check_count("target_update_interval", self.target_update_interval)
        for name in ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction"):
            setattr(self, name, check_number(name, getattr(self, name), high=1.0))
        if self.exploration_decay is not None:
            self.exploration_decay = check_number("exploration_decay", self.exploration_decay, high=1.0, above=True)
        if self.boltzmann_temperature is not None:
            self.boltzmann_temperature = storable_schedule("boltzmann_temperature", self.boltzmann_temperature)
            for name, default in keyword_defaults(IDQN).items():
                if name.startswith("exploration_") and getattr(self, name) != default:
                    raise ValueError(
                        f"{name} would have no effect, because boltzmann_temperature takes the place of random "
                        "actions. Leave it out, or set boltzmann_temperature to None."
                    )

    def _get_progress(self) -> dict[str, Any]:
        return super()._get_progress() | {"targets_updated_at": self._targets_updated_at}

    def _set_progress(self, progress: dict[str, Any]) -> None:
        super()._set_progress(progress)
        self._targets_updated_at = progress["targets_updated_at"]


class VDN(IDQN):
    """The sum of a team's values learns its mean reward (Sunehag et al. 2018, arXiv 1706.05296).

    ``critic_scope`` says who is a team: ``"all"`` agents, or each ``"role"``.
    """

    algorithm_name = "VDN"
    default_scope = "all"


class QMIX(VDN):
    """VDN with a learned, monotonic mix in place of the sum (Rashid et al. 2018, arXiv 1803.11485).

    The mixer reads the team's observations, or the env's ``state()`` under ``critic_scope="state"``.
    """

    algorithm_name = "QMIX"
    policy_aliases = QMIX_POLICIES
