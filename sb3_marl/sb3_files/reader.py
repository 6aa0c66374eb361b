"""Reads a zip of any SB3 release into a policy of the installed one."""

import base64
import inspect
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.utils import ConstantSchedule, get_device

from sb3_marl.hub.download import download, is_hub_address
from sb3_marl.sb3_files.model import SB3Model
from sb3_marl.sb3_files.pickles import Call, Name, Rebuilder, describe
from sb3_marl.sb3_files.vec_normalize import (
    NO_STATISTICS,
    StatisticsByKey,
    find_statistics,
    looks_normalized,
    read_statistics,
    stray_statistics,
)
from sb3_marl.storage.archive import CheckedZip, CheckpointError, File, open_zip
from sb3_marl.storage.values import find_class
from sb3_marl.utils.validation import listing

_POLICIES: dict[Name, type[BasePolicy]] = {
    Name(policy.__module__, policy.__name__): policy
    for algorithm in (DQN, PPO, SAC, TD3)
    for policy in algorithm.policy_aliases.values()
}
#: The weights that acting reads. Others may be missing from an old file.
_ACTING = re.compile(r"actor\.|q_net\.|action_net\.|log_std|(pi_)?features_extractor\.|mlp_extractor\.policy_net\.")


def is_sb3_file(file: File) -> bool:
    with open_zip(file, "checkpoint") as archive:
        return archive.is_sb3s


def read_sb3_model(
    file: File,
    device: th.device | str = "auto",
    custom_objects: Mapping[str, object] | None = None,
    vec_normalize: str | os.PathLike | None = None,
) -> tuple[SB3Model, dict[str, Any]]:
    """Return the model, and the file's entries that are plain numbers."""
    if is_hub_address(vec_normalize):
        vec_normalize = download(str(vec_normalize), is_checkpoint=False)
    if vec_normalize not in (None, NO_STATISTICS) and not Path(vec_normalize).is_file():
        raise FileNotFoundError(
            f"vec_normalize must be the file of VecNormalize.save, but there is no {vec_normalize}."
        )
    with open_zip(file, "checkpoint") as archive:
        data = archive.data
        policy = _read_policy(archive, custom_objects or {})
        name = _algorithm_name(type(policy), data)
        statistics = _statistics_for(archive, policy, vec_normalize)
    numbers = {key: value for key, value in data.items() if isinstance(value, int | float)}
    return SB3Model(name, policy.to(get_device(device)), statistics), numbers


def _statistics_for(archive: CheckedZip, policy: BasePolicy, given: str | os.PathLike | None) -> StatisticsByKey:
    """Refuse a model that shows signs of ``VecNormalize``, if its statistics are missing."""
    if given == NO_STATISTICS:
        return {}
    path = given or (archive.path and find_statistics(archive.path))
    if path:
        return read_statistics(path, policy.observation_space)
    fix = (
        "Pass the file of VecNormalize.save as vec_normalize= or --vec-normalize. If the model's observations were "
        f"not normalised, or you normalise them yourself, pass {NO_STATISTICS!r} in its place"
    )
    if _shows_vec_normalize(archive.data, policy):
        raise CheckpointError(f"it was trained under VecNormalize, and acts badly without those statistics. {fix}")
    stray = stray_statistics(archive.path) if archive.path and not isinstance(policy, ActorCriticPolicy) else None
    if stray is not None:
        raise CheckpointError(f"it does not tell whether it was trained with the statistics in {stray}. {fix}")
    return {}


def _shows_vec_normalize(data: Mapping[str, object], policy: BasePolicy) -> bool:
    if data.get("_last_original_obs") is None:
        return False
    # PPO and A2C only set that entry under VecNormalize. The off-policy algorithms always do.
    if isinstance(policy, ActorCriticPolicy):
        return True
    with suppress(CheckpointError, KeyError):  # Acting needs neither of the two entries.
        return looks_normalized(_entry(data, "_last_obs"), _entry(data, "_last_original_obs"), policy.observation_space)
    return False


def _algorithm_name(policy_class: type, data: Mapping[str, object]) -> str:
    match policy_class.__module__.split(".")[1]:
        case "common":
            return "PPO" if "clip_range" in data else "A2C"
        case "td3":
            # SB3's DDPG is its TD3 with no delay and no noise on the target's actions. A file does not name its class.
            return "DDPG" if data.get("policy_delay") == 1 and data.get("target_noise_clip") == 0 else "TD3"
        case family:
            return family.upper()


