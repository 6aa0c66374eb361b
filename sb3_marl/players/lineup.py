"""Turns a user's policy, in any of its forms, into the players that drive an env's agents."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_marl.algorithms import load
from sb3_marl.players.hearing import (
    check_one_view_fits,
    for_larger_side,
    is_of_other_side,
    needs_more_rows,
    warn_of_split_side,
)
from sb3_marl.players.model_agents import assign_model_agents
from sb3_marl.players.player import Player
from sb3_marl.players.policies import FixedPolicy, FunctionPolicy, ModelPolicy, RandomPolicy, SB3Policy
from sb3_marl.sb3_files.model import SB3Model
from sb3_marl.spaces.groups import per_agent
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.spaces.views import AgentView, Side
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.env_fit import check_agents
from sb3_marl.training.fleets.resizing import resized_actors
from sb3_marl.training.fleets.stand_ins import why_not_served, why_spaces_differ
from sb3_marl.utils.validation import listing

#: The policy that takes each legal action with equal probability.
RANDOM = "random"


@runtime_checkable
class SeveralModels(Protocol):
    """A ``League`` or ``MixedTeams``, whose agents are played by the models within it."""

    roster: Roster

    def model_for(self, agent: AgentID) -> tuple[MultiAgentAlgorithm, AgentID]:
        """The model that plays this agent, and the id that the agent has there."""

    def side_of(self, agent: AgentID) -> Side:
        """The agents that play together with this one."""


def load_policy(policy: object) -> object:
    """Open the checkpoint that ``policy`` names, if it names one."""
    if isinstance(policy, tuple) and len(policy) == 2:
        model, model_agents = policy
        return load_policy(model), model_agents
    if isinstance(policy, str) and policy == RANDOM:
        return RANDOM
    if isinstance(policy, str | os.PathLike):
        return load(policy, device="cpu")
    return policy


def load_policies(policy: object) -> object:
    """The same, also for the entries of ``{agent or pattern: policy}``."""
    return (
        {key: load_policy(own) for key, own in policy.items()} if isinstance(policy, Mapping) else load_policy(policy)
    )


def make_players(policy: object, roster: Roster, deterministic: bool, n_envs: int) -> list[Player]:
    """Players for all agents, from one policy or from ``{agent or pattern: policy}``."""
    if not isinstance(policy, Mapping):
        return players_for(policy, roster, roster.agents, deterministic, n_envs)
    entries = agents_by_policy(policy, roster, "model")
    driven = {agent for _, agents in entries for agent in agents}
    idle = [agent for agent in roster.agents if agent not in driven]
    if idle:
        raise ValueError(f"No model drives {listing(idle)}. Add an entry for them.")
    return [player for own, agents in entries for player in players_for(own, roster, agents, deterministic, n_envs)]


def agents_by_policy(
    policies: Mapping[Any, object], roster: Roster, argument: str
) -> list[tuple[object, list[AgentID]]]:
    """Each entry of ``{agent or pattern: policy}``, as its policy and the agents that it names."""
    pattern_of = per_agent(roster.agents, {pattern: pattern for pattern in policies}, argument)
    return [
        (policy, [agent for agent, own_pattern in pattern_of.items() if own_pattern == pattern])
        for pattern, policy in policies.items()
    ]


def players_for(
    policy: object, roster: Roster, agents: Sequence[AgentID], deterministic: bool, n_envs: int
) -> list[Player]:
    """The players with which one policy drives ``agents``.

    :param policy: a model, a checkpoint's path, ``"random"``, or a function from ``{agent: observation}`` to
        ``{agent: action}``. ``(model, model_agent)`` says which of the model's agents play.
    """
    policy = load_policy(policy)
    chosen = None
    if isinstance(policy, tuple) and len(policy) == 2:
        policy, chosen = policy
    if isinstance(policy, MultiAgentAlgorithm | SeveralModels):
        views = model_views(policy, roster, agents, chosen)
        for model, view in views:
            warn_of_split_side(model, view)
        return [Player(ModelPolicy(model, deterministic), view, n_envs) for model, view in views]
    if chosen is not None:
        raise ValueError(
            f"The policy for {listing(agents)} is a tuple, which stands for (model, model_agent) with a model of "
            "sb3_marl. Other policies have no agents to choose from, and a pool is a list."
        )
    view = AgentView(roster, [tuple(agents)], roster, tuple(agents))
    return [Player(_other_policy(policy, roster, agents, deterministic), view, n_envs)]


def model_views(
    policy: MultiAgentAlgorithm | SeveralModels, roster: Roster, agents: Sequence[AgentID], chosen: object = None
) -> list[tuple[MultiAgentAlgorithm, AgentView]]:
    """The fewest models and views that cover ``agents``. A model's agent that plays several needs a view for each.

    :param chosen: the user's own choice among the model's agents.
    """
    if isinstance(policy, MultiAgentAlgorithm) and chosen is None:
        if len(agents) == len(roster):
            policy = _for_whole_env(policy, roster)
        elif policy.policy.channel is not None:
            policy = for_larger_side(policy, roster, agents)

    # For each model and side, its agents in the env, each with the model's agent that plays it.
    sides: dict[tuple[MultiAgentAlgorithm, Hashable], dict[AgentID, AgentID]] = {}
    for agent, assigned in assign_model_agents(policy.roster, roster, agents, chosen).items():
        model, model_agent = policy.model_for(assigned) if isinstance(policy, SeveralModels) else (policy, assigned)
        # The agents of a view hear each other's messages, so it must not hold opponents.
        side: Hashable = None
        if model.policy.channel is not None:
            side = policy.side_of(assigned) if isinstance(policy, SeveralModels) else is_of_other_side(model, agent)
        sides.setdefault((model, side), {})[agent] = model_agent

    views = []
    for (model, _), played_by in sides.items():
        if model.policy.channel is not None:
            check_one_view_fits(played_by)
        for agent_of in _in_copies(played_by):
            own_agents = [tuple(agent_of.values())]
            view = AgentView(roster, own_agents, model.roster, tuple(agent_of), model.policy.reads_neighbors)
            views.append((model, view))
    return views


def _in_copies(played_by: Mapping[AgentID, AgentID]) -> list[dict[AgentID, AgentID]]:
    """From ``{agent: model agent}`` to the fewest ``{model agent: agent}`` that hold all of those pairs."""
    copies: list[dict[AgentID, AgentID]] = []
    for agent, model_agent in played_by.items():
        for agent_of in copies:
            if model_agent not in agent_of:
                agent_of[model_agent] = agent
                break
        else:
            copies.append({model_agent: agent})
    return copies


def _for_whole_env(model: MultiAgentAlgorithm, roster: Roster) -> MultiAgentAlgorithm:
    """The model, or a copy of its actors where they must be built anew for other numbers of agents or entities."""
    if model.roster.n_frames != roster.n_frames:
        check_agents(model.policy, roster)
    has_more_agents = set(model.roster.agents) < set(roster.agents)
    if model.policy.channel is not None:
        has_more_agents = needs_more_rows(model, roster)
    can_resize_spaces = model.policy.reads_entities or model.policy.reads_neighbors
    has_other_spaces = can_resize_spaces and why_spaces_differ(model.roster, roster) is not None
    if has_other_spaces or (has_more_agents and why_not_served(model.policy, roster) is not None):
        return resized_actors(model, roster)  # It refuses actors that fit one number of agents.
    return model


def _other_policy(policy: object, roster: Roster, agents: Sequence[AgentID], deterministic: bool) -> FixedPolicy:
    if policy is RANDOM:
        return RandomPolicy(roster, agents)
    if isinstance(policy, SB3Model | BaseAlgorithm):
        return SB3Policy(policy, roster, agents, deterministic)
    if callable(policy):
        return FunctionPolicy(policy, roster, agents)
    raise ValueError(
        f"Cannot drive {listing(agents)} with a {type(policy).__name__}. Pass a model, the path of a "
        "checkpoint, 'random', or a function from {agent: observation} to {agent: action}."
    )
