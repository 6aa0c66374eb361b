"""Plays episodes, and keeps what each agent saw and did."""

from typing import Any

import numpy as np

from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.learned_reward import without_learned_reward
from sb3_marl.evaluation.evaluate import moves, opened
from sb3_marl.imitation.demonstrations import Demonstrations
from sb3_marl.spaces.groups import select
from sb3_marl.spaces.roster import PRESENT, JointObservation, Roster
from sb3_marl.utils.validation import check_count


def record_demonstrations(
    policy: Any, env: Any, n_episodes: int, *, agents: Any = None, deterministic: bool = True, seed: int | None = None
) -> Demonstrations:
    """Record a team.

    :param policy: a model, a checkpoint's path, a function from ``{agent: observation}`` to ``{agent: action}``, or a
        dict of those by agent or pattern.
    :param env: anything that an algorithm takes as its env.
    :param n_episodes: the number of episodes.
    :param agents: whom to record, as an id, a pattern or a list of those. By default, everyone.
    :param deterministic: models take their likeliest actions and not samples.
    :param seed: episode ``i`` starts from ``reset(seed=seed + i)``.
    """
    steps: list[list[tuple[JointObservation, np.ndarray]]] = [[] for _ in range(check_count("n_episodes", n_episodes))]
    with opened(env) as venv:
        driver = EnvDriver(without_learned_reward(venv))
        roster = driver.roster
        recorded = list(roster.agents) if agents is None else select(roster.agents, agents, "agents")
        for move in moves(policy, driver, len(steps), deterministic, seed):
            for copy, episode in zip(move.copies, move.episodes, strict=True):
                steps[episode].append(({key: rows[copy] for key, rows in move.observation.items()}, move.actions[copy]))
    return Demonstrations(_by_agent(roster, recorded, episode) for episode in steps)


def _by_agent(roster: Roster, agents: list, steps: list[tuple[JointObservation, np.ndarray]]) -> dict:
    observation = {key: np.array([seen[key] for seen, _ in steps]) for key in steps[0][0]}
    joint, episode = np.array([actions for _, actions in steps]), {}
    for agent in agents:
        if len(rows := np.flatnonzero(observation[PRESENT][:, roster.index[agent]])):
            actions = roster.locate(agent)[0].action.unpack(joint[rows, roster.columns_of(agent)])
            episode[agent] = roster.unpack(observation, agent, rows), actions
    return episode
