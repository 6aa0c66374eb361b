"""The rules behind ``recommend``. Each looks at an env's profile, and gives some settings with their reason."""

import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sb3_marl.advice.profiles import Profile
from sb3_marl.networks.entities.nodes import hidden_sets
from sb3_marl.spaces.groups import Group, role_of
from sb3_marl.spaces.roster import Roster
from sb3_marl.spaces.tensors import bounded
from sb3_marl.training.off_policy import TRANSITIONS_PER_UPDATE
from sb3_marl.utils.validation import usable_cores

#: Rewards are sparse if a smaller share of the steps has any.
_SPARSE = 0.25
#: A reward of this many times the typical one is a spike.
_SPIKE = 500
#: Beyond this many agents, critics that concatenate them all cost more than they give.
_MANY_AGENTS = 8
#: Seconds for a step of one env. Below the first, updates take most of the time. Above the second, workers help.
_FAST_STEP = 4e-5
_SLOW_STEP = 5e-4
_N_ENVS = 8
_N_BATCHED_ENVS = 32
_N_FAST_ENVS = 192
_ENVS_PER_WORKER = 4
_MOST_WORKERS = 8
#: Compiling takes up to a minute, and saves a millisecond or two of each update.
_UPDATES_WORTH_COMPILING = 50_000


class Situation(NamedTuple):
    profile: Profile
    #: Whether one call steps all envs.
    batched: bool
    #: The number of envs, if the env is built already.
    fixed_n_envs: int | None
    total_timesteps: int | None

    @property
    def is_fast(self) -> bool:
        return self.profile.seconds_per_step < _FAST_STEP


class Choice(NamedTuple):
    #: Spelled as in a settings file.
    settings: dict[str, Any]
    reason: str


def choices_for(situation: Situation) -> list[Choice]:
    profile = situation.profile
    algorithm = _algorithm(profile)
    algo = algorithm.settings["algo"]
    envs = _envs_and_workers(situation)
    updates, steps_per_update = _updates(situation, algo, envs.settings["n_envs"])
    choices = [algorithm, _policy(profile.roster), _normalization(profile)]
    if algo != "league":  # A league has its own sharing, critics and discount.
        choices += [_sharing(profile), _critics(profile, algo), _discount(profile), *_rare_rewards(situation)]
    return [*choices, envs, updates, _compile(situation.total_timesteps, steps_per_update)]


def _algorithm(profile: Profile) -> Choice:
    roster = profile.roster
    if profile.is_zero_sum:
        reason = "The sides' returns add up to 0. Plain self-play goes round in circles there, which a league damps."
        return Choice({"algo": "league", "algorithm": "ippo"}, reason)
    if not all(bounded(block.action).all() for block in roster.blocks):
        reason = "Some actions have no bounds, which only PPO's actors can take."
    elif _is_sparse(profile):
        reason = (
            f"Only {profile.share_of_rewarded_steps:.1%} of random steps had a reward. PPO's returns carry a rare "
            "reward back over many steps at once."
        )
    elif _has_spikes(profile):
        reason = (
            f"Rewards of {profile.largest_reward:.3g} stand among typical ones of {profile.typical_reward:.2g}. In a "
            "replay buffer they would outweigh the small ones for good. PPO rescales to what its latest rollout holds."
        )
    elif roster.has_turns:
        reason = "The agents take turns, where PPO is the best tried."
    elif _has_images(roster):
        reason = "The agents see images, which would fill the memory in a replay buffer."
    elif len(roster) > _MANY_AGENTS:
        reason = f"With {len(roster)} agents, each step holds many samples, and PPO's few passes over them cost least."
    else:
        reason = (
            f"The team is small, and {profile.share_of_rewarded_steps:.0%} of random steps had a reward. Critics of "
            "the joint action learn that from few steps."
        )
        return Choice({"algo": "maddpg"}, reason)
    return Choice({"algo": "mappo"}, reason)


def _policy(roster: Roster) -> Choice:
    if _has_images(roster):
        reason = "Images go through a CNN."
        if _has_entities(roster):
            reason += " EntityPolicy reads no images, so the entities are flattened, with zeros for hidden ones."
        return Choice({"policy": "MultiInputPolicy"}, reason)
    if _has_entities(roster):
        return Choice({"policy": "EntityPolicy"}, "The observations hold entities with masks, which this policy obeys.")
    return Choice({"policy": "MlpPolicy"}, "The observations hold no images, and no entities with masks.")


