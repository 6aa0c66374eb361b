"""Plain MLPs, run in NumPy on views of their torch weights.

Acting is a chain of tiny operations, each of which costs torch several times what it costs NumPy. The arrays are
laid out as the tensors are, ``[agents, features, batch]``. Any other network acts in torch, as all networks train.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.backends.threads import threads_for
from sb3_marl.networks.actors import Actors, ActorStack
from sb3_marl.networks.critics import ConcatCritics, MlpCriticStack
from sb3_marl.networks.layers import EPSILON, StackedLayerNorm, StackedLayers, relu
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.stacks import AgentNetworks, StackNetwork
from sb3_marl.spaces.roster import ACTING, WAITING, JointObservation
from sb3_marl.utils.flags import all_set

ALL = slice(None)
#: NumPy's BLAS starts threads of its own for a product with more multiply-adds, whatever torch has been told.
_LARGEST_PRODUCT = 2**18
#: NumPy takes longer to convert a Python number than to compare a small array with it.
_ZERO = np.zeros((), np.float32)


class View:
    """Call it for an array that shares its memory with a module's parameter or buffer, even after that is replaced."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._tensors: Any = module._parameters if name in module._parameters else module._buffers
        self._name = name
        self._address: int | None = None

    def __call__(self) -> np.ndarray:
        tensor = self._tensors[self._name]
        if tensor.data_ptr() != self._address:
            self._address = tensor.data_ptr()
            self._array: np.ndarray = tensor.detach().numpy()
        return self._array

    def __getstate__(self) -> dict[str, Any]:
        """A copy looks at the copied tensor."""
        return {"_tensors": self._tensors, "_name": self._name, "_address": None}


class ArrayMoments:
    """What ``Moments`` does to values."""

    def __init__(self, moments: Moments) -> None:
        self._shift = View(moments, "shift")
        self._scale = View(moments, "scale")
        self._low = np.array(-moments.limit, np.float32)
        self._high = np.array(moments.limit, np.float32)

    def standardize(self, values: np.ndarray, agents: slice = ALL) -> None:
        """In place."""
        values -= self._shift()[agents]
        values *= self._scale()[agents]
        np.minimum(values, self._high, out=values)
        np.maximum(values, self._low, out=values)

    def unnormalized(self, values: np.ndarray) -> np.ndarray:
        scale = self._scale()[:, 0]
        return self._shift()[:, 0] + values / np.where(scale, scale, np.inf)


class _Layer:
    def __init__(self, module: nn.Module) -> None:
        self._weight = View(module, "weight")
        self._bias = View(module, "bias")


class _Linear(_Layer):
    def __call__(self, inputs: np.ndarray, slots: slice) -> np.ndarray:
        weight = self._weight()[slots]
        if weight.shape[1] * weight.shape[2] * inputs.shape[-1] <= _LARGEST_PRODUCT:
            outputs = weight @ inputs
        else:
            with threads_for(weight.size * inputs.shape[-1]):
                outputs = th.matmul(th.from_numpy(weight), th.from_numpy(inputs)).numpy()
        outputs += self._bias()[slots]
        return outputs


class _LayerNorm(_Layer):
    def __call__(self, inputs: np.ndarray, slots: slice) -> np.ndarray:
        centred = inputs - inputs.mean(1, keepdims=True)
        deviation = np.sqrt((centred * centred).mean(1, keepdims=True) + EPSILON)
        return self._bias()[slots] + centred / deviation * self._weight()[slots]


class _Mlp:
    """The layers of one stack."""

    def __init__(self, network: ActorStack | MlpCriticStack) -> None:
        self._first = _Linear(network.first)
        self._member_bias = None if network.member is None else View(network.member, "bias")
        self._activation: Callable[[th.Tensor], th.Tensor] = network.rest.activation
        self._steps = [(norm and _LayerNorm(norm), _Linear(linear)) for norm, linear in network.rest.steps if linear]

    def __call__(self, inputs: np.ndarray, batch_size: int, slots: slice = ALL, members: slice = ALL) -> np.ndarray:
        """From folded inputs to folded outputs."""
        hidden = self._first(inputs, slots)
        if self._member_bias is not None:
            shape = hidden.shape[:2]
            hidden = hidden.reshape(*shape, -1, batch_size) + self._member_bias()[slots, :, members]
            hidden = hidden.reshape(*shape, -1)
        for norm, linear in self._steps:
            if norm is not None:
                hidden = norm(hidden, slots)
            hidden = linear(self._activate(hidden), slots)
        return hidden

    def _activate(self, hidden: np.ndarray) -> np.ndarray:
        if self._activation is relu:
            return np.maximum(hidden, _ZERO, out=hidden)
        if type(self._activation) is nn.Tanh:
            return np.tanh(hidden, out=hidden)
        return self._activation(th.from_numpy(hidden)).numpy()


