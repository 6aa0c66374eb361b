"""``predict`` for more agents than a policy has rows for.

The agents take their stand-ins' rows in several copies of the team, which lie end to end along the batch. So one pass
of the unchanged actors serves them all::

    rows of a team of 2     charger_0  charger_1
    copy 0                  charger_0  charger_1
    copy 1                  charger_2  charger_3
    copy 2                  charger_4  (absent)
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from sb3_marl.backends.rollouts import RnnState
from sb3_marl.envs.with_roster import ObservationWithRoster
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.policies.inputs import PredictInput, is_from_vec_env, refuse_bare_observation, start_flags
from sb3_marl.policies.probabilities import option_probabilities
from sb3_marl.spaces.roster import ACTING, STATE, WAITING, AgentID, JointObservation, Roster, numbered_agents
from sb3_marl.training.fleets.stand_ins import checked_stand_ins, why_not_served, why_number_is_fixed
from sb3_marl.training.fleets.talking import has_own_flags, policy_for_agents, policy_for_env
from sb3_marl.training.model import Model

#: A fleet's LSTM state: ``[envs, size]`` for each agent. One that is missing has a state of zeros.
FleetState = dict[AgentID, np.ndarray]


class _Place(NamedTuple):
    copy: int
    #: The known agent whose row this is.
    row_of: AgentID


class Fleet:
    """The agents that one call asks about.

    :param stand_ins: for each of them, a known agent with the same actor.
    :param roster: that of their env, if it is known.
    :param trained: the model's roster, if ``policy`` is a copy of its actors for other agents.
    """

    def __init__(
        self,
        policy: MultiAgentPolicy,
        stand_ins: Mapping[AgentID, AgentID],
        roster: Roster | None = None,
        trained: Roster | None = None,
    ) -> None:
        known = policy.roster
        self.policy = policy
        self._trained = trained or known
        self.stand_ins = stand_ins
        self.roster = roster or Roster(
            {agent: known.agent_spaces[stand_in] for agent, stand_in in stand_ins.items()},
            n_frames=known.n_frames,
            has_turns=known.has_turns,
            mask_keys=known.mask_keys,
        )
        self._places = _places(policy, stand_ins)
        self._n_copies = 1 + max(place.copy for place in self._places.values())

    def predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
    ) -> tuple[Any, Any]:
        policy = self.policy
        inputs = self._read(observation, action_masks)
        if policy.rnn_size:
            policy.forgotten_state.check(inputs.agents[0], state, episode_start)
            state = self._read_state(state, episode_start, inputs.n_envs)
        seen = self._in_copies(inputs.observation)
        scaled, _, next_state = policy.act(seen, self._state_in_copies(state, inputs.n_envs), sample=not deterministic)

        by_copy = policy.unscale_action(scaled).reshape(self._n_copies, inputs.n_envs, -1)
        actions = np.zeros((inputs.n_envs, self.roster.action_size), np.float32)
        for agent, (copy, row_of) in self._places.items():
            actions[:, self.roster.columns_of(agent)] = by_copy[copy, :, policy.roster.columns_of(row_of)]
        if policy.rnn_size:
            states = next_state[0].reshape(self._n_copies, inputs.n_envs, len(policy.roster), -1)
            for agent, (copy, row_of) in self._places.items():
                state[agent] = states[copy, :, policy.roster.index[row_of]].copy()
        return inputs.actions(actions), state

    def action_probabilities(self, observation: Any, state: Any, episode_start: Any, action_masks: Any) -> Any:
        policy = self.policy
        if is_from_vec_env(self.roster, observation) and not isinstance(observation, ObservationWithRoster):
            raise ValueError("A VecEnv's arrays do not name the agents of another team. Pass {agent: observation}.")
        inputs = self._read(observation, action_masks)
        if policy.rnn_size:
            state = self._read_state(state, episode_start, inputs.n_envs)
        seen = self._in_copies(inputs.observation)
        by_row = option_probabilities(policy, seen, self._state_in_copies(state, inputs.n_envs))
        return inputs.probabilities(
            {agent: np.split(by_row[row_of], self._n_copies)[copy] for agent, (copy, row_of) in self._places.items()}
        )

    def _read(self, observation: Any, action_masks: Any) -> PredictInput:
        inputs = PredictInput(self.roster, observation, action_masks, may_wait=self.policy.channel is not None)
        inputs.require_masks({agent for agent, own in self.stand_ins.items() if own in self.policy.masked_agents})
        return inputs

    def _in_copies(self, observation: JointObservation) -> JointObservation:
        """The observation in the policy's layout, with ``copies * envs`` rows."""
        known = self.policy.roster
        n_envs = len(observation[ACTING])
        seen = known.blank((self._n_copies * n_envs,))
        seen.pop(STATE, None)
        flags = [key for key in (ACTING, WAITING) if key in seen and key in observation]
        for agent, (copy, row_of) in self._places.items():
            envs = slice(copy * n_envs, (copy + 1) * n_envs)
            block, position = self.roster.locate(agent)
            known_block, known_position = known.locate(row_of)
            for key in flags:
                seen[key][envs, known.index[row_of]] = observation[key][:, self.roster.index[agent]]
            for field, key in block.keys.items():
                seen[known_block.keys[field]][envs, known_position] = observation[key][:, position]
            if block.mask_key and known_block.mask_key:
                seen[known_block.mask_key][envs, known_position] = observation[block.mask_key][:, position]
        return seen

    def _read_state(self, state: Any, episode_start: Any, n_envs: int) -> FleetState:
        """A new dict with the user's ``state``, which is zeros where an episode starts. It keeps agents not asked."""
        known = self._trained
        shape = (n_envs, self.policy.rnn_size)
        if isinstance(state, tuple) and state and np.shape(state[0]) == (n_envs, len(known), shape[1]):
            state = {agent: state[0][:, index] for agent, index in known.index.items()}  # From a call for known agents.
        state = {} if state is None else state
        if not (isinstance(state, Mapping) and all(np.shape(own) == shape for own in state.values())):
            raise ValueError("state must be None, or what the last call of predict returned for as many observations.")
        kept = {}
        for agent, own in state.items():
            flags = episode_start.get(agent) if isinstance(episode_start, Mapping) else episode_start
            starts = np.zeros(1, bool) if flags is None else start_flags(flags, n_envs)
            if not starts.all():
                kept[agent] = np.where(starts[:, None], np.float32(0), own)
        return kept

    def _state_in_copies(self, state: FleetState, n_envs: int) -> RnnState:
        rnn_state = self.policy.initial_rnn_state(self._n_copies * n_envs)
        for part in rnn_state:
            for agent, (copy, row_of) in self._places.items():
                part[copy * n_envs : (copy + 1) * n_envs, self.policy.roster.index[row_of]] = state.get(agent, 0)
        return rnn_state


