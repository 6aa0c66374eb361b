"""Checks one agent's logged steps against a roster, and packs them as that roster's arrays hold them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from gymnasium import spaces

from sb3_marl.datasets.agent_steps import AgentSteps
from sb3_marl.datasets.trajectories import Nested, count_rows
from sb3_marl.spaces.comparisons import ROUNDING
from sb3_marl.spaces.layouts import MASK_KEY, ActionLayout
from sb3_marl.spaces.masks import allowed_actions
from sb3_marl.spaces.roster import AgentID, JointObservation, Roster, agent_context
from sb3_marl.utils.validation import suggest

Rows = slice | np.ndarray


def write_steps(
    roster: Roster,
    entry: AgentSteps,
    into: JointObservation,
    actions: np.ndarray,
    rows: Rows,
    minds_bounds: bool = True,
) -> None:
    """Write an agent's observations, masks and actions into these rows. The joint actions are in the env's units."""
    agent = entry["agent"]
    masks = entry.get("action_masks")
    with _as_misfit(roster):
        if agent not in roster.index:
            raise ValueError(f"It has no agent {agent!r}. {suggest(agent, roster.agents)}")
        block, _ = roster.locate(agent)
        if masks is not None and not block.mask_key:
            raise ValueError(f"Agent {agent!r} has action masks, but no discrete action.")
        write_observations(roster, agent, entry["observations"], into, rows, masks)
        packed = _packed_actions(block.action, nested_like(block.action.space, entry["actions"]), agent, minds_bounds)
    if masks is not None:
        _check_allowed(block.action, packed, masks, agent)
    actions[rows, roster.columns_of(agent)] = packed


def write_observations(
    roster: Roster, agent: AgentID, given: Nested, into: JointObservation, rows: Rows, masks: np.ndarray | None = None
) -> None:
    block, index_in_block = roster.locate(agent)
    batch = (count_rows(given),)
    observations = nested_like(block.observation.space, given)
    with agent_context("observation", agent):
        for field, array in block.observation.pack(observations, batch).items():
            into[block.keys[field]][rows, index_in_block] = array
    if block.mask_key:
        beside = None if masks is None else {MASK_KEY: masks}
        with agent_context("action mask", agent):
            allowed = allowed_actions(block.action, observations, beside, batch, roster.plain_keys)
        if allowed is not None:
            into[block.mask_key][rows, index_in_block] = allowed


@contextmanager
def _as_misfit(roster: Roster) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if roster.from_logs:
            raise ValueError(
                f"The demonstrations do not fit the spaces. {error} Pass observation_space and action_space that hold "
                "all of the logs, when you read those that the model is built from."
            ) from None
        raise ValueError(
            f"The demonstrations do not fit the env. {error} Arrays have the steps as their first axis. "
            "Record in an env with the same arguments and wrappers."
        ) from None


def nested_like(space: spaces.Space, value: Nested) -> Nested:
    """Steps that were logged as ``(x, y)`` may be a Tuple space's or a Box's. Nest them as ``space`` says."""
    if isinstance(space, spaces.Dict) and isinstance(value, dict):
        return {key: nested_like(space[key], part) if key in space.spaces else part for key, part in value.items()}
    if isinstance(space, spaces.Tuple):
        if isinstance(value, np.ndarray) and value.ndim > 1:
            value = tuple(value.swapaxes(0, 1))
        if isinstance(value, tuple):
            return tuple(map(nested_like, space.spaces, value))
    elif isinstance(value, tuple):
        return np.stack([np.asarray(nested_like(space, part)) for part in value], axis=1)
    return value


def _check_allowed(layout: ActionLayout, packed: np.ndarray, masks: np.ndarray, agent: AgentID) -> None:
    chosen = packed[:, layout.n_continuous :].astype(np.int64) + layout.offsets
    forbidden = np.flatnonzero(~np.take_along_axis(masks, chosen, axis=1).all(axis=1))
    if len(forbidden):
        warnings.warn(
            f"In the demonstrations, agent {agent!r} takes an action that its mask forbids, first at its step "
            f"{forbidden[0]}. That action counts as allowed. Check that each mask is from before its action.",
            stacklevel=5,
        )


def _packed_actions(layout: ActionLayout, actions: Nested, agent: AgentID, minds_bounds: bool) -> np.ndarray:
    try:
        packed = layout.pack(actions, (count_rows(actions),))
    except ValueError as error:
        raise ValueError(f"The action of agent {agent!r} {error}.") from None
    values = packed[:, : layout.n_continuous]
    inside = np.clip(values, layout.low, layout.high)
    outside = np.flatnonzero(~np.isclose(values, inside, atol=ROUNDING).all(axis=1))
    if len(outside) and minds_bounds:
        raise ValueError(f"An action of agent {agent!r} is {values[outside[0]].tolist()}, outside {layout.space}.")
    return packed
