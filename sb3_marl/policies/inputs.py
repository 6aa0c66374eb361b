"""A user's observations on their way to the networks, and the answers on their way back."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.spaces.masks import allowed_actions, pack_mask, split_masks
from sb3_marl.spaces.roster import (
    ACTING,
    SOLO_AGENT,
    STATE,
    WAITING,
    AgentID,
    JointObservation,
    Roster,
    agent_context,
    numbered_agents,
)
from sb3_marl.utils.validation import listing

_PASS_THE_FIRST = "reset() returns (observations, infos): pass the first."


class PredictInput:
    """An observation in any form that ``predict`` takes, which gives the answers back in the matching form.

    The forms are ``{agent: observation}``, single or batched; a Gymnasium env's bare observation; and a ``VecEnv``'s.
    Agents that their env knows by position, as with Tuple spaces and in SMAC, may also come in a tuple or a list.
    The answers then do too.

    :param must_act: refuse a mask that forbids everything.
    :param may_wait: in a game of turns, such a mask says that its agent waits. The others then hear its message.
    """

    #: The joint observation. It is batched even if the user's was not, and is missing if no agent was asked about.
    observation: JointObservation

    def __init__(
        self, roster: Roster, observation: Any, action_masks: Any = None, must_act: bool = True, may_wait: bool = False
    ) -> None:
        self.roster = roster
        masks = {} if action_masks is None else _masks_by_agent(roster, action_masks)
        self._from_vec_env = is_from_vec_env(roster, observation)
        self._masks = masks
        self._bare = False
        self._sequence_type: type | None = None
        if self._from_vec_env:
            self.observation = _from_vec_env(roster, observation, masks)
            self.agents = list(roster.agents)
            self.batch = self.observation[ACTING].shape[:1]
        else:
            asked = by_agent(roster, observation, "observation")
            self.agents = list(asked)
            if not asked:
                return
            self.observation, self.batch = roster.pack(asked, masks)
            self._observations = asked
            if may_wait and roster.has_turns:
                _mark_waiting(roster, self.observation)
            if _is_positional(roster, observation):
                self._sequence_type = tuple if isinstance(observation, tuple) else list
                _allow_placeholders(roster, self.observation)
            else:
                self._bare = asked is not observation
        roster.check_values(self.observation, masks=must_act)

    @property
    def n_envs(self) -> int:
        return len(self.observation[ACTING])

    def require_masks(self, masked_agents: Collection[AgentID]) -> None:
        """Refuse to act without a mask for an agent whose env has forbidden actions. A ``VecEnv`` brings its own."""
        if self._from_vec_env or not masked_agents:
            return
        for agent in self.agents:
            if agent not in masked_agents or self._masks.get(agent) is not None:
                continue
            layout = self.roster.locate(agent)[0].action
            if allowed_actions(layout, self._observations[agent], None, self.batch, self.roster.plain_keys) is None:
                example = "mask" if self._bare else f"{{{agent!r}: mask}}"
                raise ValueError(
                    f"Agent {agent!r} was trained with action masks, so without one its action may be illegal. Pass "
                    f"the env's mask as action_masks={example}, or a mask of ones to allow everything. "
                    "evaluate_agents and the envs of make_vec_env pass the masks by themselves."
                )

    def add_state(self, global_state: Any) -> None:
        shape = self.observation[ACTING].shape[:1] + self.roster.fields[STATE][0]
        size = self.roster.state_size
        if global_state is None or np.size(global_state) != np.prod(shape):
            raise ValueError(f"The critics read the env's state. Pass global_state=env.state(), of {size} numbers.")
        self.observation[STATE] = np.reshape(global_state, shape).astype(np.float32)

    def rnn_state(self, state: object, episode_start: Any, sizes: Sequence[int]) -> tuple[np.ndarray, ...]:
        """SB3's ``state`` and ``episode_start`` as an RNN state, with zeros where an episode starts.

        :param sizes: the widths of its arrays. ``state`` may have further arrays after those.
        """
        n_envs = len(self.observation[ACTING])
        shapes = [(n_envs, len(self.roster), size) for size in sizes]
        if state is None:
            state = tuple(np.zeros(shape, np.float32) for shape in shapes)
        if not (isinstance(state, tuple) and [np.shape(part) for part in state[: len(shapes)]] == shapes):
            raise ValueError(
                "state must be None, or what the last call of this method returned for as many observations."
            )
        starts = np.zeros((n_envs, len(self.roster), 1), bool)
        flags_by_agent = episode_start if isinstance(episode_start, Mapping) else {}
        for agent, flags in flags_by_agent.items():
            self.roster.locate(agent)
            starts[:, self.roster.index[agent], 0] = start_flags(flags, n_envs)
        if not isinstance(episode_start, Mapping | None):
            starts[:] = start_flags(episode_start, n_envs)[:, None, None]
        return tuple(np.where(starts, np.float32(0), part) for part in state[: len(shapes)])

    def actions(self, joint: np.ndarray) -> Any:
        """The user's form of ``[batch, joint action]``, which is in the env's units."""
        roster = self.roster
        if self._from_vec_env:
            return roster.cast_actions(joint)
        by_index = roster.split_actions(joint if self.batch else joint[0])
        return self._actions_as_asked({agent: by_index[roster.index[agent]] for agent in self.agents})

    @property
    def asks_for_one(self) -> bool:
        return len(self.agents) == 1 and not self._from_vec_env

    def lone_action(self, packed: np.ndarray) -> Any:
        """The user's form of the one agent's ``[batch, action]``, clipped to its space."""
        (agent,) = self.agents
        layout = self.roster.locate(agent)[0].action
        return self._actions_as_asked({agent: layout.unpack(packed if self.batch else packed[0])})

    def numbers(self, rows: np.ndarray, as_dict: bool = False) -> Any:
        """The user's form of ``[all agents, batch]`` numbers, such as values."""
        index = self.roster.index
        result = {agent: rows[index[agent]] if self.batch else float(rows[index[agent], 0]) for agent in self.agents}
        if as_dict:
            return result
        return result[SOLO_AGENT] if self._bare else self._as_asked(result)

    def probabilities(self, by_agent: Mapping[AgentID, np.ndarray]) -> Any:
        """The user's form of each agent's ``[batch, options]``."""
        if not any(by_agent[agent].shape[1] for agent in self.agents):
            raise ValueError(
                f"The actions of {listing(self.agents)} are continuous, and only discrete ones have probabilities. "
                "Sample them with predict. The on-policy algorithms' predict_with_values also gives the log density."
            )
        result = {agent: by_agent[agent] if self.batch else by_agent[agent][0] for agent in self.agents}
        return result[SOLO_AGENT] if self._bare else self._as_asked(result)

    def _actions_as_asked(self, actions: dict) -> Any:
        if not self._bare:
            return self._as_asked(actions)
        (action,) = actions.values()
        return np.asarray(action) if isinstance(action, int) else action

    def _as_asked(self, answers: dict) -> Any:
        return answers if self._sequence_type is None else self._sequence_type(answers.values())


