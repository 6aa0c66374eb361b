"""Decides which of a model's agents plays each agent of an env. Internal."""

from collections import Counter
from collections.abc import Sequence

from sb3_marl.spaces.groups import role_of, select
from sb3_marl.spaces.roster import AgentID, Roster, same_space
from sb3_marl.utils.validation import listing


def assign_seats(
    trained: Roster, roster: Roster, agents: Sequence[AgentID], chosen: object = None
) -> dict[AgentID, AgentID]:
    """For each of ``agents`` in the env's ``roster``, the agent of a model's ``trained`` roster that plays it.

    That is the one with the same id, or else the next one with equal spaces.

    :param chosen: the user's own choice among the model's agents: one for all, or one for each, in order.
    """
    seats = _default_seats(trained, roster, agents) if chosen is None else _chosen_seats(trained, agents, chosen)
    for agent, seat in seats.items():
        difference = _difference(trained, seat, roster, agent)
        if difference is not None:
            as_whom = "" if seat == agent else f" as its {seat!r}"
            raise ValueError(
                f"The model cannot drive agent {agent!r}{as_whom}: {difference}. "
                "Build the env with the arguments and wrappers that the model was trained with."
            )
    return seats


def _default_seats(trained: Roster, roster: Roster, agents: Sequence[AgentID]) -> dict[AgentID, AgentID]:
    seats = {}
    n_seated: Counter[AgentID] = Counter()
    for agent in agents:
        if agent in trained.index:
            seats[agent] = agent
        else:
            candidates = _stand_ins(trained, roster, agent)
            seats[agent] = candidates[n_seated[candidates[0]] % len(candidates)]
            n_seated[candidates[0]] += 1
    return seats


def _stand_ins(trained: Roster, roster: Roster, agent: AgentID) -> list[AgentID]:
    """The model's agents that could play one that it does not know. They are all of one role."""
    fitting = [seat for seat in trained.agents if _difference(trained, seat, roster, agent) is None]
    if not fitting:
        raise ValueError(
            f"The model cannot drive agent {agent!r}: it was trained for {listing(trained.agents)}, "
            "whose spaces are different."
        )
    candidates = [seat for seat in fitting if role_of(seat) == role_of(agent)] or fitting
    if len({role_of(seat) for seat in candidates}) > 1:
        raise ValueError(
            f"The model cannot drive agent {agent!r}: it was trained for {listing(trained.agents)}, of which several "
            f"could take its place. Choose one, as in (model, {candidates[0]!r})."
        )
    return candidates


def _chosen_seats(trained: Roster, agents: Sequence[AgentID], chosen: object) -> dict[AgentID, AgentID]:
    patterns = chosen if isinstance(chosen, list) else [chosen]
    seats = [seat for pattern in patterns for seat in select(trained.agents, pattern, "The seat", "agent of the model")]
    if len(seats) == 1:
        return dict.fromkeys(agents, seats[0])
    if len(seats) != len(agents):
        raise ValueError(
            f"{len(seats)} of the model's agents are chosen to play {listing(agents)}. Choose one, or one for each."
        )
    return dict(zip(agents, seats, strict=True))


def _difference(trained: Roster, seat: AgentID, roster: Roster, agent: AgentID) -> str | None:
    model_block, _ = trained.locate(seat)
    env_block, _ = roster.locate(agent)
    for kind in ("observation", "action"):
        model_space = getattr(model_block, kind).space
        env_space = getattr(env_block, kind).space
        if not same_space(model_space, env_space):
            return f"its {kind} space is {env_space} here, and was {model_space} in training"
    return None
