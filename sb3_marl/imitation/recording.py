"""Plays episodes, and keeps what each agent saw and did."""

from typing import Any

import numpy as np

from sb3_marl.buffers.store import Arrays
from sb3_marl.envs.contract import TERMINATED
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.learned_reward import without_learned_reward
from sb3_marl.evaluation.evaluate import moves, opened
from sb3_marl.imitation.demonstrations import Demonstrations, Episode, Trajectory
from sb3_marl.imitation.steps import ACTIONS
from sb3_marl.spaces.groups import select
from sb3_marl.spaces.roster import ACTING, AgentID, Roster
from sb3_marl.utils.validation import check_count


def record_demonstrations(
    policy: Any,
    env: Any,
    n_episodes: int,
    *,
    agents: object = None,
    deterministic: bool = True,
    seed: int | None = None,
) -> Demonstrations:
    """Play episodes with ``policy``, and return them as demonstrations, with their action masks and terminations.

    :param policy: a model, a checkpoint's path, a function from ``{agent: observation}`` to ``{agent: action}``, or a
        dict of those by agent or pattern.
    :param env: anything that an algorithm takes as its env.
    :param n_episodes: the number of episodes.
    :param agents: whom to record, as an id, a pattern or a list of those. By default, everyone.
    :param deterministic: models take their likeliest actions and not samples.
    :param seed: episode ``i`` starts from ``reset(seed=seed + i)``.
    """
    n_episodes = check_count("n_episodes", n_episodes)
    episodes: list[list[Arrays]] = [[] for _ in range(n_episodes)]
    with opened(env) as venv:
        driver = EnvDriver(without_learned_reward(venv))
        roster = driver.roster
        recorded = list(roster.agents) if agents is None else select(roster.agents, agents, "agents")
        for move in moves(policy, driver, n_episodes, deterministic, seed):
            columns = move.observation | {ACTIONS: move.actions, TERMINATED: move.step.terminated.copy()}
            for env_index, episode in zip(move.env_indices, move.episodes, strict=True):
                episodes[episode].append({key: array[env_index] for key, array in columns.items()})
    return Demonstrations(_by_agent(roster, recorded, steps) for steps in episodes)


def _by_agent(roster: Roster, agents: list[AgentID], steps: list[Arrays]) -> Episode:
    """Split an episode's joint steps into the steps at which each agent acted."""
    stacked = {key: np.array([step[key] for step in steps]) for key in steps[0]}
    episode = {}
    for agent in agents:
        rows = np.flatnonzero(stacked[ACTING][:, roster.index[agent]])
        if len(rows):
            block, index_in_block = roster.locate(agent)
            actions = block.action.unpack(stacked[ACTIONS][rows, roster.columns_of(agent)])
            episode[agent] = Trajectory(
                roster.unpack(stacked, agent, rows),
                actions,
                action_masks=stacked[block.mask_key][rows, index_in_block] if block.mask_key else None,
                # An agent that waits for its turn may end some steps after its last action.
                terminated=np.logical_or.reduceat(stacked[TERMINATED][:, roster.index[agent]], rows),
            )
    return episode