def _sharing(profile: Profile) -> Choice:
    roster = profile.roster
    groups = _like_agents(roster)
    shared = [group for group in groups if len(group) > 1]
    if not shared:
        return Choice({"policy_groups": "independent"}, "No two agents have the same role and the same spaces.")

    policy_groups: str | dict[str, list] = "by_role"
    if len(groups) > len({role_of(agent) for agent in roster.agents}):  # Some role's spaces differ.
        policy_groups = {f"group_{n}": [roster.agents[index] for index in group] for n, group in enumerate(shared)}
    reason = "Agents with the same role and spaces share an actor, and so learn from each other's steps."
    reason += " They may have different jobs, so it is told who it acts for."
    return Choice({"policy_groups": policy_groups, "policy_kwargs": {"agent_index": True}}, reason)


def _critics(profile: Profile, algo: str) -> Choice:
    roster = profile.roster
    if _has_spikes(profile):
        reason = "A critic sees its own agent only. With few inputs, it needs few of the rare events to foresee them."
        return Choice({"critic_scope": "self"}, reason)
    if len(roster) > _MANY_AGENTS:
        reason = (
            f"A pooled critic sees all {len(roster)} agents at a cost that grows with their number, not its square."
        )
        policy_kwargs: dict[str, Any] = {"pooled_critic": True}
        if _policy(roster).settings["policy"] == "EntityPolicy":
            # Pooling takes two hidden layers, and this policy's critics have one by default.
            policy_kwargs["net_arch"] = {"pi": [], "qf": [64, 64]}
        return Choice({"critic_scope": "all", "policy_kwargs": policy_kwargs}, reason)
    reason = "A critic sees every agent, so that the others' actions do not look like noise to it."
    if algo == "maddpg":
        reason += " Each agent has its own, since each needs the gradient for its own action."
        return Choice({"critic_scope": "all", "critic_groups": "independent"}, reason)
    return Choice({"critic_scope": "all"}, reason)


def _normalization(profile: Profile) -> Choice:
    if profile.observes_only_flags:
        reason = "All observed values are 0 or 1, which need no scale. Standardising would blow up the rare ones."
        return Choice({"policy_kwargs": {"normalize_observations": False}}, reason)
    reason = "Running statistics scale the observations and the values, so the env's units do not matter."
    return Choice({"policy_kwargs": {"normalize_observations": True}}, reason)


def _discount(profile: Profile) -> Choice:
    length = profile.episode_length
    if not profile.episodes:
        return Choice({"gamma": 0.99}, f"No episode ended within {length:,} steps, so this looks far ahead.")
    if profile.episodes_end_early and length >= 50:
        reason = f"Random episodes end after {length:,} steps at most, and a good team's may be far longer."
        return Choice({"gamma": 0.99}, reason)
    gamma = round(float(np.clip(1 - 3 / length, 0.88, 0.99)), 3)
    if _is_sparse(profile) and gamma < 0.95:
        return Choice({"gamma": 0.95}, f"Episodes last up to {length:,} steps, and a rare reward must reach back.")
    return Choice(
        {"gamma": gamma}, f"Episodes last up to {length:,} steps, and this looks about {1 / (1 - gamma):.0f} ahead."
    )


def _rare_rewards(situation: Situation) -> Iterator[Choice]:
    """MAPPO's settings for sparse rewards and for spikes, the two cases in which it was chosen for its rewards."""
    profile = situation.profile
    if _is_sparse(profile) or _has_spikes(profile):
        yield Choice({"ent_coef": 0.01}, "The agents must go on exploring, past the first policy that is safe.")
    if not _has_spikes(profile):
        return
    reason = "Once the large rewards have become rare, the critics' scale must follow, to resolve the small ones."
    yield Choice({"value_stats_decay": 0.8}, reason)
    settings: dict[str, Any] = {"learning_rate": 6e-4, "gae_lambda": 0.92, "policy_kwargs": {"log_std_init": -0.3}}
    reason = "Where one mistake costs so much, the policy starts with much noise and learns in small steps."
    if situation.total_timesteps is not None:
        settings["learning_rate"] = {"start": 8e-4, "end": 1e-4}
        reason += " The rate falls over one call of learn."
    yield Choice(settings, reason)


