"""Only the agents of one view hear each other's messages. So a view must hold a whole side, and no opponent."""

import warnings
from collections.abc import Mapping, Sequence

from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.spaces.views import AgentView
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.fleets.resizing import resized_actors
from sb3_marl.training.fleets.stand_ins import why_not_joined
from sb3_marl.utils.validation import listing


def is_of_other_side(model: MultiAgentAlgorithm, agent: AgentID) -> bool:
    """Whether another policy played this agent while the model was trained."""
    return agent in model.roster.env_agents and agent not in model.roster.index


def needs_more_rows(model: MultiAgentAlgorithm, roster: Roster) -> bool:
    """Whether a model that is to play a whole env must be built anew, so that new agents hear the others."""
    known = set(model.roster.agents)
    if set(roster.agents) == set(model.roster.env_agents):
        return False  # Any others are not of its side, and must not hear it.
    was_whole_env = known == set(model.roster.env_agents)
    has_new_teammates = not known.issuperset(roster.agents) and why_not_joined(model.policy, roster.agents) is None
    return known < set(roster.agents) or (was_whole_env and has_new_teammates)


def for_larger_side(model: MultiAgentAlgorithm, roster: Roster, agents: Sequence[AgentID]) -> MultiAgentAlgorithm:
    """The model, or a copy of its actors with a row for each of these agents, if some are new and it can serve them."""
    new_agents = set(agents).difference(model.roster.env_agents)
    has_other_flags = model.policy.reads_neighbors and len(model.roster.env_agents) != len(roster.env_agents)
    if not (new_agents or has_other_flags) or why_not_joined(model.policy, agents) is not None:
        return model
    served = tuple(agent for agent in roster.agents if agent in agents or agent in model.roster.index)
    return resized_actors(model, AgentView.of_sides(roster, [served]).roster)


def check_one_view_fits(played_by: Mapping[AgentID, AgentID]) -> None:
    """Refuse to cut a side into parts at will. If one of the model's agents plays all, each is on its own.

    :param played_by: for each agent of one side, the model's agent that plays it.
    """
    n_model_agents = len(set(played_by.values()))
    if 1 < n_model_agents < len(played_by):
        raise ValueError(
            f"A side of {n_model_agents} agents that exchange messages would have to play {listing(played_by)}, so it "
            "is unclear who hears whom. Give each side an entry of its own, as in {'red_*': model, 'blue_*': model}, "
            "or fit the model to a side of this size with load(path, env)."
        )


def warn_of_split_side(model: MultiAgentAlgorithm, view: AgentView) -> None:
    """Say if these agents have learned to listen to others of the env, which this view leaves out."""
    channel = model.policy.channel
    if channel is None:
        return
    unheard = [agent for agent in channel.unheard(view.model_agents) if agent in view.whole.index]
    if unheard:
        warnings.warn(
            f"Messages only pass between the agents that one policy plays together, so {listing(view.sides[0])} will "
            f"not hear {listing(unheard)}. If the same model plays those too, name them all in one entry.",
            stacklevel=1,
        )
