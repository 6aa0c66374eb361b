"""Plain MLPs act in NumPy, on views of their torch weights.

Acting is a chain of tiny operations, each of which costs torch several times what it costs NumPy. The arrays are laid
out as the tensors are, ``[agents, features, batch]``, and the random numbers are those that the heads would draw.
"""

from collections.abc import KeysView, Sequence
from typing import Any, cast

import numpy as np
import torch as th
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from sb3_marl.backends.rollouts import Acted, ActingPolicy, Request, RnnState
from sb3_marl.backends.threads import LARGE_WORK, threads_for
from sb3_marl.networks.actors import Actors, ActorStack
from sb3_marl.networks.critics import ConcatCritics, Critics, MlpCriticStack
from sb3_marl.networks.heads import HALF_LOG_TAU, LOG_STD_RANGE, GaussianHead, Head, QHead
from sb3_marl.networks.layers import EPSILON, MASKED, MemberBias, StackedLayerNorm, StackedLayers, StackedLinear
from sb3_marl.networks.normalizers import Moments
from sb3_marl.networks.stacks import AgentNetworks
from sb3_marl.spaces.layouts import VECTOR, ActionLayout
from sb3_marl.spaces.roster import ACTING, STATE, WAITING, AgentID, Block, JointObservation, all_set
from sb3_marl.utils.declines import Declines

_ALL = slice(None)
_PLAIN_LAYERS = (StackedLinear, MemberBias, StackedLayerNorm)
#: NumPy's BLAS starts threads of its own for a product with more multiply-adds, whatever torch has been told.
_LARGEST_PRODUCT = 2**18
#: NumPy takes longer to convert a Python number than to compare a small array with it.
_ZERO, _LOW, _HIGH = (np.array(number, np.float32) for number in (0, -Moments.limit, Moments.limit))


class _Views:
    """Call it for arrays that share their memory with these parameters or buffers, even after one is replaced.

    :param rows: the part of each tensor's first axis to give.
    """

    def __init__(self, tensors: Sequence[tuple[nn.Module, str]], rows: slice = _ALL) -> None:
        self._places: list[tuple[dict[str, Any], str]] = [
            (owner._parameters if name in owner._parameters else owner._buffers, name) for owner, name in tensors
        ]
        self._rows = rows
        self._addresses: list[int] = []

    def __call__(self) -> list[np.ndarray]:
        addresses = [table[name].data_ptr() for table, name in self._places]
        if addresses != self._addresses:
            self._addresses = addresses
            self._arrays = [table[name].detach().numpy()[self._rows] for table, name in self._places]
        return self._arrays


class _Mlp:
    """The layers of one stack, or of these slots and members of it."""

    def __init__(self, network: ActorStack | MlpCriticStack, slots: slice = _ALL, members: slice = _ALL) -> None:
        self.network = network
        self._members = members
        #: The rows that it reads: of its block's observations, or of the critics' joint input.
        self.rows = _indices(network.rows_in_block if isinstance(network, ActorStack) else network.first_rows)
        self._activation = network.rest.activation
        self._has_members = network.member is not None
        self._has_norms = len(network.rest.norms) > 0
        self._has_log_std = getattr(network, "log_std", None) is not None
        self._depth = 1 + len(network.rest.linears)
        layers = [network.first, network.member, *(layer for step in network.rest.steps for layer in step)]
        tensors: list[tuple[Any, str]] = [
            (layer, name) for layer in layers for name in ("weight", "bias") if hasattr(layer, name)
        ]
        self._weights = _Views([*tensors, (network, "log_std")] if self._has_log_std else tensors, slots)

    def __call__(self, hidden: np.ndarray, batch_size: int) -> np.ndarray:
        """From folded inputs to folded outputs."""
        weights = iter(self._weights())
        for depth in range(self._depth):
            if depth and self._has_norms:
                centred = hidden - hidden.mean(1, keepdims=True)
                deviation = np.sqrt((centred * centred).mean(1, keepdims=True) + EPSILON)
                hidden = centred / deviation * next(weights) + next(weights)
            if depth and self._activation is None:
                np.maximum(hidden, _ZERO, out=hidden)
            elif depth and type(self._activation) is nn.Tanh:
                np.tanh(hidden, out=hidden)
            elif depth and self._activation is not None:
                hidden = self._activation(th.from_numpy(hidden)).numpy()

            weight = next(weights)
            if weight.shape[1] * weight.shape[2] * hidden.shape[-1] <= _LARGEST_PRODUCT:
                hidden = weight @ hidden
            else:
                with threads_for(weight.size * hidden.shape[-1]):
                    hidden = th.matmul(th.from_numpy(weight), th.from_numpy(hidden)).numpy()
            hidden += next(weights)
            if self._has_members and not depth:
                shape = hidden.shape[:2]
                member_bias = next(weights)[:, :, self._members]
                hidden = (hidden.reshape(*shape, -1, batch_size) + member_bias).reshape(*shape, -1)
        if self._has_log_std:
            return np.concatenate([hidden, next(weights).repeat(hidden.shape[2], axis=2)], axis=1)
        return hidden


