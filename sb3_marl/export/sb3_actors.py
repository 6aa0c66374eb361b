"""The ``predict`` of a model of Stable-Baselines3."""

from typing import Any

import torch as th
from torch import nn

from sb3_marl.export.builder import Builder, name_of
from sb3_marl.spaces.layouts import leaves_of
from sb3_marl.storage.sb3.model import SB3Model


class _Acting(nn.Module):
    def __init__(self, policy: Any, keys: list[Any]) -> None:
        super().__init__()
        self.policy, self.keys = policy, keys

    def forward(self, *tensors: th.Tensor) -> th.Tensor:
        parts = dict(zip(self.keys, tensors, strict=True))
        return self.policy._predict(parts.get(None, parts), deterministic=True)


def write_sb3_actor(add: Builder, model: SB3Model) -> None:
    keys, inputs = [], {}
    for leaf in leaves_of(model.observation_space):
        keys.append(key := leaf.path[0] if leaf.path else None)
        value = add.cast(add.input(name_of("observation", leaf), leaf.shape, leaf.space.dtype))
        if key in model._statistics:
            mean, deviation, limit = model._statistics[key]
            value = add("Clip", add("Div", add("Sub", value, mean), deviation), -limit, limit)
        inputs[value] = leaf.shape
    (leaf,) = leaves_of(model.action_space)
    action = add.reshape(add.traced(_Acting(model._policy, keys), inputs), *leaf.shape)
    if leaf.is_box:
        low, high = leaf.space.low, leaf.space.high
        if model._policy.squash_output:
            action = add("Add", add("Mul", action, (high - low) / 2), (high + low) / 2)
        action = add("Min", add("Max", action, low), high)
    add.output("action", action, leaf.shape, leaf.space.dtype)
