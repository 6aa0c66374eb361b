"""Checked calls to an env's ``reset`` and ``step``. An error names the cause when the env follows another API."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_marl.spaces.roster import AgentID

#: The key in the infos of the third of six values that ``step`` returns.
COST = "cost"
RESET_API = (
    "Since PettingZoo 1.23 and Gymnasium 0.26, the API is reset(seed=None, options=None), "
    "and it returns (observations, infos). Update the env."
)
STEP_API = (
    "Since PettingZoo 1.21 and Gymnasium 0.26, step returns five values: observations, rewards, terminations, "
    "truncations and infos. Split 'done' into terminated and truncated (a time limit)."
)


def options_argument(options: dict | None) -> dict[str, Any]:
    """Empty options are left out, since some envs' ``reset`` takes none."""
    return {"options": options} if options else {}


def checked_reset(env: Any, *, infos_by_position: bool = False, **kwargs: Any) -> tuple[Any, Any]:
    """:param infos_by_position: whether a list with an info for each agent will do."""
    try:
        result = env.reset(**kwargs)
    except TypeError as error:
        if "reset()" in str(error) and "argument" in str(error):
            raise ValueError(f"The env's {error}. {RESET_API}") from error
        raise
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ValueError(f"The env's reset() returned a {type(result).__name__}, without infos. {RESET_API}")
    observations, infos = result
    if isinstance(infos, list | tuple) and infos and all(isinstance(info, dict) for info in infos):
        if not infos_by_position:
            raise ValueError(
                f"The env's reset() returned a list of {len(infos)} infos, but its spaces do not list agents. In a "
                f"Gymnasium env, set observation_space and action_space to spaces.Tuple([space] * {len(infos)}). In a "
                "PettingZoo env, return dicts by agent."
            )
    elif infos is None:
        raise ValueError("The env's reset() returned None as its infos. Return a dict, which may be empty.")
    elif not isinstance(infos, dict) or isinstance(result, list):
        raise ValueError(f"The env's reset() returned a {type(result).__name__}, without infos. {RESET_API}")
    return observations, infos


def checked_step(env: Any, actions: Any) -> tuple[Any, ...]:
    result = env.step(actions)
    if isinstance(result, tuple | list) and len(result) == 6:  # Safety-Gymnasium's form.
        observations, rewards, costs, terminations, truncations, infos = result
        return observations, rewards, terminations, truncations, _with_costs(infos, costs, rewards)
    if not isinstance(result, tuple | list) or len(result) != 5:
        returned = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
        raise ValueError(f"The env's step() returned {returned}. {STEP_API}")
    return tuple(result)


def _with_costs(infos: Any, costs: Any, rewards: Any) -> Any:
    """The infos, with the costs under ``COST``. Those are one number for all agents, or have the rewards' form."""
    if isinstance(rewards, Mapping):
        costs = costs if isinstance(costs, Mapping) else dict.fromkeys(rewards, costs)
        return {**infos, **{agent: {**infos.get(agent, {}), COST: cost} for agent, cost in costs.items()}}
    if isinstance(infos, Mapping) and np.size(costs) == 1:
        return {**infos, COST: np.asarray(costs).item()}
    by_position = [infos] * np.size(costs) if isinstance(infos, Mapping) else infos
    costs = np.broadcast_to(np.ravel(costs), len(by_position)).tolist()
    return [{**info, COST: cost} for info, cost in zip(by_position, costs, strict=True)]


def is_placeholder(reward: object) -> bool:
    """Whether this is None or NaN, which an env may give as the reward of an agent that does not act."""
    return reward is None or (isinstance(reward, float | np.floating) and math.isnan(reward))


def reward_number(reward: Any, agent: AgentID, when: str) -> float:
    if isinstance(reward, float):
        return reward
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"The reward of agent {agent!r}{when} is {reward!r}. Return one number per agent.")
    return float(array.item())