def fleet_asked(
    model: Model, policy: MultiAgentPolicy, observation: Any, state: Any, episode_start: Any, action_masks: Any
) -> Fleet | None:
    """The fleet that the arguments of ``predict`` are about, or None if the policy can take them as they are.

    :param policy: the model's, or a copy for other sizes of its sets.
    """
    known = policy.roster
    if known.solo:
        return None
    has_fleet_state = bool(policy.rnn_size) and isinstance(state, Mapping)
    if isinstance(observation, ObservationWithRoster) and known.difference(observation.roster) is not None:
        if policy.channel is not None:
            resized = policy_for_env(model, observation.roster)
            return Fleet(resized, {agent: agent for agent in observation.roster.agents}, observation.roster)
        reason = why_not_served(policy, observation.roster)
        if reason is not None:
            raise ValueError(reason)
        return Fleet(policy, checked_stand_ins(policy, list(observation.roster.agents)), observation.roster)
    if is_from_vec_env(known, observation):
        stand_ins = _stand_ins_for_arrays(policy, observation)
        if stand_ins is None and has_fleet_state:
            stand_ins = {agent: agent for agent in known.agents}
        return None if stand_ins is None else Fleet(policy, stand_ins)

    if isinstance(observation, Mapping):
        named = [part for part in (observation, action_masks, episode_start) if isinstance(part, Mapping)]
        is_own_team = all(part.keys() <= known.index.keys() for part in named) and has_own_flags(policy, observation)
        if not observation or (is_own_team and not has_fleet_state):
            return None
        agents = list({agent: None for part in named for agent in part})
        refuse_bare_observation(known, observation)
    elif isinstance(observation, list | tuple) and observation and (has_fleet_state or len(observation) != len(known)):
        agents = numbered_agents(len(observation))
        is_numbered = set(known.agents) == set(numbered_agents(len(known)))
        if not is_numbered or (len(agents) != len(known) and why_number_is_fixed(policy, list(known.agents))):
            return None
    else:
        return None
    stand_ins = checked_stand_ins(policy, agents)
    if policy.channel is None:
        return Fleet(policy, stand_ins)
    resized = policy_for_agents(model, policy, agents, observation)
    policy.channel.warn_of_unheard(agents, resized.channel)
    return Fleet(resized, {agent: agent for agent in agents}, trained=known)


def _stand_ins_for_arrays(policy: MultiAgentPolicy, observation: Mapping[str, Any]) -> dict[AgentID, AgentID] | None:
    """For a ``VecEnv`` with other numbers of agents. Without ids, only a block with one actor can change its size."""
    known = policy.roster
    arrays = [observation.get(next(iter(block.keys.values()), ""), ()) for block in known.blocks]
    sizes = [np.shape(array)[1:2] for array in arrays]  # Each is ``[envs, agents, ...]``.
    if not all(sizes) or sizes == [(len(block),) for block in known.blocks]:
        return None
    if policy.channel is not None:
        raise ValueError(
            "This VecEnv has other agents than the model, and its arrays do not say who they are, and so who hears "
            "whom. Use load(path, env) or evaluate_agents, or pass {agent: observation}."
        )
    if not policy.actor.decentralized or (known.from_logs and len(known.blocks) > 1):
        return None
    stand_ins: dict[AgentID, AgentID] = {}
    for block, (size,) in zip(known.blocks, sizes, strict=True):
        if size == len(block):
            stand_ins |= {agent: agent for agent in block.agents}
            continue
        reason = why_number_is_fixed(policy, list(block.agents))
        if reason is not None:
            raise ValueError(
                f"This VecEnv has {size} agents where the model was trained with {len(block)}, and its arrays do not "
                f"say who they are. Pass {{agent: observation}}, or use evaluate_agents. {reason}"
            )
        stand_ins |= {(block.index, position): block.agents[0] for position in range(size)}
    return stand_ins


def _places(policy: MultiAgentPolicy, stand_ins: Mapping[AgentID, AgentID]) -> dict[AgentID, _Place]:
    """A known agent keeps its row in the first copy. New ones take the rows of their actor's agents in turn."""
    known = policy.roster
    rows_in_turn: dict[AgentID, Iterator[AgentID]] = {}
    for group in policy.sharing.actors:
        members = [known.agents[index] for index in group]
        rows_in_turn |= dict.fromkeys(members, cycle(members))
    places = {agent: _Place(0, agent) for agent in stand_ins if agent in known.index}
    n_taken = Counter(places.keys())
    for agent, stand_in in stand_ins.items():
        if agent not in places:
            row_of = next(rows_in_turn[stand_in])
            places[agent] = _Place(n_taken[row_of], row_of)
            n_taken[row_of] += 1
    return places
