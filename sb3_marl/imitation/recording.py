"""Plays episodes, and keeps what each agent saw, did and earned."""

from collections import defaultdict
from typing import Any

import numpy as np

from sb3_marl.buffers.store import Arrays
from sb3_marl.datasets.agent_steps import joined
from sb3_marl.datasets.demonstrations import Demonstrations
from sb3_marl.datasets.trajectories import Episode, Trajectory, rows_of
from sb3_marl.envs.contract import REWARDS, TERMINATED, TRUNCATED
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.learned_reward import without_learned_reward
from sb3_marl.evaluation.evaluate import moves, opened
from sb3_marl.imitation.steps import ACTIONS
from sb3_marl.spaces.groups import select
from sb3_marl.spaces.roster import ACTING, AgentID, JointObservation, Roster
from sb3_marl.utils.validation import check_count, listing


def record_demonstrations(
    policy: Any,
    env: Any,
    n_episodes: int,
    *,
    agents: object = None,
    deterministic: bool = True,
    seed: int | None = None,
) -> Demonstrations:
    """Play episodes with ``policy``, and return them as demonstrations, with rewards, masks and the env's spaces.

    :param policy: a model, a checkpoint's path, a function from ``{agent: observation}`` to ``{agent: action}``, or a
        dict of those by agent or pattern.
    :param env: anything that an algorithm takes as its env.
    :param n_episodes: the number of episodes.
    :param agents: whom to record, as an id, a pattern or a list of those. By default, everyone.
    :param deterministic: models take their likeliest actions and not samples.
    :param seed: episode ``i`` starts from ``reset(seed=seed + i)``.
    """
    n_episodes = check_count("n_episodes", n_episodes)
    episodes: list[Episode] = [{} for _ in range(n_episodes)]
    steps: dict[int, list[Arrays]] = defaultdict(list)
    with opened(env) as venv:
        driver = EnvDriver(without_learned_reward(venv))
        roster = driver.roster
        recorded = list(roster.agents) if agents is None else select(roster.agents, agents, "agents")
        for move in moves(policy, driver, n_episodes, deterministic, seed):
            results = {REWARDS: move.step.rewards, TERMINATED: move.step.terminated, TRUNCATED: move.step.truncated}
            columns = move.observation | {ACTIONS: move.actions} | {key: own.copy() for key, own in results.items()}
            for env_index, episode in zip(move.env_indices, move.episodes, strict=True):
                steps[episode].append({key: array[env_index] for key, array in columns.items()})
                if move.step.dones[env_index]:
                    outcome = {key: array[[env_index]] for key, array in move.step.outcome.items()}
                    episodes[episode] = _by_agent(roster, recorded, steps.pop(episode), outcome)

    acted = [agent for agent in recorded if any(agent in episode for episode in episodes)]
    if not acted:
        raise ValueError(f"The demonstrations hold no step: {listing(recorded)} never acted. Record other agents.")
    agent_spaces = {agent: roster.agent_spaces[agent] for agent in acted}
    own_roster = Roster(agent_spaces, 0, roster.solo, roster.n_frames, mask_keys=roster.mask_keys, from_logs=True)
    return Demonstrations.from_agent_steps([joined(episodes, agent) for agent in acted], own_roster)


def _by_agent(roster: Roster, agents: list[AgentID], steps: list[Arrays], outcome: JointObservation) -> Episode:
    """Split an episode's joint steps into the steps at which each agent acted.

    :param outcome: the observation after the last step, as a batch of one.
    """
    stacked = {key: np.array([step[key] for step in steps]) for key in steps[0]}
    episode = {}
    for agent in agents:
        index = roster.index[agent]
        rows = np.flatnonzero(stacked[ACTING][:, index])
        if not len(rows):
            continue
        block, index_in_block = roster.locate(agent)
        has_run_out_of_time = stacked[ACTING][-1, index] and stacked[TRUNCATED][-1, index]
        episode[agent] = Trajectory(
            roster.unpack(stacked, agent, rows),
            block.action.unpack(stacked[ACTIONS][rows, roster.columns_of(agent)]),
            action_masks=stacked[block.mask_key][rows, index_in_block] if block.mask_key else None,
            # An agent that waits for its turn may earn, and end, some steps after its last action.
            terminated=np.logical_or.reduceat(stacked[TERMINATED][:, index], rows),
            # What it earned before its first action counts for that one, so that the return is whole.
            rewards=np.add.reduceat(stacked[REWARDS][:, index], [0, *rows[1:]]).astype(np.float32),
            steps=rows.astype(np.int32),
            final_observation=rows_of(roster.unpack(outcome, agent), 0) if has_run_out_of_time else None,
        )
    return episode
