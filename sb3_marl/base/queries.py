"""A user's observations on their way to the networks, and the answers on their way back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_marl.agents import PRESENT, SOLO_AGENT, STATE, Team, TeamObservation, blame
from sb3_marl.checks import listing


class Query:
    """``{agent: observation}``, single or batched; a Gymnasium env's bare observation; or a ``VecEnv``'s.

    :param must_act: refuse a mask that forbids everything.
    """

    #: Batched, also if the user's was not. Missing if no agent was asked about.
    observation: TeamObservation

    def __init__(self, team: Team, observation: Any, action_masks: Any = None, must_act: bool = True) -> None:
        self.team, masks = team, by_agent(team, action_masks, "action_masks")
        self._from_vec_env = (
            isinstance(observation, Mapping) and PRESENT in observation and bool(observation.keys() - team.index.keys())
        )
        if self._from_vec_env:
            self.observation = _from_vec_env(team, observation, masks)
            self.agents, self.batch, self._bare = list(team.agents), self.observation[PRESENT].shape[:1], False
        else:
            asked = by_agent(team, observation, "observation")
            self.agents, self._bare = list(asked), asked is not observation
            if not asked:
                return
            self.observation, self.batch = team.pack(asked, masks)
        team.check_values(self.observation, masks=must_act)

    def add_state(self, global_state: Any) -> None:
        shape, size = self.observation[PRESENT].shape[:1] + self.team.fields[STATE][0], self.team.state_size
        if global_state is None or np.size(global_state) != np.prod(shape):
            raise ValueError(f"The critics read the env's state. Pass global_state=env.state(), of {size} numbers.")
        self.observation[STATE] = np.reshape(global_state, shape).astype(np.float32)

    def actions(self, joint: np.ndarray) -> Any:
        """From ``[batch, joint action]`` in the env's units."""
        team = self.team
        if self._from_vec_env:
            return team.cast_actions(joint)
        by_index = team.split_actions(joint if self.batch else joint[0])
        if self._bare:
            return np.asarray(by_index[0]) if isinstance(by_index[0], int) else by_index[0]
        return {agent: by_index[team.index[agent]] for agent in self.agents}

    def numbers(self, rows: np.ndarray) -> Any:
        """From ``[all agents, batch]``."""
        index = self.team.index
        result = {agent: rows[index[agent]] if self.batch else float(rows[index[agent], 0]) for agent in self.agents}
        return result[SOLO_AGENT] if self._bare else result


def by_agent(team: Team, value: Any, name: str) -> Mapping[Any, Any]:
    """``{agent: value}``, also when a Gymnasium env's user passes the bare value."""
    if team.solo and value is not None:
        if not (isinstance(value, Mapping) and list(value) == [SOLO_AGENT]) or _is_own_key(team, value, name):
            return {SOLO_AGENT: value}
    elif not isinstance(value, Mapping) and (value is not None or name == "observation"):
        hint = " reset() returns (observations, infos): pass the first." if isinstance(value, tuple) else ""
        raise ValueError(
            f"{name} must be a dict with an entry for some of {listing(team.agents)}, "
            f"not a {type(value).__name__}.{hint}"
        )
    return {} if value is None else value


def _is_own_key(team: Team, value: Mapping[Any, Any], name: str) -> bool:
    """Whether the agent's id is here the only key of its own Dict space."""
    space = team.agent_spaces[SOLO_AGENT][name != "observation"]
    return list(getattr(space, "spaces", ())) == [SOLO_AGENT] and not isinstance(value[SOLO_AGENT], Mapping)


def _from_vec_env(team: Team, observation: Mapping[str, Any], masks: Mapping[Any, Any]) -> TeamObservation:
    packed = team.latest({key: np.asarray(observation[key]) for key in team.fields if key in observation})
    for key in team.fields.keys() - {STATE}:
        if key not in packed or packed[key].shape[1:] != team.fields[key][0]:
            raise ValueError(
                "This VecEnv's agents or spaces are not those that the model was trained on "
                f"({listing(team.agents)}). Build it with the same env_kwargs and wrappers."
            )
    for agent, mask in masks.items():
        block, seat = team.seat(agent)
        if block.mask_key:
            packed[block.mask_key] = packed[block.mask_key].copy()
            with blame("action mask", agent):
                packed[block.mask_key][:, seat] &= block.action.pack_mask(mask, packed[PRESENT].shape[:1])
    return packed
