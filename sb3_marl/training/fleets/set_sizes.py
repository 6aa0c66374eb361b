"""``predict`` for a Sequence or a Graph of another size than a policy is laid out for.

The weights do not depend on that size, so a copy of the actors that is built for it takes the call.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium import spaces

from sb3_marl.envs.with_roster import ObservationWithRoster
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.policies.inputs import by_agent, is_from_vec_env
from sb3_marl.spaces.layouts import MASK_KEY, ActionLayout, Path, Shape
from sb3_marl.spaces.roster import AgentID, Block, Roster, agent_context, numbered_agents
from sb3_marl.spaces.sets.sizes import Size, map_parts, picks_of, set_name, size_of, with_other_sizes
from sb3_marl.training.fleets.resizing import resized_actors
from sb3_marl.training.fleets.stand_ins import stand_ins_of, why_spaces_differ
from sb3_marl.training.fleets.weights import carry_actors
from sb3_marl.training.model import Model

_MOST_COPIES = 8
#: For each policy, its latest copies, by the sizes or the roster that they are built for.
_copies: WeakKeyDictionary[MultiAgentPolicy, dict[Hashable, MultiAgentPolicy]] = WeakKeyDictionary()


def policy_for_sizes(model: Model, observation: Any, action_masks: Any) -> MultiAgentPolicy:
    """The model's policy, or a copy of its actors if the arguments of ``predict`` need other sizes."""
    known = model.roster
    if not known.has_sets:
        return model.policy
    if isinstance(observation, ObservationWithRoster) and why_spaces_differ(known, observation.roster):
        return _copy(model, observation.roster, lambda: observation.roster)
    if is_from_vec_env(known, observation):
        return model.policy
    sizes = [_own_sizes(block) for block in known.blocks]
    observations = _by_agent(known, observation, "observation")
    masks = _by_agent(known, action_masks, "action_masks")
    for agent, stand_in in stand_ins_of(known, observations).items():
        block, _ = known.locate(stand_in)
        if not sizes[block.index]:
            continue
        try:
            largest, in_mask = _sizes_shown(block, observations[agent], masks.get(agent))
        except ValueError:
            return model.policy  # It says what is wrong with the observation, and whose that is.
        with agent_context("action mask", agent):
            sizes[block.index] = _needed_sizes(sizes[block.index], largest, in_mask)
    if sizes == [_own_sizes(block) for block in known.blocks]:
        return model.policy
    return _copy(model, tuple(tuple(own.values()) for own in sizes), partial(_roster_with, known, sizes))


def _copy(model: Model, key: Hashable, make_roster: Callable[[], Roster]) -> MultiAgentPolicy:
    copies = _copies.setdefault(model.policy, {})
    copy = copies.pop(key, None) or resized_actors(model, make_roster()).policy
    copies[key] = copy
    if len(copies) > _MOST_COPIES:
        del copies[next(iter(copies))]
    # The model may have learned since the last call.
    carry_actors(model.policy, copy, stand_ins_of(model.roster, copy.roster.agents))
    return copy


def _by_agent(roster: Roster, value: Any, name: str) -> Mapping[AgentID, Any]:
    """Any form that is wrong gives no entries here, and ``predict`` refuses it later."""
    if roster.solo:
        return by_agent(roster, value, name)
    if isinstance(value, list | tuple):
        return dict(zip(numbered_agents(len(value)), value, strict=True))
    return value if isinstance(value, Mapping) else {}


def _own_sizes(block: Block) -> dict[Path, Size]:
    return {path: size_of(space) for path, space in block.observation.padding.sets.items()}


def _sizes_shown(block: Block, observation: Any, mask: Any) -> tuple[dict[Path, Size], dict[Path, int]]:
    """The largest size of each set in the observation, and the sizes that the mask is made for."""
    layout = block.observation
    if mask is None and isinstance(observation, Mapping):
        mask = observation.get(MASK_KEY)
    batch = layout.batch_shape(observation)
    return layout.padding.largest_sizes(layout.declared_part(observation), batch), _sizes_in_mask(block, mask, batch)


def _needed_sizes(sizes: dict[Path, Size], largest: dict[Path, Size], in_mask: dict[Path, int]) -> dict[Path, Size]:
    """Sizes that also hold the largest ones. A mask has a flag for each option, so it fixes a picked set's size."""
    needed = {}
    for path, size in sizes.items():
        n_items = in_mask.get(path) or _doubled(size.items, largest[path].items)
        if n_items < largest[path].items:
            raise ValueError(
                f"has flags for {n_items} picks from {set_name(path)!r}, which holds {largest[path].items}. Give a "
                "flag for each"
            )
        needed[path] = Size(n_items, _doubled(size.edges, largest[path].edges))
    return needed


def _doubled(size: int, needed: int) -> int:
    """Sizes grow by doubling, so that few copies serve all calls."""
    while size < needed:
        size *= 2
    return size


def _sizes_in_mask(block: Block, mask: Any, batch: Shape) -> dict[Path, int]:
    """The size of each picked set, where a mask for each part tells it, or a flat mask with only one such set."""
    sets = block.observation.padding.sets
    picks = {path: own for path, own in picks_of(block.observation.space, block.action.space).items() if own}
    parts = [leaf.path for leaf in block.action.leaves if not leaf.is_box]
    if isinstance(mask, tuple) and len(mask) == len(parts) and all(np.ndim(own) > len(batch) for own in mask):
        mask = {path[0]: own for path, own in zip(parts, mask, strict=True)}
    sizes = {}
    for path, own in picks.items():
        pick_path, pick = next(iter(own.items()))
        if isinstance(mask, Mapping):
            if np.ndim(mask.get(pick_path[0], 0)):
                sizes[path] = sets[path].size + np.shape(mask[pick_path[0]])[-1] - int(pick.n)
        elif len(picks) == 1 and np.ndim(mask):
            n_more = (np.shape(mask)[-1] - block.action.n_logits) // len(own)
            # Beside other choices, a short flat mask more likely lacks their flags than means a smaller set.
            if n_more >= 0 or len(parts) == len(own):
                sizes[path] = sets[path].size + n_more
    return {path: size for path, size in sizes.items() if size > 0}


def _roster_with(known: Roster, sizes: list[dict[Path, Size]]) -> Roster:
    agent_spaces: dict[AgentID, tuple[spaces.Space, spaces.Space]] = {}
    for block, own in zip(known.blocks, sizes, strict=True):
        agent_spaces |= dict.fromkeys(block.agents, _spaces_with(block, own))
    return Roster(agent_spaces, solo=known.solo, has_turns=known.has_turns, env_agents=known.env_agents)


def _spaces_with(block: Block, sizes: dict[Path, Size]) -> tuple[spaces.Space, spaces.Space]:
    """The block's spaces for these sizes. Actions that pick from a set follow it, and so does a declared mask."""
    picks = {
        pick_path: spaces.Discrete(sizes[path].items - pick.start, start=pick.start)
        for path, own in picks_of(block.observation.space, block.action.space).items()
        for pick_path, pick in own.items()
    }
    action_space = map_parts(lambda path, part: picks.get(path, part), block.action.space)
    masks: dict[Path, spaces.Space] = {(MASK_KEY,): spaces.MultiBinary(ActionLayout(action_space).n_logits or 1)}
    observation_space = with_other_sizes(block.observation.space, sizes)
    return map_parts(lambda path, part: masks.get(path, part), observation_space), action_space
