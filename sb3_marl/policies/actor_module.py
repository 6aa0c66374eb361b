"""One agent's actor as an ordinary torch module, from its raw observation to its env's action."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_marl.networks.entities.hiding import BlankHidden
from sb3_marl.networks.entities.layers import without_hidden
from sb3_marl.networks.layers import index_buffer, join
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.layouts import MASK_KEY, Leaf, nest
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.spaces.tensors import ActionScale, RnnSequence
from sb3_marl.utils.validation import listing

#: A batch from a space: a tensor, or for a Dict or a Tuple, a dict or a tuple of those.
Tensors: TypeAlias = th.Tensor | Mapping[str, "Tensors"] | Sequence["Tensors"]


class ActorModule(nn.Module):
    """A copy of one agent's actor, which acts as ``predict(..., deterministic=True)`` does.

    It runs the policy's own layers on that agent's slice of the weights. They keep the batch last, so ``forward``
    transposes what goes in and what comes out.
    """

    def __init__(self, policy: MultiAgentPolicy, agent: AgentID = None) -> None:
        super().__init__()
        roster = policy.network_roster
        if agent is None and len(roster) > 1:
            raise ValueError(f"Name the agent to export: one of {listing(roster.agents)}.")
        self.agent = roster.agents[0] if agent is None else agent
        block, row = roster.locate(self.agent)
        env_space = roster.agent_spaces[self.agent][0]
        if roster.n_frames > 1 and not isinstance(env_space, spaces.Box):
            raise ValueError(
                f"Under VecFrameStack, only a Box observation can be exported, and agent {self.agent!r} has "
                f"{env_space}. Stack the frames in the env itself, so that they are part of its observation."
            )

        self.network = policy.acting_actor.copy_for(roster.index[self.agent])
        self.network.log_std = None
        self.action_head = policy.action_head
        layout = self.network.block.observation
        #: The spaces of one observation, with any Sequence or Graph padded, and of one action.
        self.observation_space = layout.padding.space
        self.action_space = self.network.block.action.space
        #: The width of the LSTM state, or 0 if there is none.
        self.state_size = self.network.rnn_size
        #: Whether the agent was trained with masks from outside its observation, so that ``forward`` needs one.
        self.needs_mask = self.agent in policy.masked_agents
        #: Where the options of a choice are entities, the observation's flags that show each.
        self.choice_flags = None if self.network.encoder is None else self.network.encoder.choice_flags()

        self.to_vectors = nn.ModuleList(OneHot(leaf) if leaf.is_one_hot else Flatten(leaf) for leaf in layout.leaves)
        self.standardize = None
        if policy.normalizer is not None and layout.size:
            self.standardize = policy.normalizer.moments[block.index].copy_for(row)
        self.blank_hidden = None if policy.blank_hidden is None else BlankHidden(layout)
        self.to_actions = ToEnvAction(roster, self.agent)
        self.to(policy.device).requires_grad_().eval()

    def forward(
        self, observation: Tensors, state: th.Tensor | None = None, action_mask: th.Tensor | None = None
    ) -> Tensors | tuple[Tensors, th.Tensor]:
        """Choose an action for each observation of a batch.

        :param observation: raw observations, with the batch first.
        :param state: ``[batch, state_size]``, for an actor with an LSTM. None or zeros start an episode.
        :param action_mask: ``[batch, options]``, for an env that puts its mask in ``info``. An agent that was
            trained with such masks needs it.
        :return: the actions. An actor with an LSTM returns ``(actions, next_state)``.
        """
        if state is not None and not self.state_size:
            raise ValueError("This actor has no LSTM, so it takes no state. Pass a mask as action_mask=...")
        if action_mask is None and self.needs_mask:
            raise ValueError(
                f"Agent {self.agent!r} was trained with action masks, so without one its action may be illegal. "
                "Pass the env's mask as action_mask=..., or a mask of ones to allow everything."
            )
        vectors, images, observed_mask = self.read(observation)
        if action_mask is not None:
            n_logits = self.network.block.action.n_logits
            if not n_logits:
                raise ValueError(f"Agent {self.agent!r} has no discrete actions to mask. Leave action_mask out.")
            _check_batch("action_mask", action_mask, (n_logits,))
        mask = observed_mask if action_mask is None else action_mask.bool()

        features, supplied, next_state = self.encode(vectors, images, state)
        outputs = self.network.decode(features, supplied, vectors.shape[2])
        layout = self.network.block.action
        mask = None if mask is None else mask.T[None]
        if self.choice_flags is not None:
            mask = without_hidden(vectors, self.choice_flags, layout.categories, mask)
        chosen = self.action_head.mode(layout, outputs, mask)[0].T
        actions = nest(self.action_space, iter(self.to_actions(chosen)))
        return actions if next_state is None else (actions, next_state[0].T)

    def encode(
        self, vectors: th.Tensor, images: Mapping[str, th.Tensor], state: th.Tensor | None
    ) -> tuple[th.Tensor, th.Tensor | None, th.Tensor | None]:
        """From the result of ``read`` to the features, any outputs that the encoder supplies, and the next state."""
        batch_size = vectors.shape[2]
        sequence = None
        if self.state_size:
            state = vectors.new_zeros(batch_size, self.state_size) if state is None else state
            _check_batch("state", state, (self.state_size,))
            sequence = RnnSequence(state.T[None])

        features = self.network.extract(vectors, images, training=False)
        supplied = next_state = None
        if self.network.encoder is not None:
            outputs = self.network.encoder(features, sequence)
            features, supplied, next_state = outputs.features, outputs.supplied, outputs.next_state
        return features, supplied, next_state

    def read(self, observation: Tensors) -> tuple[th.Tensor, dict[str, th.Tensor], th.Tensor | None]:
        """The normalised vector and the images, as a stack of one agent takes them, and the observation's own mask."""
        block = self.network.block
        layout = block.observation
        parts = []
        images = {}
        masks = []
        for leaf, place, to_vector in zip(layout.leaves, layout.places, self.to_vectors, strict=True):
            tensor = find_tensor(leaf, observation)
            if isinstance(place, slice):
                parts.append(to_vector(tensor))
            elif len(leaf.shape) == 2:
                images[place] = tensor.float()[:, None]
            else:
                images[place] = tensor.float() if layout.channels_first(leaf) else tensor.float().permute(0, 3, 1, 2)
            if layout.has_mask and leaf.path[0] == MASK_KEY and block.action.categories:
                masks.append(_as_rows(tensor).bool())
        raw = join(parts, dim=1) if parts else tensor.new_zeros(tensor.shape[0], 0, dtype=th.float32)
        raw = raw.T[None]
        vectors = raw if self.standardize is None else self.standardize(raw)
        if self.blank_hidden is not None:
            vectors = self.blank_hidden(vectors, raw)
        return vectors, {name: image[None] for name, image in images.items()}, join(masks, dim=1) if masks else None


