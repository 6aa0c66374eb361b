"""Warnings about a policy that will work, but probably not as its user means it to."""

import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from sb3_marl.networks.entities.nodes import hidden_sets
from sb3_marl.spaces.groups import CriticScope
from sb3_marl.spaces.roster import PRESENT, AgentID, Roster

#: With more weights than this in the central critics' first layers, an update takes about a second.
_MANY_CRITIC_WEIGHTS = 20_000_000


def warn_of_hidden_entities(roster: Roster) -> None:
    """A policy that flattens its observations does not obey the entities' masks."""
    names = [name for block in roster.blocks for name in hidden_sets(block.observation)]
    if names:
        warnings.warn(
            f"This policy reads all of {names[0]!r}, also what '{names[0]}_mask' hides. Unless the env blanks hidden "
            "entities itself, use EntityPolicy.",
            stacklevel=2,
        )


def warn_of_large_critics(
    roster: Roster, scopes: Sequence[CriticScope], n_features: Mapping[int, int], first_width: int
) -> None:
    """Critics that each read every agent grow with the square of the number of agents.

    :param scopes: one for each critic.
    :param n_features: the width of an agent's features, by the index of its block.
    :param first_width: the width of a critic's first layer.
    """
    widths = np.array([n_features[block.index] + block.action.width for block in roster.blocks for _ in block.agents])
    n_inputs = sum(widths[list(scope.agents)].sum() for scope in scopes if len(scope.agents) > 1)
    n_weights = n_inputs * first_width
    if n_weights > _MANY_CRITIC_WEIGHTS:
        warnings.warn(
            f"The central critics of {len(roster)} agents will have about {n_weights / 1e6:,.0f} million "
            "weights, so updates will be slow. For a large team, pass policy_kwargs={'pooled_critic': True}, "
            "and share networks with policy_groups='shared' or 'by_role'.",
            stacklevel=3,
        )


def warn_of_missing_masks(
    roster: Roster, masked_agents: Collection[AgentID], asked: Sequence[AgentID], observation: object, masks: object
) -> None:
    """An agent that was trained with masks from its env's infos needs them in ``predict`` too."""
    if isinstance(observation, Mapping) and PRESENT in observation:
        return  # A VecEnv's observation holds its masks.
    if masks is None:
        masks = {}
    elif roster.solo:
        return
    if not isinstance(masks, Mapping):
        return  # A sequence has a mask for everyone.
    unmasked = [agent for agent in asked if agent in masked_agents and masks.get(agent) is None]
    if unmasked:
        warnings.warn(
            f"Agent {unmasked[0]!r} was trained with action masks, but predict got none, so its action may be "
            "illegal. Pass the env's mask in action_masks.",
            stacklevel=5,
        )