class _Mlps:
    """The layers of all actors, or of all critics."""

    def __init__(self, networks: AgentNetworks) -> None:
        self.stacks = [_Mlp(network) for network in networks.networks]
        self._networks = networks
        self._orders = [_indices(getattr(networks, f"order_{block.index}")) for block in networks.roster.blocks]

    def by_block(self, by_stack: list[np.ndarray]) -> list[np.ndarray]:
        if self._networks.stacks_are_blocks:
            return by_stack
        joined = [np.concatenate([by_stack[number] for number in own]) for own in self._networks.stacks_of_block]
        return [part if order is None else part[order] for part, order in zip(joined, self._orders, strict=True)]


class NumpyActing:
    """A ``RolloutBackend`` for the built-in MLPs and heads, on small batches on the CPU."""

    def __init__(self) -> None:
        self._declines = Declines()
        self._built_for: tuple[Actors | None, Critics | None] = None, None
        self._tables: list[dict | KeysView] = []
        self._tables_as_built: list[dict | set] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a policy makes views of its own weights."""
        return NumpyActing, ()

    def act(
        self, policy: ActingPolicy, observation: JointObservation, rnn_state: RnnState, request: Request
    ) -> Acted | None:
        with_extras = request.with_critics and bool(policy.extras)
        actors, critics = self._built_for
        has_changed = policy.acting_actor is not actors or self._tables != self._tables_as_built
        if has_changed or (with_extras and policy.acting_critics is not critics):
            actors, critics = self._built_for = policy.acting_actor, policy.acting_critics
            self._build(policy, actors, critics)
        batch_size = len(observation[ACTING])
        reason = self._obstacle
        if reason is None and (rnn_state or (with_extras and critics is None)):
            reason = "this step needs LSTMs, or other extras than a critic's values"
        if reason is None and (not self._first_layer["bias"].is_cpu or policy.acting_cost * batch_size >= LARGE_WORK):
            reason = "it is on a GPU, or the batch is large"
        if reason is not None:
            self._declines.log(f"The policy acts in torch, and not in NumPy, because {reason}.")
            return None
        if request.only is not None:
            return self._act_alone(policy, observation, request), {}, rnn_state

        blocks = policy.roster.blocks
        vectors = [_standardized(observation[block.keys[VECTOR]], self._statistics[block.index]) for block in blocks]
        actions = []
        log_probs = []
        for block, outputs in zip(blocks, self._outputs(vectors, batch_size), strict=True):
            mask = observation[block.mask_key] if block.mask_key else None
            mask = None if mask is None or all_set(mask) else mask.transpose(1, 2, 0)
            chosen = _choose(policy.action_head, block.action, outputs, mask, request)
            actions.append(chosen.reshape(-1, batch_size))
            if with_extras:
                log_probs.append(_log_prob(block.action, outputs, mask, chosen))
        joint = np.ascontiguousarray((actions[0] if len(blocks) == 1 else np.concatenate(actions)).T)
        if not with_extras:
            return joint, {}, rnn_state
        extras = {"values": self._values(policy, observation, vectors).T, "log_probs": np.concatenate(log_probs).T}
        return joint, extras, rnn_state

    def _act_alone(self, policy: ActingPolicy, observation: JointObservation, request: Request) -> np.ndarray:
        """One agent's ``[batch, action]``. No other actor runs."""
        if request.only not in self._alone:
            self._alone[request.only] = _parts_of_agent(policy, request.only)
        block, rows, statistics, mlp = self._alone[request.only]
        vector = _standardized(observation[block.keys[VECTOR]][:, rows], statistics)
        mask = observation[block.mask_key] if block.mask_key else None
        mask = None if mask is None or all_set(mask) else mask[:, rows].transpose(1, 2, 0)
        return _choose(policy.action_head, block.action, mlp(vector, vector.shape[2]), mask, request)[0].T

    def _outputs(self, vectors: list[np.ndarray], batch_size: int) -> list[np.ndarray]:
        """What ``Actors`` gives."""
        by_stack = []
        for mlp in self._actors.stacks:
            network = mlp.network
            inputs = vectors[network.block.index] if mlp.rows is None else vectors[network.block.index][mlp.rows]
            if network.n_members == 1:
                by_stack.append(mlp(inputs, batch_size))
                continue
            n_rows, width, _ = inputs.shape
            folded = inputs.reshape(network.n_slots, -1, width, batch_size).swapaxes(1, 2)
            outputs = mlp(folded.reshape(network.n_slots, width, -1), batch_size)
            by_member = outputs.reshape(network.n_slots, -1, network.n_members, batch_size).swapaxes(1, 2)
            by_stack.append(by_member.reshape(n_rows, -1, batch_size))
        return self._actors.by_block(by_stack)

    def _values(self, policy: ActingPolicy, observation: JointObservation, vectors: list[np.ndarray]) -> np.ndarray:
        """The critics' ``[all agents, batch]`` values, in the env's reward units. Only plain critics run in NumPy."""
        if self._critics is None:
            assert policy.acting_critics is not None
            with th.inference_mode(), threads_for(policy.training_cost * vectors[0].shape[2]):
                observations = policy.normalized(policy.tensors(observation))
                return policy.to_reward_units(policy.acting_critics(observations, [])).numpy()

        # The joint input, which ``JointRows`` describes.
        alive = (observation[ACTING] | observation[WAITING] if WAITING in observation else observation[ACTING]).T
        batch_size = alive.shape[1]
        if not all_set(alive):
            vectors = [
                part * alive[block.rows, None] for part, block in zip(vectors, policy.roster.blocks, strict=True)
            ]
        state = [_standardized(observation[STATE][:, None], self._statistics[-1])[0]] if policy.uses_state else []
        joint = np.concatenate([*(part.reshape(-1, batch_size) for part in vectors), ~alive, *state])

        by_stack = []
        for mlp in self._critics.stacks:
            inputs = joint if mlp.rows is None else joint.take(mlp.rows, axis=0)
            if not mlp.network.has_common_scope:
                inputs = inputs.reshape(mlp.network.n_slots, -1, mlp.network.n_members * batch_size)
            by_stack.append(mlp(inputs, batch_size).reshape(-1, batch_size))
        values = np.concatenate(self._critics.by_block(by_stack))
        if self._value_units is None:
            return values
        shift, scale = self._value_units()
        return shift[:, 0] + values / np.where(scale[:, 0], scale[:, 0], np.inf)

    def _build(self, policy: ActingPolicy, actors: Actors, critics: Critics | None) -> None:
        normalizer = policy.normalizer
        moments = [] if normalizer is None else [part for part in (*normalizer.moments, normalizer.state) if part]
        layers = list(nn.ModuleList(part for part in (actors, critics, normalizer) if part is not None).modules())
        hooks = [_global_forward_hooks, _global_forward_pre_hooks]
        hooks += [table for layer in layers for table in (layer._forward_hooks, layer._forward_pre_hooks)]
        # torch keeps hooks, layers and weights in these live tables, so one comparison tells if any has come or gone.
        self._tables = [*hooks, cast(nn.Module, policy)._modules, *(layer._modules for layer in layers)]
        self._tables += [layer._parameters.keys() for layer in layers if layer._parameters]
        self._tables_as_built = [table.copy() if isinstance(table, dict) else set(table) for table in self._tables]

        self._obstacle = None
        if any(hooks):
            self._obstacle = "a forward hook is set"
        elif (
            type(actors) is not Actors
            or not _are_plain(actors)
            or type(policy.action_head) not in (Head, GaussianHead, QHead)
        ):
            self._obstacle = "its actors are no plain MLPs with a built-in head"
        elif policy.blank_hidden is not None or any(type(part) is not Moments for part in moments):
            self._obstacle = "its observations are not just standardised"
        elif critics is not None and policy.extras != ("values", "log_probs"):
            self._obstacle = "it has extras of its own"
        if self._obstacle is not None:
            return

        self._actors = _Mlps(actors)
        #: Its tensors tell the device, quicker than the policy does.
        self._first_layer: dict[str, Any] = actors.networks[0].first._parameters
        self._critics = _Mlps(critics) if type(critics) is ConcatCritics and _are_plain(critics) else None
        #: For each block, and then for the env's state.
        self._statistics = [_shift_and_scale(part) for part in moments] or [None] * len(policy.roster.blocks)
        self._value_units = None if critics is None else _shift_and_scale(policy.value_moments)
        self._alone: dict[AgentID, tuple[Block, slice, _Views | None, _Mlp]] = {}


