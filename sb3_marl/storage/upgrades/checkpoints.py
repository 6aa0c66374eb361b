"""The options that released checkpoints lack, with the values that those models were trained with.

A checkpoint writes out every default. So an option that it lacks is newer than the file, and ``load`` takes the value
from here. That lets a new option have a better default, while older models act as they did.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch as th

from sb3_marl.spaces.roster import ACTING, SOLO_AGENT, JointObservation, Roster
from sb3_marl.storage.upgrades.buffers import upgrade_replay, upgrade_rollout
from sb3_marl.storage.upgrades.imitation import upgraded_learned_reward
from sb3_marl.storage.upgrades.players import upgraded_env_snapshot
from sb3_marl.storage.upgrades.policies import upgrade_policy_path

#: An algorithm's settings, by name.
FORMER_SETTINGS: dict[str, Any] = {}
#: Entries of ``policy_kwargs``, by name.
FORMER_POLICY_KWARGS: dict[str, Any] = {"blank_hidden_entities": False, "pick_by_longest_name": False}
#: Flags in a module's state dict, by name. These also reach the modules that users build into their own algorithms.
FORMER_FLAGS = {"has_layer_norm": False}


def upgraded(saved: Mapping[str, Any], settings: Collection[str], policy_options: Collection[str]) -> dict[str, Any]:
    """A file's settings, with the former value of each option that it lacks.

    :param settings: the names of the settings that the algorithm takes.
    :param policy_options: the names of the ``policy_kwargs`` that its policy takes.
    """
    complete = {name: value for name, value in FORMER_SETTINGS.items() if name in settings} | dict(saved)
    if saved.get("boltzmann_temperature") is not None:
        # Released files hold a former default here, which a temperature left without effect and now refuses.
        complete["exploration_fraction"] = None
    if "policy_kwargs" in saved:
        former = {name: value for name, value in FORMER_POLICY_KWARGS.items() if name in policy_options}
        complete["policy_kwargs"] = former | saved["policy_kwargs"]
    return complete


def upgraded_weights(saved: Mapping[str, th.Tensor], expected: Collection[str]) -> dict[str, th.Tensor]:
    """A policy's saved state dict, with the former value of each flag that it lacks.

    :param expected: the keys of the state dict that it is loaded into.
    """
    complete = dict(saved)
    for key in expected:
        module, _, name = key.rpartition(".")
        if name in FORMER_FLAGS and any(other.startswith(f"{module}.") for other in saved):
            complete.setdefault(key, th.tensor(FORMER_FLAGS[name]))
    return complete


def upgrade_checkpoint(data: dict[str, Any]) -> None:
    """Bring the JSON of a version 1 checkpoint to the current layout, in place."""
    upgrade_policy_path(data["settings"])
    values = data.get("subclass", {}).pop("attributes", {})
    data["attributes"] = {name: {"kind": "value", "value": value} for name, value in values.items()}
    data.update(masked_agents=[], first_checksums={}, unopened_subclass=None)
    for part in (data, *data.get("other_ranks", ())):
        part["progress"] = part["progress"] and upgraded_progress(part["progress"])
        part["recent"] = None
        part.setdefault("statistics", {})


def upgrade_steps(saved: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """The same for the steps in its decoded entries."""
    progress = saved["progress"]
    if progress is not None:
        progress.setdefault("starts", np.ones(0, bool))
        progress["reward_range"] = {"extremes": np.zeros((1, 2), np.float32), "n_steps": 0}
        progress["learned_reward"] = upgraded_learned_reward(progress["learned_reward"])
    for state in saved["extras"].values():
        state["env"] = upgraded_env_snapshot(state["env"])
    if "replay_buffer" in saved["extras"]:
        upgrade_replay(saved["extras"]["replay_buffer"])
    rollout = saved["extras"].get("rollout_buffer", {}).get("buffer")
    if rollout is not None:
        upgrade_rollout(rollout, settings, progress)
        rollout["last_outcome"] = _last_outcome(progress, saved["team"])


def upgraded_progress(progress: Mapping[str, Any]) -> dict[str, Any]:
    """A model's or a contest's counters and parts, with the entries that version 1 lacks."""
    total = progress["total_timesteps"]
    lacking = {
        "lifetime_timesteps": progress["num_timesteps"],
        "lifetime_episodes": progress["episode_num"],
        "current_progress_remaining": max(1 - progress["num_timesteps"] / total, 0.0) if total else 1.0,
        "n_rollouts": 0,
        "noise": None,
        "cloned": False,
        "state": [],
        "actors_held_until": 0,
        "warm_up": (0, 0),
        "targets_updated_at": 0,
        "history": {"rows": [], "warned_of": []},
        "env_identity": None,
        "learned_reward": None,
        "limits": None,
        "starts_since_an_end": 0,
        "former_actors": (-1, 0),
        "dropped_at_update": -1,
        "n_trusted_steps": None,
        "steps_checksum": 0,
        "n_logged_steps": 0,
        "largest_reward": 0.0,
        "n_rewarded": progress["num_timesteps"],
    }
    return lacking | dict(progress)


def _last_outcome(progress: Mapping[str, Any], roster: Roster) -> JointObservation | None:
    """What followed a saved rollout's last step. Version 1 only has that as the env's last observation."""
    observation = progress["last_observation"]
    if observation is None:
        return None
    is_joint = isinstance(observation, Mapping) and ACTING in observation
    return roster.latest(dict(observation)) if is_joint else roster.pack({SOLO_AGENT: observation})[0]