def _envs_and_workers(situation: Situation) -> Choice:
    seconds = situation.profile.seconds_per_step
    speed = f"A step of one copy takes {seconds * 1e3:.3g} ms here."
    if situation.fixed_n_envs is not None:
        reason = f"{speed} The env is built already. For more copies, pass a function that builds it."
        return Choice({"n_envs": situation.fixed_n_envs, "n_workers": 0}, reason)
    if situation.batched:
        n_envs = _N_FAST_ENVS if situation.is_fast else _N_BATCHED_ENVS
        return Choice({"n_envs": n_envs, "n_workers": 0}, f"{speed} One call steps all copies, so more cost little.")
    # One core is the learner's.
    n_workers = min(usable_cores() - 1, _MOST_WORKERS)
    if seconds > _SLOW_STEP and n_workers > 1:
        settings = {"n_envs": n_workers * _ENVS_PER_WORKER, "n_workers": n_workers}
        return Choice(settings, f"{speed} That is slow enough for worker processes to help, on the spare cores.")
    cause = (
        "this machine has too few cores" if seconds > _SLOW_STEP else "their messages would cost more than they save"
    )
    reason = f"{speed} The copies share each call of the actors. There are no workers, as {cause}."
    return Choice({"n_envs": _N_ENVS, "n_workers": 0}, reason)


def _updates(situation: Situation, algo: str, n_envs: int) -> tuple[Choice, float]:
    """Also returns the timesteps that there are to each update."""
    settings: dict[str, Any]
    many_cheap_steps = situation.is_fast and n_envs >= _N_BATCHED_ENVS
    scarcity = "Few copies step at once" if situation.is_fast else "Steps cost more than updates"
    if algo == "league":
        return Choice({"n_epochs": 2}, "The opponents keep changing, so new games teach more than old ones."), 128
    if algo == "mappo" and many_cheap_steps:
        settings = {"n_steps": 32, "batch_size": 768, "n_epochs": 3}
        return Choice(settings, "Steps cost less than updates, so rollouts are large, and get few passes."), 256
    if algo == "mappo":
        return Choice({"n_epochs": 6}, f"{scarcity}, so each rollout gets several passes."), 256 / 6
    if not many_cheap_steps:
        reason = f"{scarcity}, so there is an update for every four timesteps."
        return Choice({"gradient_steps": None}, reason), TRANSITIONS_PER_UPDATE

    settings = {
        "gradient_steps": max(n_envs // 48, 1),
        "learning_starts": 25 * n_envs,
        "buffer_size": max(80_000, 100 * n_envs),
        "policy_delay": 2,
        "tau": 0.07,
        "preactivation_penalty": 2e-3,
        "policy_kwargs": {"net_arch": {"pi": [96, 64], "qf": [128, 64]}},
    }
    reason = (
        "Steps cost less than updates. So updates are few, draw on recent steps only, and move larger networks far."
    )
    if situation.total_timesteps is not None:
        settings["learning_rate"] = "lin_3e-3"
        reason += " The rate falls to 0 over one call of learn."
    return Choice(settings, reason), n_envs / settings["gradient_steps"]


def _compile(total_timesteps: int | None, steps_per_update: float) -> Choice:
    worth_it_from = _UPDATES_WORTH_COMPILING * steps_per_update
    if total_timesteps is None or total_timesteps < worth_it_from:
        return Choice(
            {"compile": False}, f"Compiling would save time in a run of {worth_it_from:,.0f} timesteps or more."
        )
    if not any(shutil.which(compiler) for compiler in ("g++", "clang++", "cl")):
        return Choice({"compile": False}, "Compiling would save time, but this machine has no C++ compiler.")
    n_updates = total_timesteps / steps_per_update
    return Choice({"compile": True}, f"The run makes about {n_updates:,.0f} updates, so compiling saves time.")


def _like_agents(roster: Roster) -> list[Group]:
    members: dict[tuple[int, str], list[int]] = {}
    for block in roster.blocks:
        for agent in block.agents:
            members.setdefault((block.index, role_of(agent)), []).append(roster.index[agent])
    return [tuple(group) for group in members.values()]


def _is_sparse(profile: Profile) -> bool:
    return profile.share_of_rewarded_steps < _SPARSE


def _has_spikes(profile: Profile) -> bool:
    return profile.largest_reward > _SPIKE * profile.typical_reward


def _has_entities(roster: Roster) -> bool:
    return any(hidden_sets(block.observation) for block in roster.blocks)


def _has_images(roster: Roster) -> bool:
    return any(block.observation.image_shapes for block in roster.blocks)