def _shift_and_scale(moments: Moments | None, rows: slice = _ALL) -> _Views | None:
    return None if moments is None else _Views([(moments, "shift"), (moments, "scale")], rows)


def _parts_of_agent(policy: ActingPolicy, agent: AgentID) -> tuple[Block, slice, _Views | None, _Mlp]:
    """The agent's block and its row there, its observation statistics, and its actor."""
    block, row = policy.roster.locate(agent)
    network, slot, member = policy.acting_actor.locate(policy.roster.index[agent])
    rows = slice(row, row + 1)
    moments = None if policy.normalizer is None else policy.normalizer.moments[block.index]
    return block, rows, _shift_and_scale(moments, rows), _Mlp(network, slice(slot, slot + 1), slice(member, member + 1))


def _standardized(raw: np.ndarray, statistics: _Views | None) -> np.ndarray:
    """From ``[batch, agents, features]`` to ``[agents, features, batch]``."""
    values = np.array(raw.transpose(1, 2, 0), np.float32, order="C")
    if statistics is not None:
        shift, scale = statistics()
        values -= shift
        values *= scale
        np.minimum(values, _HIGH, out=values)
        np.maximum(values, _LOW, out=values)
    return values


def _choose(
    head: Head, layout: ActionLayout, outputs: np.ndarray, mask: np.ndarray | None, request: Request
) -> np.ndarray:
    """The head's ``sample`` or ``mode``."""
    generator = request.generator
    parts = []
    if layout.n_continuous:
        values = outputs[:, : layout.n_continuous]
        if request.sample and type(head) is GaussianHead:
            log_stds = np.minimum(np.maximum(outputs[:, layout.width :], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
            values = values + np.exp(log_stds) * th.randn(values.shape, generator=generator).numpy()
        parts.append(np.tanh(values) if head.squash else values)
    if layout.categories:
        scores = outputs[:, layout.n_continuous : layout.width]
        epsilon, temperature = request.exploration if type(head) is QHead else (0.0, 1.0)
        if request.sample and temperature:
            uniform = th.rand(scores.shape, generator=generator).numpy()
            logits = scores if temperature == 1 else scores / temperature
            scores = logits - np.log(-np.log(np.maximum(uniform, 1e-20)))
        elif request.sample:
            draws = th.rand(len(scores), 1 + layout.n_logits, scores.shape[2], generator=generator).numpy()
            scores = np.where(draws[:, :1] < epsilon, draws[:, 1:], scores)
        if mask is not None:
            scores = np.where(mask, scores, MASKED)
        parts += [scores[:, options].argmax(1, keepdims=True).astype(np.float32) for options in layout.choices]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _log_prob(layout: ActionLayout, outputs: np.ndarray, mask: np.ndarray | None, actions: np.ndarray) -> np.ndarray:
    """``GaussianHead.log_prob``"""
    n_continuous = layout.n_continuous
    terms = []
    if n_continuous:
        log_stds = np.minimum(np.maximum(outputs[:, layout.width :], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
        deviations = (actions[:, :n_continuous] - outputs[:, :n_continuous]) * np.exp(-log_stds)
        terms.append((-0.5 * deviations * deviations - log_stds - HALF_LOG_TAU).sum(1))
    scores = outputs[:, n_continuous : layout.width]
    if mask is not None:
        scores = np.where(mask, scores, MASKED)
    for column, options in enumerate(layout.choices, n_continuous):
        logits = scores[:, options] - scores[:, options].max(1, keepdims=True)
        chosen = logits[np.arange(len(logits))[:, None], actions[:, column].astype(np.intp), np.arange(logits.shape[2])]
        terms.append(chosen - np.log(np.exp(logits).sum(1)))
    return sum(terms[1:], terms[0])


def _are_plain(networks: AgentNetworks) -> bool:
    """Whether all stacks are built-in MLPs that read the observation's vector as it is."""
    for network in networks.networks:
        if network.custom or network.encoder or network.extractors or network.block.observation.image_shapes:
            return False
        if type(network.rest) is not StackedLayers:
            return False
        layers = network.first, network.member, *network.rest.norms, *network.rest.linears
        if any(type(layer) not in _PLAIN_LAYERS for layer in layers if layer is not None):
            return False
    return True


def _indices(index_buffer: th.Tensor | None) -> np.ndarray | None:
    return None if index_buffer is None else index_buffer.cpu().numpy()