class Flatten(nn.Module):
    """A Box or MultiBinary observation as float32 ``[batch, entries]``."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._unit = leaf.unit

    def forward(self, tensor: th.Tensor) -> th.Tensor:
        rows = _as_rows(tensor).float()
        return rows if self._unit == 1 else rows / self._unit


class OneHot(nn.Module):
    """A Discrete or MultiDiscrete observation as the joined one-hot codes of its entries."""

    #: For each column of the result, the entry that it is about, and the value that sets it.
    entries: th.Tensor
    options: th.Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        entries = np.repeat(np.arange(len(leaf.categories)), leaf.categories)
        options = np.concatenate([np.arange(count) for count in leaf.categories]) + leaf.first[entries]
        index_buffer(self, "entries", entries)
        index_buffer(self, "options", options)

    def forward(self, tensor: th.Tensor) -> th.Tensor:
        return (_as_rows(tensor).long().index_select(1, self.entries) == self.options).float()


class ToEnvAction(nn.Module):
    """From the ``[batch, size]`` action that a head has chosen, to a tensor for each leaf of the env's action space."""

    low: th.Tensor
    high: th.Tensor
    centre: th.Tensor
    reach: th.Tensor
    #: The lowest option of each choice, unless all of those are 0.
    first: th.Tensor | None

    def __init__(self, roster: Roster, agent: AgentID) -> None:
        super().__init__()
        self._layout = roster.locate(agent)[0].action
        scale = ActionScale(roster)
        for name in ("low", "high", "centre", "reach"):
            row = getattr(scale, name)[roster.columns_of(agent)][: self._layout.n_continuous]
            self.register_buffer(name, th.tensor(row).float(), persistent=False)
        first = np.concatenate([np.zeros(0, int), *(leaf.first for leaf in self._layout.leaves if not leaf.is_box)])
        self.register_buffer("first", th.tensor(first) if first.any() else None, persistent=False)
        self._dtypes = [torch_dtype(leaf) for leaf in self._layout.leaves]

    def forward(self, chosen: th.Tensor) -> list[th.Tensor]:
        values, choices = chosen[:, : self._layout.n_continuous], chosen[:, self._layout.n_continuous :].long()
        values = (values * self.reach + self.centre).maximum(self.low).minimum(self.high)
        if self.first is not None:
            choices = choices + self.first
        parts = []
        for leaf, dtype in zip(self._layout.leaves, self._dtypes, strict=True):
            if leaf.is_box:
                part, values = values[:, : leaf.space.low.size], values[:, leaf.space.low.size :]
                part = part if dtype.is_floating_point else part.round()
            else:
                part, choices = choices[:, : len(leaf.categories)], choices[:, len(leaf.categories) :]
            parts.append((part if len(leaf.shape) == 1 else part.reshape(-1, *leaf.shape)).to(dtype))
        return parts


def torch_dtype(leaf: Leaf) -> th.dtype:
    return th.from_numpy(np.zeros(0, leaf.space.dtype)).dtype


def find_tensor(leaf: Leaf, observation: Tensors) -> th.Tensor:
    """One leaf's part of a batch of observations."""
    part: Any = observation
    for key in leaf.path:
        is_there = key in part if isinstance(part, Mapping) else isinstance(part, Sequence) and key in range(len(part))
        if not is_there:
            raise ValueError(f"The observation has no entry {leaf.where}, which its space declares.")
        part = part[key]
    _check_batch(f"observation{leaf.where}", part, leaf.shape)
    return part


def _check_batch(name: str, value: object, shape: tuple[int, ...]) -> None:
    if isinstance(value, th.Tensor) and value.dim() == len(shape) + 1 and value.shape[1:] == shape:
        return
    wanted = ", ".join(map(str, ("batch", *shape)))
    found = f"one of shape {list(value.shape)}" if isinstance(value, th.Tensor) else f"a {type(value).__name__}"
    raise ValueError(f"{name} must be a tensor of shape [{wanted}], not {found}.")


def _as_rows(tensor: th.Tensor) -> th.Tensor:
    return tensor[:, None] if tensor.dim() == 1 else tensor.flatten(1)
