"""From a zip of any SB3 release to a policy of the installed one."""

import base64
import inspect
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.utils import ConstantSchedule, get_device

from sb3_marl.storage.archive import CheckedZip, CheckpointError, File, open_zip
from sb3_marl.storage.sb3.model import SB3Model
from sb3_marl.storage.sb3.pickles import Call, Name, Rebuilder, describe
from sb3_marl.storage.sb3.vec_normalize import find_statistics, read_statistics
from sb3_marl.storage.values import find_class
from sb3_marl.utils.validation import listing

_POLICIES: dict[Name, Any] = {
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
    custom_objects: Mapping[str, Any] | None = None,
    vec_normalize: str | os.PathLike | None = None,
) -> tuple[SB3Model, dict[str, Any]]:
    """The model, and the file's entries that are plain numbers."""
    if vec_normalize is not None and not Path(vec_normalize).is_file():
        raise FileNotFoundError(
            f"vec_normalize must be the file of VecNormalize.save, but there is no {vec_normalize}."
        )
    with open_zip(file, "checkpoint") as archive:
        data, policy = archive.data, _policy(archive, custom_objects or {})
        path = vec_normalize or (archive.path and find_statistics(archive.path))
        statistics = read_statistics(path, policy.observation_space) if path else {}
    name = _algorithm_name(type(policy), data)
    # The off-policy algorithms set this entry with or without VecNormalize, so their files do not tell.
    if not path and name in ("PPO", "A2C") and data.get("_last_original_obs") is not None:
        warnings.warn(
            "This model was trained under VecNormalize, and may act badly without its statistics. Pass their file as "
            "vec_normalize=, or as --vec-normalize.",
            stacklevel=3,
        )
    numbers = {key: value for key, value in data.items() if isinstance(value, int | float)}
    return SB3Model(name, policy.to(get_device(device)), statistics), numbers


def _algorithm_name(policy_class: type, data: Mapping[str, Any]) -> str:
    match policy_class.__module__.split(".")[1]:
        case "common":
            return "PPO" if "clip_range" in data else "A2C"
        case "td3":
            # SB3's DDPG is its TD3 with no delay and no noise on the target's actions. A file does not name its class.
            return "DDPG" if data.get("policy_delay") == 1 and data.get("target_noise_clip") == 0 else "TD3"
        case family:
            return family.upper()


def _policy(archive: CheckedZip, custom_objects: Mapping[str, Any]) -> Any:
    data = archive.data
    if not isinstance(name := _entry(data, "policy_class"), Name) or name not in _POLICIES:
        what = f"{name.module}.{name.name}" if isinstance(name, Name) else "code"
        raise CheckpointError(f"its policy is {what}. Only those of SB3's DDPG, TD3, SAC, PPO, A2C and DQN are read")
    policy_class, weights = _POLICIES[name], _modernized(archive.state_dict("policy"))
    observation_space, action_space = (_entry(data, key) for key in ("observation_space", "action_space"))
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
    if missing := [key for key in policy.load_state_dict(weights, strict=False).missing_keys if _ACTING.match(key)]:
        raise CheckpointError(f"it lacks the weights {listing(missing)}")
    return policy


def _entry(data: Mapping[str, Any], key: str) -> Any:
    if isinstance(value := data[key], dict) and ":serialized:" in value:
        return Rebuilder().value(describe(base64.b64decode(value[":serialized:"])))
    return value


def _argument(key: str, value: Any, custom_objects: Mapping[str, Any]) -> Any:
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
    """Before 1.8, an actor-critic's two sides could begin with shared layers, and had one features extractor."""
    result, n_shared = {}, 2 * len(_widths(weights, "mlp_extractor.shared_net"))
    for key, tensor in weights.items():
        if not (match := re.fullmatch(r"mlp_extractor\.(\w+)_net\.(\d+)(\.\w+)", key)):
            result[key] = tensor
            continue
        side, place, rest = match.groups()
        for copy in ("policy", "value") if side == "shared" else (side,):
            result[f"mlp_extractor.{copy}_net.{int(place) + n_shared * (side != 'shared')}{rest}"] = tensor
    return {f"pi_{key}": tensor for key, tensor in result.items() if key.startswith("features_extractor.")} | result


def _net_arch(weights: dict[str, th.Tensor]) -> Any:
    if "action_net.weight" in weights:
        return {"pi": _widths(weights, "mlp_extractor.policy_net"), "vf": _widths(weights, "mlp_extractor.value_net")}
    if widths := _widths(weights, "q_net.q_net"):
        return widths[:-1]
    actor = _widths(weights, "actor.latent_pi") or _widths(weights, "actor.mu")[:-1]
    return {"pi": actor, "qf": _widths(weights, "critic.qf0")[:-1]}


def _widths(weights: dict[str, th.Tensor], network: str) -> list[int]:
    layers = [tensor for key, tensor in weights.items() if re.fullmatch(rf"{network}\.\d+\.weight", key)]
    return [len(tensor) for tensor in layers if tensor.dim() == 2]  # An activation may have weights too.
