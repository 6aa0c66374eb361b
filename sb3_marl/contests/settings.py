"""A contest's settings as its constructor takes them, from the settings of its models."""

from collections.abc import Mapping, Sequence
from typing import Any

from sb3_marl.contests.contest import RUN_SETTINGS, Contest
from sb3_marl.contests.side_learner import SideLearner
from sb3_marl.diagnostics.limits import limits_for
from sb3_marl.spaces.groups import per_agent, select
from sb3_marl.storage.values import Encoder
from sb3_marl.training.fleets.settings import BY_AGENT, GROUPS


def run_settings(contest: Contest) -> dict[str, Any]:
    return {name: getattr(contest, name) for name in RUN_SETTINGS} | {"device": str(contest.device)}


def model_settings(learner: SideLearner) -> dict[str, Any]:
    """One model's policy and settings, under the ids that it knows its agents by."""
    return {"policy": learner.model.saved_settings()["policy"], **learner.model.get_settings()}


def settings_of_all_sides(learners: Sequence[SideLearner]) -> dict[str, Any]:
    """The inverse of ``settings_for_sides``: one value of each setting that is not the run's, under the env's ids."""
    by_model = [model_settings(learner) for learner in learners]
    joined = {}
    for name in by_model[0]:
        values = [settings[name] for settings in by_model]
        if name in RUN_SETTINGS:
            continue
        if name == "cost_limits":
            joined[name] = _limits_under_env_ids(learners)
        elif name in (*BY_AGENT, *GROUPS) and all(isinstance(value, Mapping) for value in values):
            joined[name] = _under_env_ids(name, learners, values)
        elif all(_same(value, values[0]) for value in values):
            joined[name] = values[0]
        else:
            raise ValueError(f"The sides differ in {name}. Ask one side's model: model_for(agent)[0].get_settings().")
    return joined


def _under_env_ids(name: str, learners: Sequence[SideLearner], values: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    joined: dict[Any, Any] = {}
    for learner, value in zip(learners, values, strict=True):
        model_agents = learner.view.model_agents
        for side in learner.view.sides:
            env_id = dict(zip(model_agents, side, strict=True))
            if name in BY_AGENT:
                joined |= {env_id[agent]: own for agent, own in per_agent(model_agents, value, name).items()}
                continue
            for group, patterns in value.items():
                joined.setdefault(group, []).extend(env_id[agent] for agent in select(model_agents, patterns, name))
    return joined


def _limits_under_env_ids(learners: Sequence[SideLearner]) -> dict[str, dict[Any, float]]:
    joined: dict[str, dict[Any, float]] = {}
    for learner in learners:
        model_agents = learner.view.model_agents
        for limit in limits_for(learner.model.cost_limits, model_agents):
            places = [model_agents.index(agent) for agent in limit.agents]
            members = tuple(side[place] for side in learner.view.sides for place in places)
            joined.setdefault(limit.key, {})[members] = limit.bound
    return joined


def _same(first: object, second: object) -> bool:
    """Schedules and noises have no ``==`` of their own, so this compares what a checkpoint would hold."""
    return bool(Encoder().encode(first) == Encoder().encode(second))