class _ArrayNetworks:
    def __init__(self, networks: AgentNetworks) -> None:
        self._networks = networks
        self._mlps = [_Mlp(network) for network in networks.networks]
        orders = (getattr(networks, f"order_{block.index}") for block in networks.roster.blocks)
        self._orders = [_indices(order) for order in orders]

    def _by_block(self, by_stack: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [
            _take_rows(join([by_stack[number] for number in numbers]), order)
            for numbers, order in zip(self._networks.stacks_of_block, self._orders, strict=True)
        ]


class ArrayActors(_ArrayNetworks):
    """What ``Actors`` gives for normalised vectors."""

    def __init__(self, actors: Actors) -> None:
        super().__init__(actors)
        self._rows = [_indices(network.rows_in_block) for network in actors.networks]
        self._log_stds = [None if network.log_std is None else View(network, "log_std") for network in actors.networks]
        #: For each agent: the number of its stack, its slot there, and its place among the slot's members.
        self._places = {
            agent: (number, slice(slot, slot + 1), slice(member, member + 1))
            for number, network in enumerate(actors.networks)
            for slot, group in enumerate(network.stack.groups)
            for member, agent in enumerate(group)
        }

    @staticmethod
    def can_run(actors: nn.Module) -> bool:
        return type(actors) is Actors and all(_is_plain(network) for network in actors.networks)

    def outputs(self, vectors: Sequence[np.ndarray]) -> list[np.ndarray]:
        batch_size = vectors[0].shape[2]
        by_stack = []
        for number, network in enumerate(self._networks.networks):
            inputs = _fold(network, _take_rows(vectors[network.block.index], self._rows[number]))
            by_stack.append(_unfold(network, self._run(number, inputs, batch_size)))
        return self._by_block(by_stack)

    def outputs_of(self, agent: int, vector: np.ndarray) -> np.ndarray:
        """One agent's outputs for its ``[1, features, batch]`` vector. No other actor runs."""
        number, slot, member = self._places[agent]
        return self._run(number, vector, vector.shape[2], slot, member)

    def _run(
        self, number: int, inputs: np.ndarray, batch_size: int, slots: slice = ALL, members: slice = ALL
    ) -> np.ndarray:
        outputs = self._mlps[number](inputs, batch_size, slots, members)
        log_std = self._log_stds[number]
        if log_std is None:
            return outputs
        return np.concatenate([outputs, log_std()[slots].repeat(outputs.shape[2], axis=2)], axis=1)


class ArrayCritics(_ArrayNetworks):
    """What ``ConcatCritics`` without actions gives for normalised vectors."""

    def __init__(self, critics: ConcatCritics) -> None:
        super().__init__(critics)
        self._rows = [_indices(network.first_rows) for network in critics.networks]

    @staticmethod
    def can_run(critics: nn.Module) -> bool:
        return type(critics) is ConcatCritics and all(_is_plain(network) for network in critics.networks)

    def values(self, observation: JointObservation, vectors: list[np.ndarray], state: np.ndarray | None) -> np.ndarray:
        """``[all agents, batch]``"""
        joint = self._joint_input(observation, vectors, state)
        batch_size = joint.shape[1]
        by_stack = []
        for network, mlp, rows in zip(self._networks.networks, self._mlps, self._rows, strict=True):
            inputs = _take_rows(joint, rows)
            if not network.has_common_scope:
                inputs = inputs.reshape(network.n_slots, -1, network.n_members * batch_size)
            by_stack.append(mlp(inputs, batch_size).reshape(-1, batch_size))
        return join(self._by_block(by_stack))

    def _joint_input(
        self, observation: JointObservation, vectors: list[np.ndarray], state: np.ndarray | None
    ) -> np.ndarray:
        """The matrix that ``JointRows`` describes."""
        alive = (observation[ACTING] | observation[WAITING] if WAITING in observation else observation[ACTING]).T
        if not all_set(alive):
            blocks = self._networks.roster.blocks
            vectors = [vector * alive[block.rows, None] for vector, block in zip(vectors, blocks, strict=True)]
        parts = [vector.reshape(-1, alive.shape[1]) for vector in vectors]
        parts.append(~alive)
        if state is not None:
            parts.append(state[0])
        return np.concatenate(parts)


def join(arrays: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
    """``np.concatenate`` without the copy when there is only one."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _is_plain(network: StackNetwork) -> bool:
    """Whether the network is a built-in MLP that reads the observation's vector as it is."""
    if network.custom or network.encoder or network.extractors or network.block.observation.image_shapes:
        return False
    return type(network.rest) is StackedLayers and all(type(norm) is StackedLayerNorm for norm in network.rest.norms)


def _indices(index_buffer: th.Tensor | None) -> np.ndarray | None:
    return None if index_buffer is None else index_buffer.cpu().numpy()


def _take_rows(array: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    return array if rows is None else array.take(rows, axis=0)


def _fold(network: StackNetwork, per_agent: np.ndarray) -> np.ndarray:
    if network.n_members == 1:
        return per_agent
    _, width, batch_size = per_agent.shape
    by_member = per_agent.reshape(network.n_slots, -1, width, batch_size)
    return by_member.swapaxes(1, 2).reshape(network.n_slots, width, -1)


def _unfold(network: StackNetwork, per_slot: np.ndarray) -> np.ndarray:
    if network.n_members == 1:
        return per_slot
    by_member = per_slot.reshape(*per_slot.shape[:2], network.n_members, -1).swapaxes(1, 2)
    return by_member.reshape(-1, *by_member.shape[2:])
