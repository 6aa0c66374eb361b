"""Spreads one ``predict`` call over the models of several seats."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sb3_marl.contests.sides import Side, SideView
from sb3_marl.policies.inputs import by_agent
from sb3_marl.spaces.roster import ACTING, AgentID, Roster
from sb3_marl.training.algorithm import MultiAgentAlgorithm

#: A model, its view of the env, and one of that view's seats.
Seat = tuple[MultiAgentAlgorithm, SideView, Side]


def predict_by_seat(
    roster: Roster,
    seats: Sequence[Seat],
    observation: Any,
    state: Any,
    episode_start: Any,
    deterministic: bool,
    action_masks: Any,
) -> tuple[Any, Any]:
    """The state holds one model's state for each seat. It is None if no model has an LSTM."""
    has_memory = any(model.policy.rnn_size for model, _, _ in seats)
    if has_memory and state is not None and len(state) != len(seats):
        raise ValueError("state must be None, or what the last call of this method returned.")
    states: list[Any] = list(state) if has_memory and state is not None else [None] * len(seats)
    from_vec_env = isinstance(observation, Mapping) and ACTING in observation
    masks = by_agent(roster, action_masks, "action_masks")
    observations = {} if from_vec_env else by_agent(roster, observation, "observation")
    for agent in (*observations, *masks):
        roster.locate(agent)
    joint_actions = np.zeros((len(observation[ACTING]) if from_vec_env else 0, roster.action_size), np.float32)
    actions: dict[AgentID, Any] = {}

    for number, (model, view, seat) in enumerate(seats):
        own_ids = dict(zip(seat, view.roster.agents, strict=True))
        starts = _renamed(episode_start, own_ids) if isinstance(episode_start, Mapping) else episode_start
        if from_vec_env:
            seen = view.observation(observation, with_state=False)
            first = view.seats.index(seat) * len(joint_actions)
            own: dict[Any, Any] = {key: array[first : first + len(joint_actions)] for key, array in seen.items()}
        else:
            own = _renamed(observations, own_ids)
        chosen, states[number] = model.predict(own, states[number], starts, deterministic, _renamed(masks, own_ids))
        if from_vec_env:
            joint_actions[:, roster.columns_of_all(seat)] = chosen
        elif own:
            actions |= {agent: chosen[own_id] for agent, own_id in own_ids.items() if own_id in chosen}
        elif not isinstance(starts, Mapping) and np.any(starts) and states[number] is not None:
            # The seat was not asked, and so has not heard that its episode is over.
            goes_on = ~np.ravel(starts).astype(bool)[:, None, None]
            states[number] = tuple(part * goes_on for part in states[number])

    next_state = tuple(states) if has_memory else state
    if from_vec_env:
        return roster.cast_actions(joint_actions), next_state
    in_order = {agent: actions[agent] for agent in observations}
    if isinstance(observation, Mapping):
        return in_order, next_state
    return (tuple if isinstance(observation, tuple) else list)(in_order.values()), next_state


def _renamed(values: Mapping[AgentID, Any], own_ids: Mapping[AgentID, AgentID]) -> dict[AgentID, Any]:
    return {own_ids[agent]: value for agent, value in values.items() if agent in own_ids}