def is_from_vec_env(roster: Roster, observation: Any) -> bool:
    return isinstance(observation, Mapping) and ACTING in observation and bool(observation.keys() - roster.index.keys())


def by_agent(roster: Roster, value: Any, name: str) -> Mapping[Any, Any]:
    """``{agent: value}``, also when a Gymnasium env's user passes the bare value, or a Tuple env's a sequence."""
    if name == "observation" and not roster.solo:
        refuse_bare_observation(roster, value)
    if _is_positional(roster, value):
        if name == "observation" and _is_reset_result(roster, value):
            raise ValueError(f"observation must be a dict by agent, or hold an entry per agent. {_PASS_THE_FIRST}")
        if len(value) != len(roster):
            raise ValueError(f"{name} has {len(value)} entries for {len(roster)} agents. Pass one for each, or a dict.")
        return dict(zip(numbered_agents(len(roster)), value, strict=True))
    if roster.solo and value is not None:
        if not (isinstance(value, Mapping) and list(value) == [SOLO_AGENT]) or _is_own_key(roster, value, name):
            return {SOLO_AGENT: value}
    elif not isinstance(value, Mapping) and (value is not None or name == "observation"):
        hint = f" {_PASS_THE_FIRST}" if isinstance(value, tuple) else ""
        raise ValueError(
            f"{name} must be a dict with an entry for some of {listing(roster.agents)}, "
            f"not a {type(value).__name__}.{hint}"
        )
    return {} if value is None else value


def refuse_bare_observation(roster: Roster, value: Any) -> None:
    if _is_bare_observation(roster, value):
        agent = roster.agents[0]
        raise ValueError(
            "observation must be a dict by agent, but this looks like one agent's own. Say whose it is, as in "
            f"actions, _ = model.predict({{{agent!r}: observation}}), and take actions[{agent!r}]."
        )


