"""How each family learns in a situation: its batches and updates, its rate and its exploration."""

import math
from typing import Any

from sb3_marl.advice.profiles import Profile
from sb3_marl.advice.situations import Choice, Situation
from sb3_marl.training.off_policy import TRANSITIONS_PER_UPDATE

#: With fewer copies, even a fast env's steps cost more than updates, since each calls the actors.
_MANY_ENVS = 32
#: A falling rate ends at this share of its start.
_FINAL_SHARE = 0.03
#: A short run gets smaller rollouts, so that it has about this many.
_FEWEST_ROLLOUTS = 50
#: The timesteps in one of PPO's rollouts, unless steps are cheap.
ROLLOUT_SIZE = 2048
_BATCH_SIZE = 256
_MOST_BUFFER_BYTES = 2**30


def recipe_for(situation: Situation, algo: str, n_envs: int) -> tuple[list[Choice], float]:
    """Also returns the timesteps that there are to each update."""
    if algo == "league":
        reason = "The opponents keep changing, so new games teach more than old ones."
        return [Choice({"n_epochs": 2}, reason)], _BATCH_SIZE / 2
    many_cheap_steps = situation.has_cheap_steps and n_envs >= _MANY_ENVS
    if algo == "mappo":
        updates, steps_per_update = _ppo_updates(situation, n_envs, many_cheap_steps)
        exploration = _ppo_exploration(situation)
    else:
        updates, steps_per_update = _replay_updates(situation, algo, n_envs, many_cheap_steps)
        exploration = []

    layers = Choice({"policy_kwargs": {"layer_norm": True}}, "LayerNorm keeps a long horizon and a high rate stable.")
    choices = [updates, layers, *exploration]
    if situation.has_known_end:
        if many_cheap_steps:
            rate = 3e-3
        elif situation.profile.has_spikes:
            rate = 1e-3  # Where one mistake costs very much, the steps must be small.
        else:
            rate = 2e-3
        schedule = {"start": rate, "end": round(rate * _FINAL_SHARE, 8)}
        choices.append(Choice({"learning_rate": schedule}, "The rate falls over one call of learn."))
    return choices, steps_per_update


def _ppo_updates(situation: Situation, n_envs: int, many_cheap_steps: bool) -> tuple[Choice, float]:
    if many_cheap_steps:
        settings = {"n_steps": 64, "batch_size": 1024, "n_epochs": 2}
        reason = "Steps cost less than updates, so rollouts are large, and get few passes."
    else:
        rollout_size = ROLLOUT_SIZE
        if situation.total_timesteps is not None and not situation.is_timed:
            rollout_size = min(max(situation.total_timesteps // _FEWEST_ROLLOUTS, 512), rollout_size)
        settings = {"n_steps": max(rollout_size // n_envs, 16), "batch_size": _BATCH_SIZE, "n_epochs": 6}
        reason = "Steps are few or cost more than updates, so each rollout gets several passes."
    return Choice(settings, reason), settings["batch_size"] / settings["n_epochs"]


def _ppo_exploration(situation: Situation) -> list[Choice]:
    profile = situation.profile

    def fading(start: float) -> float | dict[str, float]:
        return {"start": start, "end": 0.0} if situation.has_known_end else start

    if profile.has_discrete_actions:
        choices = [Choice({"ent_coef": fading(0.01)}, "An entropy bonus keeps the agents trying all their actions.")]
    else:
        choices = [Choice({"ent_coef": 0.0}, "Continuous actions start with enough noise, and need no entropy bonus.")]
    if profile.is_sparse and any(block.observation.size for block in profile.roster.blocks):
        reason = "Rewards are rare, so a bonus for unusual observations leads the agents to the first ones."
        choices.append(Choice({"novelty_coef": fading(0.005)}, reason))
    if profile.has_spikes:
        reason = "Once the large rewards have become rare, the critics' scale must follow, to resolve the small ones."
        choices.append(Choice({"value_stats_decay": 0.9}, reason))
    return choices


def _replay_updates(situation: Situation, algo: str, n_envs: int, many_cheap_steps: bool) -> tuple[Choice, float]:
    settings: dict[str, Any] = {"buffer_size": max(_steps_that_fit(situation.profile), n_envs)}
    if algo == "maddpg":
        settings["policy_delay"] = 2
    if many_cheap_steps:
        settings |= {
            "gradient_steps": max(n_envs // 40, 1),
            "learning_starts": 40 * n_envs,
            "buffer_size": max(min(settings["buffer_size"], 100_000), n_envs),
            "tau": 0.05,
        }
        if algo == "maddpg":
            settings["preactivation_penalty"] = 2e-3
        reason = "Steps cost less than updates, so updates are few, and draw on recent steps only."
        steps_per_update = n_envs / settings["gradient_steps"]
    elif situation.is_timed and n_envs >= 8:
        settings["gradient_steps"] = n_envs // 8
        reason = "With an update for every eight timesteps, both get their share of the time."
        steps_per_update = 8
    else:
        reason = "Steps are few or cost more than updates, so there is an update for every four timesteps."
        steps_per_update = TRANSITIONS_PER_UPDATE
    if (many_cheap_steps or situation.is_timed) and not situation.profile.has_entities:
        settings["policy_kwargs"] = {"net_arch": [128, 128]}
        reason += " So long a run can fill wider networks."
    return Choice(settings, reason), steps_per_update


def _steps_that_fit(profile: Profile) -> int:
    """A replay buffer's size: a million steps, or fewer if they are large."""
    n_values = sum(math.prod(shape) for shape, _ in profile.roster.fields.values())
    return min(1_000_000, _MOST_BUFFER_BYTES // (4 * n_values))
