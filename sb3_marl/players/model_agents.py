"""Decides which of a model's agents plays each agent of an env."""

from collections import Counter
from collections.abc import Sequence

from sb3_marl.spaces.groups import role_of, select
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.utils.validation import listing


def assign_model_agents(
    trained: Roster, roster: Roster, agents: Sequence[AgentID], chosen: object = None
) -> dict[AgentID, AgentID]:
    """For each of ``agents`` in the env's ``roster``, the agent of a model's ``trained`` roster that plays it.

    That is the one with the same id, or else the next one with equal spaces.

    :param chosen: the user's own choice among the model's agents: one for all, or one for each, in order.
    """
    assigned = _by_default(trained, roster, agents) if chosen is None else _as_chosen(trained, agents, chosen)
    for agent, model_agent in assigned.items():
        difference = _difference(trained, model_agent, roster, agent)
        if difference is not None:
            as_whom = "" if model_agent == agent else f" as its {model_agent!r}"
            raise ValueError(f"The model cannot drive agent {agent!r}{as_whom}: {difference}. {trained.how_to_fit}")
    return assigned


def _by_default(trained: Roster, roster: Roster, agents: Sequence[AgentID]) -> dict[AgentID, AgentID]:
    assigned = {}
    n_assigned: Counter[AgentID] = Counter()
    for agent in agents:
        if agent in trained.index:
            assigned[agent] = agent
        else:
            candidates = _candidates(trained, roster, agent)
            assigned[agent] = candidates[n_assigned[candidates[0]] % len(candidates)]
            n_assigned[candidates[0]] += 1
    return assigned


def _candidates(trained: Roster, roster: Roster, agent: AgentID) -> list[AgentID]:
    """The model's agents that could play one that it does not know. They are all of one role."""
    fitting = [own for own in trained.agents if _difference(trained, own, roster, agent) is None]
    if not fitting:
        raise ValueError(
            f"The model cannot drive agent {agent!r}: it was trained for {listing(trained.agents)}, "
            "whose spaces are different."
        )
    candidates = [own for own in fitting if role_of(own) == role_of(agent)] or fitting
    if len({role_of(own) for own in candidates}) > 1:
        raise ValueError(
            f"The model cannot drive agent {agent!r}: it was trained for {listing(trained.agents)}, of which several "
            f"could take its place. Choose one, as in (model, {candidates[0]!r})."
        )
    return candidates


def _as_chosen(trained: Roster, agents: Sequence[AgentID], chosen: object) -> dict[AgentID, AgentID]:
    patterns = chosen if isinstance(chosen, list) else [chosen]
    argument = "(model, model_agent)"
    named = [own for pattern in patterns for own in select(trained.agents, pattern, argument, "agent of the model")]
    if len(named) == 1:
        return dict.fromkeys(agents, named[0])
    if len(named) != len(agents):
        raise ValueError(
            f"{len(named)} of the model's agents are chosen to play {listing(agents)}. Choose one, or one for each."
        )
    return dict(zip(agents, named, strict=True))


def _difference(trained: Roster, model_agent: AgentID, roster: Roster, agent: AgentID) -> str | None:
    model_block, _ = trained.locate(model_agent)
    env_block, _ = roster.locate(agent)
    for kind in ("observation", "action"):
        model_space = getattr(model_block, kind).space
        env_space = getattr(env_block, kind).space
        # The env may be logs too, whose spaces are no more exact than those of a model from logs.
        if not (trained.can_use(kind, model_space, env_space) or roster.can_use(kind, env_space, model_space)):
            return f"its {kind} space is {env_space} here, and was {model_space} in training"
    return None
