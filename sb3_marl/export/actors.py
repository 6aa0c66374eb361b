"""One agent's ``predict``, from its raw observation to the env's action."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_marl.export.builder import Builder, Value, name_of
from sb3_marl.export.layers import SlotWriter
from sb3_marl.networks.extractors import extractor_input
from sb3_marl.networks.heads import FORBIDDEN
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.action_scale import ActionScale
from sb3_marl.spaces.layouts import MASK_KEY, ActionLayout, ObservationLayout
from sb3_marl.spaces.roster import AgentID, Block


class _Observation(NamedTuple):
    vector: Value | None
    #: From 0 to 255, with their channels first.
    images: list[Value]
    mask: Value | None


def write_actor(add: Builder, policy: MultiAgentPolicy, agent: AgentID, with_mask: bool) -> None:
    (block, seat), index = policy.roster.locate(agent), policy.roster.index[agent]
    network: Any = next(network for network in policy.acting_actor.networks if index in network.stack.agents)
    slot, member = divmod(network.stack.agents.index(index), network.n_members)
    if policy.roster.n_frames > 1 and not isinstance(space := policy.roster.agent_spaces[agent][0], spaces.Box):
        raise ValueError(
            f"Under VecFrameStack, only a Box observation can be exported, and agent {agent!r} has {space}. Stack the "
            "frames in the env itself, so that they are part of its observation."
        )
    vector, images, mask = _observation(add, block)
    if with_mask:
        if not block.action.categories:
            raise ValueError(f"Agent {agent!r} has no discrete actions to mask. Leave action_mask out.")
        mask = add.input(MASK_KEY, (block.action.n_logits,), np.bool_)
    if vector and policy.normalizer is not None:
        moments = policy.normalizer.blocks[block.index]
        shift, scale = (tensor[seat, :, 0] for tensor in moments.by_column())
        vector = add("Clip", add("Mul", add("Sub", vector, shift), scale), -moments.limit, moments.limit)

    extractor = network.extractors[slot] if network.extractors else None
    features = _features(add, block.observation, extractor, vector, images)
    writer = SlotWriter(add, slot, features, extractor.features_dim if extractor else block.observation.size)
    supplied: list[Value] = []
    if (encoder := network.encoder) is not None:
        state = add.input("state", (encoder.memory_size,), np.float32) if encoder.memory_size else ""
        features, supplied = writer.graph(encoder, state)
        if (flags := encoder.choice_flags()) is not None:
            mask = _without_hidden(add, block.action, writer.flags_set(flags), mask)
    own_bias = 0.0 if network.member is None else network.member.bias[slot, :, member, 0]
    outputs = add.join([writer.mlp(network.rest, writer.linear(network.first, features, own_bias)), *supplied])
    if network.order is not None:
        outputs = add("Gather", outputs, network.order, axis=1)

    _write_actions(add, policy, agent, outputs, mask)
    if writer.next_state:
        add.output("next_state", add.join(writer.next_state), (encoder.memory_size,), np.float32)


def _observation(add: Builder, block: Block) -> _Observation:
    layout, parts, images, masks = block.observation, [], [], []
    for leaf, place in zip(layout.leaves, layout.places, strict=True):
        value = add.input(name_of("observation", leaf), leaf.shape, leaf.space.dtype)
        if isinstance(place, str):
            image = add.cast(value) if len(leaf.shape) == 3 else add.reshape(add.cast(value), *leaf.shape, 1)
            images.append(image if layout.channels_first(leaf) else add("Transpose", image, perm=[0, 3, 1, 2]))
            continue
        if leaf.is_one_hot:
            entries = np.repeat(np.arange(len(leaf.categories)), leaf.categories)
            options = np.concatenate([np.arange(count) for count in leaf.categories]) + leaf.first[entries]
            value = add("Equal", add("Gather", add("Flatten", add.cast(value, np.int64)), entries, axis=1), options)
        parts.append(add("Flatten", add.cast(value)))
        if layout.has_mask and leaf.path[0] == MASK_KEY and block.mask_key:
            masks.append(add.cast(parts[-1], np.bool_))
    return _Observation(add.join(parts) if parts else None, images, add.join(masks) if masks else None)


class _Extracting(nn.Module):
    def __init__(self, layout: ObservationLayout, extractor: nn.Module) -> None:
        super().__init__()
        self.layout, self.extractor = layout, extractor

    def forward(self, *tensors: th.Tensor) -> th.Tensor:
        """The images, and then the vector if there is one."""
        images = dict(zip(self.layout.image_shapes, tensors, strict=False))
        return self.extractor(extractor_input(self.layout, tensors[-1], images))


def _features(
    add: Builder, layout: ObservationLayout, extractor: nn.Module | None, vector: Value | None, images: list[Value]
) -> Value:
    if extractor is None:
        return add.join([*filter(None, [vector]), *(add("Div", add("Flatten", image), 255.0) for image in images)])
    shapes: dict[Value, tuple] = {
        image: (channels, height, width)
        for image, (height, width, channels) in zip(images, layout.image_shapes.values(), strict=True)
    }
    shapes |= {vector: (layout.size,)} if vector else {}
    return add.traced(_Extracting(layout, extractor), shapes)


def _without_hidden(add: Builder, layout: ActionLayout, visible: Value, mask: Value | None) -> Value:
    """Hidden entities are forbidden, except in a choice that would have no option left."""
    choice = np.repeat(np.arange(len(layout.categories)), layout.categories)
    both = visible if mask is None else add("And", visible, mask)
    stuck = add("Less", add("MatMul", add.cast(both), (choice[:, None] == choice).astype(float)), 0.5)
    return add("Or", both, stuck if mask is None else add("And", stuck, mask))


def _write_actions(add: Builder, policy: MultiAgentPolicy, agent: AgentID, outputs: Value, mask: Value | None) -> None:
    layout, scale = policy.roster.locate(agent)[0].action, ActionScale(policy.roster)
    rows = np.stack([scale.low, scale.high, scale.centre, scale.reach])[:, policy.roster.columns_of(agent)]
    if layout.categories:
        logits = add.columns(outputs, layout.n_continuous, layout.width)
        logits = logits if mask is None else add("Where", mask, logits, FORBIDDEN)
    next_value, choices = 0, iter(zip(layout.offsets, layout.categories, strict=True))
    for leaf in layout.leaves:
        if leaf.is_box:
            start, next_value = next_value, next_value + leaf.space.low.size
            (low, high, centre, reach), value = rows[:, start:next_value], add.columns(outputs, start, next_value)
            value = add("Add", add("Mul", add("Tanh", value) if policy.squash_output else value, reach), centre)
            value = add("Min", add("Max", value, low), high)
            value = value if leaf.space.dtype.kind == "f" else add("Round", value)
        else:
            own = [next(choices) for _ in leaf.categories]
            value = add.join([add("ArgMax", add.columns(logits, first, first + n), axis=1) for first, n in own])
            value = add("Add", value, leaf.first) if leaf.first.any() else value
        add.output(name_of("action", leaf), add.reshape(value, *leaf.shape), leaf.shape, leaf.space.dtype)
