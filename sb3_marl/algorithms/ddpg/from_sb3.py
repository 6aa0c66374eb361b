"""Starts an independent learner from the networks of SB3's DDPG or TD3."""

import inspect
import os
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_marl.algorithms.ddpg.maddpg import MADDPG
from sb3_marl.backends.distributed.files import checkpoint_for
from sb3_marl.envs.contract import roster_of
from sb3_marl.envs.make import as_vec_env
from sb3_marl.policies.agent_weights import agent_weights
from sb3_marl.sb3_files.model import SB3Model
from sb3_marl.sb3_files.reader import is_sb3_file, read_sb3_model
from sb3_marl.spaces.roster import SOLO_AGENT, Roster
from sb3_marl.storage.archive import CheckpointError, File
from sb3_marl.training import checkpoints
from sb3_marl.utils.validation import check_keys

_KEPT_SETTINGS = ("gamma", "tau", "batch_size", "buffer_size", "learning_rate", "n_steps")
_KEPT_BY_TD3 = ("policy_delay", "target_policy_noise", "target_noise_clip")
#: How many observations the file's statistics count as. The critics were trained on them, so they should barely move.
_WEIGHT_OF_STATISTICS = 1e9


def load_ours_or_sb3s(
    cls: type[MADDPG],
    path: File,
    env: Any = None,
    device: th.device | str = "auto",
    custom_objects: dict[str, Any] | None = None,
    print_system_info: bool = False,
    force_reset: bool = True,
    *,
    vec_normalize: str | os.PathLike | None = None,
    **kwargs: Any,
) -> MADDPG:
    """As ``MADDPG.load``. From a file of SB3's DDPG or TD3, every agent of ``env`` gets the actor and the critics.

    :param vec_normalize: the statistics that go with such a file, if they are not in its RL Zoo folder.
    """
    path = checkpoint_for(path, device, kwargs)
    if not is_sb3_file(path):
        if vec_normalize is not None:
            raise ValueError("vec_normalize is for SB3's files. This one holds its own statistics: leave it out.")
        return checkpoints.load(cls, path, env, device, custom_objects, print_system_info, force_reset, kwargs)
    check_keys(f"{cls.__name__}.load", kwargs, inspect.signature(cls).parameters)
    source, numbers = read_sb3_model(path, "cpu", custom_objects, vec_normalize)
    venv = None if env is None else as_vec_env(env)
    own_roster = Roster({SOLO_AGENT: (source.observation_space, source.action_space)}, solo=True)
    roster = own_roster if venv is None else roster_of(venv)
    _check_fit(source, roster)

    kept = (*_KEPT_SETTINGS, *_KEPT_BY_TD3) if source.algorithm_name == "TD3" else _KEPT_SETTINGS
    settings = {"policy": "MlpPolicy", "n_steps": 1, **{name: numbers[name] for name in kept if name in numbers}}
    settings |= kwargs | {"policy_kwargs": _policy_kwargs(source) | kwargs.get("policy_kwargs", {})}
    with th.random.fork_rng(devices=[]):  # New networks draw their weights from the global generator.
        model = checkpoints.construct(cls, roster, settings, device)
    for agent in roster.agents:
        _copy_networks(source, model, agent)
    model._warm_start()
    if venv is not None:
        model.set_env(venv)
        venv.seed(model.seed)
    return model


def _check_fit(source: SB3Model, roster: Roster) -> None:
    if source.algorithm_name not in ("DDPG", "TD3"):
        raise CheckpointError(
            f"This is a model of SB3's {source.algorithm_name}, and only DDPG's and TD3's can go on learning here. "
            "To act with it, use sb3_marl.load(path) without an env."
        )
    if type(source._policy.actor.features_extractor) is not FlattenExtractor:  # type: ignore[union-attr]
        raise CheckpointError("Only SB3's MlpPolicy can go on learning here. To act with it, use sb3_marl.load(path).")
    for agent, (observation_space, action_space) in roster.agent_spaces.items():
        if observation_space.shape != source.observation_space.shape or action_space != source.action_space:
            raise ValueError(
                f"The SB3 model has the spaces {source.observation_space} and {source.action_space}, but agent "
                f"{agent!r} has {observation_space} and {action_space}. Use an env whose agents all have the model's."
            )


def _policy_kwargs(source: SB3Model) -> dict[str, Any]:
    policy: Any = source._policy
    return {
        "net_arch": policy.net_arch,
        "activation_fn": policy.activation_fn,
        "n_critics": policy.critic.n_critics,
        "normalize_observations": bool(source._statistics),
        "normalize_rewards": False,
    }


@th.no_grad()
def _copy_networks(source: SB3Model, model: MADDPG, agent: Any) -> None:
    policy: Any = source._policy
    critics = {
        f"{twin}.{name}": t for twin, q in enumerate(policy.critic.q_networks) for name, t in _renamed(q).items()
    }
    weights = {"actor": _renamed(policy.actor.mu), "critic": critics}
    for mean, deviation, _ in source._statistics.values():
        mean, deviation = mean.reshape(-1, 1), deviation.reshape(-1, 1)
        sums = _WEIGHT_OF_STATISTICS * np.hstack([np.ones_like(mean), mean, mean**2 + deviation**2])
        statistics = {"sums": sums, "shift": mean, "scale": 1 / deviation}
        weights["actor"] |= {f"statistics.{name}": th.as_tensor(array) for name, array in statistics.items()}
    for network, given in weights.items():
        for target in agent_weights(model.policy, agent, network):
            for name, tensor in target.items():
                # SB3's networks are not told whom they serve.
                value = th.zeros_like(tensor) if "member." in name else given.get(name)
                if value is None or value.shape != tensor.shape:
                    raise ValueError(
                        f"The SB3 model's {network} does not fit these settings, at {name!r}. Leave out critic_scope, "
                        "and the policy_kwargs that change the networks."
                    )
                tensor.copy_(value)


def _renamed(network: nn.Sequential) -> dict[str, th.Tensor]:
    weights: dict[str, th.Tensor] = {}
    for depth, layer in enumerate(module for module in network if isinstance(module, nn.Linear)):
        name = f"rest.linears.{depth - 1}" if depth else "first"
        weights |= {f"{name}.weight": layer.weight, f"{name}.bias": layer.bias[:, None]}
    return weights