def _read_policy(archive: CheckedZip, custom_objects: Mapping[str, object]) -> BasePolicy:
    data = archive.data
    name = _entry(data, "policy_class")
    if not isinstance(name, Name) or name not in _POLICIES:
        what = f"{name.module}.{name.name}" if isinstance(name, Name) else "code"
        raise CheckpointError(f"its policy is {what}. Only those of SB3's DDPG, TD3, SAC, PPO, A2C and DQN are read")
    policy_class = _POLICIES[name]
    weights = _modernized(archive.state_dict("policy"))
    observation_space = _entry(data, "observation_space")
    action_space = _entry(data, "action_space")
    if isinstance(observation_space, Call) or isinstance(action_space, Call):
        raise CheckpointError("it holds code in place of a space")

    # Old releases stored arguments that are gone. The widths are read off the weights, however they were written.
    known = inspect.signature(policy_class).parameters.keys() - {"optimizer_class", "optimizer_kwargs"}
    stored = {"use_sde": data.get("use_sde", False), **_entry(data, "policy_kwargs"), "net_arch": _net_arch(weights)}
    kwargs = {key: _argument(key, value, custom_objects) for key, value in stored.items() if key in known}
    if "ortho_init" in known:
        kwargs["ortho_init"] = False
    with th.random.fork_rng(devices=[]):  # Networks draw their initial weights from the global generator.
        policy = policy_class(observation_space, action_space, ConstantSchedule(0.0), **kwargs)
    missing = [key for key in policy.load_state_dict(weights, strict=False).missing_keys if _ACTING.match(key)]
    if missing:
        raise CheckpointError(f"it lacks the weights {listing(missing)}")
    return policy


def _entry(data: Mapping[str, object], key: str) -> Any:
    """Return an entry of the file's JSON. SB3 pickles those that are not plain values."""
    value = data[key]
    if isinstance(value, dict) and ":serialized:" in value:
        return Rebuilder().value(describe(base64.b64decode(value[":serialized:"])))
    return value


def _argument(key: str, value: object, custom_objects: Mapping[str, object]) -> Any:
    """Turn a stored argument of the policy into one that can be passed."""
    if key in custom_objects:
        return custom_objects[key]
    if isinstance(value, Name):
        return find_class(value.module, value.name, key)
    if isinstance(value, Call):
        raise CheckpointError(f"its {key} is stored as code, which is not run. Pass custom_objects={{{key!r}: ...}}")
    if isinstance(value, dict):
        return {name: _argument(name, item, custom_objects) for name, item in value.items()}
    return value


def _modernized(weights: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
    """Rename an old actor-critic's weights to today's names.

    Before SB3 1.8, the policy and the value network could begin with shared layers, and had one features extractor.
    Each now gets its own copy of the shared layers, in front of its other layers.
    """
    # Every shared layer is followed by its activation, which takes an index too.
    n_shared_modules = 2 * len(_widths(weights, "mlp_extractor.shared_net"))
    result = {}
    for key, tensor in weights.items():
        match = re.fullmatch(r"mlp_extractor\.(\w+)_net\.(\d+)(\.\w+)", key)
        if match is None:
            result[key] = tensor
            continue
        network, index, parameter = match.groups()
        if network == "shared":
            result[f"mlp_extractor.policy_net.{index}{parameter}"] = tensor
            result[f"mlp_extractor.value_net.{index}{parameter}"] = tensor
        else:
            result[f"mlp_extractor.{network}_net.{n_shared_modules + int(index)}{parameter}"] = tensor
    extractor = {f"pi_{key}": tensor for key, tensor in result.items() if key.startswith("features_extractor.")}
    return extractor | result


def _net_arch(weights: dict[str, th.Tensor]) -> list[int] | dict[str, list[int]]:
    if "action_net.weight" in weights:
        return {"pi": _widths(weights, "mlp_extractor.policy_net"), "vf": _widths(weights, "mlp_extractor.value_net")}
    q_network = _widths(weights, "q_net.q_net")
    if q_network:
        return q_network[:-1]
    actor = _widths(weights, "actor.latent_pi") or _widths(weights, "actor.mu")[:-1]
    return {"pi": actor, "qf": _widths(weights, "critic.qf0")[:-1]}


def _widths(weights: dict[str, th.Tensor], network: str) -> list[int]:
    layers = [tensor for key, tensor in weights.items() if re.fullmatch(rf"{network}\.\d+\.weight", key)]
    return [len(tensor) for tensor in layers if tensor.dim() == 2]  # An activation may have weights too.
