"""``predict`` for more agents than a policy with messages has rows for.

Agents in different copies of the team would not hear each other. So the actors are built anew for all of them.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.neighbors import NEIGHBORS, flags_path, part_at, with_flags_for
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.training.fleets.resizing import resized_actors
from sb3_marl.training.fleets.stand_ins import checked_stand_ins, stand_ins_of
from sb3_marl.training.fleets.weights import carry_actors
from sb3_marl.training.model import Model

#: For each policy, the actors that were last built from it. Building takes far longer than a call of ``predict``.
_resized: WeakKeyDictionary[MultiAgentPolicy, MultiAgentPolicy] = WeakKeyDictionary()


def policy_for_env(model: Model, roster: Roster) -> MultiAgentPolicy:
    """Actors with the model's present weights, for the agents of an env."""
    resized = _resized.get(model.policy)
    if resized is None or resized.roster.difference(roster) or resized.roster.env_agents != roster.env_agents:
        return _build(model, model.policy, roster)
    return _refreshed(model.policy, resized)


def policy_for_agents(
    model: Model, policy: MultiAgentPolicy, agents: Sequence[AgentID], observation: Any
) -> MultiAgentPolicy:
    """The same, with a row for each of these agents. Their observations may tell how many the env has.

    :param policy: the model's, or a copy for other sizes of its sets.
    """
    n_flags = _n_flags(policy, observation)
    if _serves(policy, agents, n_flags):
        return policy
    resized = _resized.get(policy)
    if resized is not None and _serves(resized, agents, n_flags):
        return _refreshed(policy, resized)
    return _build(model, policy, _roster_for(policy, agents, n_flags))


def has_own_flags(policy: MultiAgentPolicy, observation: Any) -> bool:
    """Whether these observations have as many flags of neighbours as the policy's env had, if it reads any."""
    return _n_flags(policy, observation) in (None, len(policy.roster.env_agents))


def _serves(policy: MultiAgentPolicy, agents: Sequence[AgentID], n_flags: int | None) -> bool:
    return policy.roster.index.keys() >= set(agents) and n_flags in (None, len(policy.roster.env_agents))


def _n_flags(policy: MultiAgentPolicy, observation: Any) -> int | None:
    """How many flags of neighbours the observations have, or None if they show none."""
    if not policy.reads_neighbors:
        return None
    layout = policy.roster.blocks[0].observation.frame
    path = next(filter(None, (flags_path(block.observation.frame.space) for block in policy.roster.blocks)))
    for own in observation.values() if isinstance(observation, Mapping) else observation:
        with suppress(LookupError, TypeError):  # ``predict`` says what is wrong with an observation that lacks them.
            return int(np.shape(part_at(layout.declared_part(own), path))[-1])
    return None


def _build(model: Model, policy: MultiAgentPolicy, roster: Roster) -> MultiAgentPolicy:
    _resized[policy] = resized_actors(model, roster).policy
    return _resized[policy]


def _refreshed(policy: MultiAgentPolicy, resized: MultiAgentPolicy) -> MultiAgentPolicy:
    """The policy may have learned since the last call."""
    carry_actors(policy, resized, stand_ins_of(policy.roster, resized.roster.agents))
    return resized


def _roster_for(policy: MultiAgentPolicy, agents: Sequence[AgentID], n_flags: int | None) -> Roster:
    known = policy.roster
    everyone = list(dict.fromkeys([*known.agents, *agents]))
    if policy.reads_neighbors:
        # The flags follow the ids' numbers, whatever the order of the call. Stacked frames hide how many there are.
        n_flags = n_flags or len(everyone)
        everyone = _numbered_on(known, n_flags)
    strangers = set(agents).difference(everyone)
    if strangers:
        raise ValueError(f"Agent {strangers.pop()!r} is none of the {n_flags} that {NEIGHBORS!r} has a flag for.")
    agent_spaces = {}
    for agent, stand_in in checked_stand_ins(policy, everyone).items():
        space, action_space = known.agent_spaces[stand_in]
        agent_spaces[agent] = with_flags_for(space, len(everyone)), action_space
    return Roster(agent_spaces, n_frames=known.n_frames, has_turns=known.has_turns, mask_keys=known.mask_keys)


def _numbered_on(known: Roster, n_agents: int) -> list[AgentID]:
    """The ``possible_agents`` of a fleet of this size. Only ids that count upwards, as ``robot_0`` does, tell them."""
    match = re.fullmatch(r"(.*?)(\d+)", str(known.env_agents[0]))
    if match is not None:
        numbers = range(int(match[2]), int(match[2]) + max(n_agents, len(known)))
        ids: list[AgentID] = [f"{match[1]}{n}" if isinstance(known.agents[0], str) else n for n in numbers]
        if tuple(ids[: len(known)]) == known.env_agents:
            return ids[:n_agents]
    raise ValueError(
        f"The model knows {len(known.env_agents)} agents, and cannot tell whom {n_agents} flags of {NEIGHBORS!r} "
        "stand for. Fit it to the env with load(path, env) or set_env(env), or use evaluate_agents."
    )
