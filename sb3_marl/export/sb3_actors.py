"""The deterministic ``predict`` of a model of Stable-Baselines3, as a torch module."""

import copy

import numpy as np
import torch as th
from torch import nn

from sb3_marl.policies.actor_module import Tensors, find_tensor, torch_dtype
from sb3_marl.sb3_files.model import SB3Model
from sb3_marl.spaces.layouts import leaves_of


class SB3ActorModule(nn.Module):
    """A copy of the model's policy on the CPU, between its ``VecNormalize`` statistics and its action's bounds."""

    def __init__(self, model: SB3Model) -> None:
        super().__init__()
        self.observation_space = model.observation_space
        self.action_space = model.action_space
        self.state_size = 0
        # A distribution holds tensors from its last use, which deepcopy refuses. Acting replaces or ignores them.
        distributions = [module.action_dist for module in model._policy.modules() if hasattr(module, "action_dist")]
        memo = {id(distribution): copy.copy(distribution) for distribution in distributions}
        self.policy = copy.deepcopy(model._policy, memo).cpu()
        self._statistics = model._statistics
        self._observation_leaves = leaves_of(model.observation_space)
        (self._action_leaf,) = leaves_of(model.action_space)
        self._action_dtype = torch_dtype(self._action_leaf)
        self.eval()

    def forward(self, observation: Tensors) -> th.Tensor:
        parts = {}
        for leaf in self._observation_leaves:
            key = str(leaf.path[0]) if leaf.path else None
            part = find_tensor(leaf, observation).float()
            if key in self._statistics:
                mean, deviation, limit = self._statistics[key]
                part = ((part - _constant(mean)) / _constant(deviation)).clamp(-limit, limit)
            parts[key] = part
        inputs = parts.get(None, parts)

        leaf = self._action_leaf
        actions = self.policy._predict(inputs, deterministic=True).reshape(-1, *leaf.shape)  # type: ignore[arg-type]
        if leaf.is_box:
            low = _constant(leaf.space.low)
            high = _constant(leaf.space.high)
            if self.policy.squash_output:
                actions = actions * ((high - low) / 2) + (high + low) / 2
            actions = actions.maximum(low).minimum(high)
        return actions.to(self._action_dtype)


def _constant(array: np.ndarray) -> th.Tensor:
    return th.tensor(array, dtype=th.float32)