def start_flags(episode_start: Any, n_envs: int) -> np.ndarray:
    flags = np.ravel(episode_start) != 0
    if len(flags) not in (1, n_envs):
        raise ValueError(f"episode_start has {len(flags)} flags, for {n_envs} envs. Pass one for each.")
    return np.asarray(flags)


def _masks_by_agent(roster: Roster, masks: Any) -> Mapping[Any, Any]:
    if not _is_positional(roster, masks):
        return by_agent(roster, masks, "action_masks")
    layouts = {agent: roster.locate(agent)[0].action for agent in numbered_agents(len(roster))}
    return split_masks(masks, layouts, "action_masks")


def _is_positional(roster: Roster, value: Any) -> bool:
    """Whether ``value`` is a sequence by agent. The ids alone tell, so that this holds for any checkpoint."""
    is_sequence = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return is_sequence and not roster.solo and set(roster.agents) == set(numbered_agents(len(roster)))


def _is_bare_observation(roster: Roster, value: Any) -> bool:
    """Whether ``value`` has the form of one agent's observation, or of a batch of those, and not the team's form."""
    if isinstance(value, Mapping):
        if not value or not roster.index.keys().isdisjoint(value):
            return False
        own_spaces = [block.observation.space for block in roster.blocks]
        return any(isinstance(space, spaces.Dict) and value.keys() >= space.spaces.keys() for space in own_spaces)
    if not isinstance(value, np.ndarray | np.generic | int):
        return False
    shape = np.shape(value)
    shapes = [block.observation.space.shape for block in roster.blocks]
    has_row_for_each = _is_positional(roster, value) and shape[0] == len(roster)
    # An agent whose observation is one number may have it with or without an axis.
    if has_row_for_each and (len(shape) > 1 or any(own in ((), (1,)) for own in shapes)):
        return False
    return shape in shapes or shape[1:] in shapes


def _is_reset_result(roster: Roster, value: Any) -> bool:
    if not (isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping)):
        return False
    space = roster.agent_spaces[numbered_agents(len(roster))[-1]][0]
    return not (isinstance(space, spaces.Dict) and value[1].keys() >= space.spaces.keys())


def _allow_placeholders(roster: Roster, observation: JointObservation) -> None:
    """A sequence cannot leave out an agent that has ended. If nothing is allowed to it, it takes its first action."""
    for block in roster.blocks:
        if block.mask_key:
            mask = observation[block.mask_key]
            mask[~mask.any(axis=-1)] = block.action.options == 0


def _mark_waiting(roster: Roster, observation: JointObservation) -> None:
    """An agent to which nothing is allowed does not act, but waits."""
    for block in roster.blocks:
        if block.mask_key:
            waits = ~observation[block.mask_key].any(axis=-1) & observation[ACTING][:, block.rows]
            observation[block.mask_key][waits] = True
            observation[ACTING][:, block.rows] &= ~waits
            observation[WAITING][:, block.rows] |= waits


def _is_own_key(roster: Roster, value: Mapping[Any, Any], name: str) -> bool:
    """Whether the agent's id is here the only key of its own Dict space."""
    observation_space, action_space = roster.agent_spaces[SOLO_AGENT]
    space = observation_space if name == "observation" else action_space
    return list(getattr(space, "spaces", ())) == [SOLO_AGENT] and not isinstance(value[SOLO_AGENT], Mapping)


def _from_vec_env(roster: Roster, observation: Mapping[str, Any], masks: Mapping[Any, Any]) -> JointObservation:
    packed = roster.latest({key: np.asarray(observation[key]) for key in roster.fields if key in observation})
    for key in roster.fields.keys() - {STATE}:
        if key not in packed or packed[key].shape[1:] != roster.fields[key][0]:
            raise ValueError(
                "This VecEnv's agents or spaces are not those that the model was trained on "
                f"({listing(roster.agents)}). Build it with the same env_kwargs and wrappers."
            )
    for agent, mask in masks.items():
        block, row = roster.locate(agent)
        if block.mask_key:
            packed[block.mask_key] = packed[block.mask_key].copy()
            with agent_context("action mask", agent):
                packed[block.mask_key][:, row] &= pack_mask(block.action, mask, packed[ACTING].shape[:1])
    return packed
