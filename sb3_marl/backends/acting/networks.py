"""The kernel on arrays, with the live weights of a policy's MLPs and the live statistics of its normalisers."""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.kernels.building import kernel
from sb3_marl.kernels.plans import Plan, dense, plan_for
from sb3_marl.networks.actors import ActorStack
from sb3_marl.networks.critics import MlpCriticStack
from sb3_marl.networks.layers import StackedLayers
from sb3_marl.networks.mlps import KernelSteps
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.stacks import AgentNetworks

ALL = slice(None)
_MOST_PLANS = 256


def why_not_plain(networks: AgentNetworks) -> str | None:
    """What keeps these from being MLPs that the kernel can run on the observation's vector as it is."""
    for network in networks.networks:
        if network.custom or network.encoder or network.extractors or network.block.observation.image_shapes:
            return "its networks are no plain MLPs"
        steps = KernelSteps()
        obstacle = steps.add([network.first, network.member, network.rest])
        if obstacle is not None:
            return obstacle
        inputs = th.empty(steps.tensors[0].shape[-1], 1, dtype=th.float32, device="cpu")
        if plan_for(steps.chain(1, steps.n_members), [inputs, *steps.tensors]) is None:
            return "its weights are not float32 on the CPU, or a layer is empty or very wide"
    return None


class ArrayMlp:
    """The layers of one stack, or of these slots and members of it. Build it anew once a weight has been replaced."""

    def __init__(self, network: ActorStack | MlpCriticStack, slots: slice = ALL, members: slice = ALL) -> None:
        self.network = network
        #: The rows that it reads: of its block's observations, or of the critics' joint input.
        self.rows = indices(network.rows_in_block if isinstance(network, ActorStack) else network.first_rows)
        self._steps = steps = KernelSteps()
        steps.add([network.first, network.member, network.rest])
        # These views keep the weights' memory alive, for as long as the kernel has its addresses.
        steps.tensors = [tensor.detach()[slots] for tensor in steps.tensors]
        if network.member is not None:
            steps.tensors[2] = steps.tensors[2][:, :, members]
            steps.n_members = steps.tensors[2].shape[2]
        log_std = getattr(network, "log_std", None)
        self._log_std = None if log_std is None else log_std.detach().numpy()[slots]
        self._stages: dict[tuple[tuple[int, ...], int], list[tuple[Plan, list[int]]]] = {}

    def __call__(self, hidden: np.ndarray, batch_size: int) -> np.ndarray:
        """From folded inputs to folded outputs."""
        hidden = np.ascontiguousarray(hidden, np.float32)
        for plan, weights in self._stages.get((hidden.shape, batch_size)) or self._plan(hidden.shape, batch_size):
            outputs = np.empty(plan.output_shape, np.float32)
            plan.forward([hidden.ctypes.data, *weights], outputs.ctypes.data)
            hidden = outputs
        if self._log_std is None:
            return hidden
        return np.concatenate([hidden, self._log_std.repeat(hidden.shape[2], axis=2)], axis=1)

    def _plan(self, input_shape: tuple[int, ...], batch_size: int) -> list[tuple[Plan, list[int]]]:
        """Each stage's plan, which checks all shapes, and the addresses of its weights."""
        stages = []
        shape = input_shape
        for chain, tensors in self._steps.stages(shape[-1], batch_size):
            plan = Plan(chain, [dense(shape), *((tensor.shape, tensor.stride()) for tensor in tensors)])
            stages.append((plan, [tensor.data_ptr() for tensor in tensors]))
            shape = plan.output_shape
        if len(self._stages) >= _MOST_PLANS:
            self._stages.clear()
        self._stages[input_shape, batch_size] = stages
        return stages


class ArrayMlps:
    """The layers of all actors, or of all critics."""

    def __init__(self, networks: AgentNetworks) -> None:
        self.stacks = [ArrayMlp(network) for network in networks.networks]
        self._networks = networks
        self._orders = [indices(getattr(networks, f"order_{block.index}")) for block in networks.roster.blocks]

    def by_block(self, by_stack: list[np.ndarray]) -> list[np.ndarray]:
        if self._networks.stacks_are_blocks:
            return by_stack
        joined = [np.concatenate([by_stack[number] for number in own]) for own in self._networks.stacks_of_block]
        return [part if order is None else part[order] for part, order in zip(joined, self._orders, strict=True)]


