"""Keeps random play from picking the padding of a Sequence or a Graph."""

import numpy as np

from sb3_marl.spaces.layouts import VECTOR
from sb3_marl.spaces.roster import Block, JointObservation
from sb3_marl.spaces.sets.padding import EXISTS, NODES
from sb3_marl.spaces.sets.sizes import SizedGraph, picks_of


def mask_without_padding(block: Block, observation: JointObservation) -> np.ndarray:
    """The block's ``[envs, agents, logits]`` action mask. It also forbids padding, unless no option would be left."""
    assert block.mask_key is not None
    mask = observation[block.mask_key]
    layout = block.observation
    if not layout.padding.sets:
        return mask
    mask = mask.copy()
    places = zip(layout.leaves, layout.places, strict=True)
    columns = {leaf.path: place for leaf, place in places if isinstance(place, slice)}
    choices = [leaf.path for leaf in block.action.leaves for _ in leaf.categories]
    for path, picks in picks_of(layout.space, block.action.space).items():
        flags = (*path, NODES, EXISTS) if isinstance(layout.padding.sets[path], SizedGraph) else (*path, EXISTS)
        exists = observation[block.keys[VECTOR]][..., columns[flags]] > 0.5
        for pick_path in picks:
            logits = block.action.choices[choices.index(pick_path)]
            allowed = mask[..., logits].copy()
            allowed[..., -exists.shape[-1] :] &= exists  # A first option may pick none.
            mask[..., logits] = np.where(allowed.any(-1, keepdims=True), allowed, mask[..., logits])
    return mask