class ArrayMoments:
    """Views of some agents' statistics. Build it anew once they have been replaced."""

    def __init__(self, moments: Moments | None, rows: slice = ALL) -> None:
        self._moments = moments
        if moments is not None:
            self._shift = moments.shift.numpy()[rows, :, 0]
            self._scale = moments.scale.numpy()[rows, :, 0]

    def standardized(self, raw: np.ndarray) -> np.ndarray:
        """From ``[batch, agents, features]`` to ``[agents, features, batch]``."""
        if self._moments is None:
            return np.array(raw.transpose(1, 2, 0), np.float32, order="C")
        if not raw.shape[1:] == self._shift.shape == self._scale.shape:
            raise ValueError(f"Expected observations of shape {self._shift.shape} in each env, not {raw.shape[1:]}.")
        values = np.empty((*self._shift.shape, len(raw)), np.float32)
        _standardize.run(np.asarray(raw, np.float32), self._shift, self._scale, self._moments.limit, values)
        return values

    def restored(self, values: np.ndarray) -> np.ndarray:
        """``policy.to_reward_units``, for ``[agents, batch]`` values."""
        if self._moments is None:
            return values
        return self._shift + values / (self._scale if self._scale.all() else np.where(self._scale, self._scale, np.inf))


@kernel("void(Array(float32, 3, 'A', readonly=True), float32[:, :], float32[:, :], float32, float32[:, :, ::1])")
def _standardize(raw: np.ndarray, shift: np.ndarray, scale: np.ndarray, limit: np.float32, values: np.ndarray) -> None:
    n_agents, n_features, batch_size = values.shape
    for agent in range(n_agents):
        for feature in range(n_features):
            own_shift = shift[agent, feature]
            own_scale = scale[agent, feature]
            for sample in range(batch_size):
                value = (raw[sample, agent, feature] - own_shift) * own_scale
                # Written like this, the clipping lets a NaN pass.
                value = limit if value > limit else value
                values[agent, feature, sample] = -limit if value < -limit else value


class Watch:
    """Tells whether layers, weights, hooks or an activation's options have come, gone or been replaced."""

    def __init__(self, policy: nn.Module, parts: Sequence[nn.Module | None]) -> None:
        layers = list(nn.ModuleList(part for part in parts if part is not None).modules())
        hooks = [table for layer in layers for table in (layer._forward_hooks, layer._forward_pre_hooks)]
        self.has_hooks = any(hooks)
        activations = [vars(layer.activation) for layer in layers if type(layer) is StackedLayers and layer.activation]
        # torch keeps all of these in live tables, so a few passes over those tell if anything has changed.
        self._compared = [policy._modules, *(layer._modules for layer in layers if layer._modules), *activations]
        places: list[tuple[Any, str]] = [
            (table, name)
            for layer in layers
            for table in (layer._parameters, layer._buffers)
            for name, tensor in table.items()
            if tensor is not None and tensor.is_floating_point()
        ]
        self._tables = [table for table, _ in places]
        self._names = [name for _, name in places]
        self._counted = [
            *hooks,
            *(table for layer in layers if layer._parameters for table in (vars(layer), layer._parameters)),
        ]
        self._as_built = [table.copy() for table in self._compared]
        self._counts = list(map(len, self._counted))
        # While these live, no other tensor can come to lie at their addresses.
        self._held = [table[name].detach() for table, name in places]
        self._addresses = [tensor.data_ptr() for tensor in self._held]

    def has_changed(self) -> bool:
        if self._compared != self._as_built or list(map(len, self._counted)) != self._counts:
            return True
        return list(map(th.Tensor.data_ptr, map(getitem, self._tables, self._names))) != self._addresses


def indices(index_buffer: th.Tensor | None) -> np.ndarray | None:
    return None if index_buffer is None else index_buffer.cpu().numpy()
