"""Scores a team, agent by agent."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.envs.driver import EnvDriver, Step
from sb3_marl.envs.forms.base import innermost
from sb3_marl.envs.learned_reward import without_learned_reward
from sb3_marl.envs.make import as_vec_env, is_factory
from sb3_marl.evaluation.controllers import Controller, make_controllers, sampling_from
from sb3_marl.spaces.roster import AgentID, JointObservation
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.collector import Collector
from sb3_marl.utils.text import format_table
from sb3_marl.utils.validation import check_count, listing


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of ``evaluate_agents``. It prints as a table."""

    #: For each agent, its undiscounted return in each episode.
    returns: dict[AgentID, np.ndarray]
    #: The number of steps of each episode.
    lengths: np.ndarray

    @property
    def mean(self) -> float:
        """The return, averaged over agents and episodes."""
        return float(np.mean(list(self.returns.values())))

    def __repr__(self) -> str:
        return (
            f"{format_table(*self._rows())}\n{len(self.lengths)} episodes of {self.lengths.mean():.1f} steps on average"
        )

    def _rows(self) -> tuple[list[str], list[list[Any]]]:
        named = [*self.returns.items(), ("mean over agents", np.mean(list(self.returns.values()), axis=0))]
        rows = [[str(name), *map(float, (r.mean(), r.std(), r.min(), r.max()))] for name, r in named]
        return ["agent", "return", "std", "min", "max"], rows


def evaluate_agents(
    model: Any, env: Any, n_eval_episodes: int = 10, deterministic: bool = True, seed: int | None = None
) -> Evaluation:
    """Play episodes, and return each agent's returns.

    :param model: a model, a checkpoint's path, or a function from ``{agent: observation}`` to ``{agent: action}``.
        For cross-play, a dict of those by agent or pattern: ``{"adversary_*": first, "agent_*": second}``.
    :param env: anything that an algorithm takes as its env.
    :param n_eval_episodes: the number of episodes.
    :param deterministic: take the likeliest discrete actions and not samples.
    :param seed: episode ``i`` starts from ``reset(seed=seed + i)``, and sampled actions repeat.
    """
    with opened(env) as venv:
        return play(model, venv, check_count("n_eval_episodes", n_eval_episodes), deterministic, seed)


@contextmanager
def opened(env: Any) -> Iterator[VecEnv]:
    """Internal: ``env`` as a ``VecEnv``, which is closed afterwards if it was built here."""
    venv = as_vec_env(env)
    try:
        yield venv
    finally:
        if isinstance(env, str) or is_factory(env):
            venv.close()


def play(
    model: Any,
    venv: VecEnv,
    n_episodes: int,
    deterministic: bool,
    seed: int | None,
    before_step: Callable[[], bool] = lambda: True,
) -> Evaluation:
    """Internal.

    :param before_step: returns False to stop early, with the rounds that are complete.
    """
    driver = EnvDriver(without_learned_reward(venv))
    returns, lengths, finished = np.zeros((n_episodes, len(driver.roster))), np.zeros(n_episodes, int), 0
    with closing(moves(model, driver, n_episodes, deterministic, seed, before_step)) as played:
        for move in played:
            returns[move.episodes] += move.step.rewards[move.copies]
            lengths[move.episodes] += 1
            if move.step.dones[move.copies].all():
                finished = min(move.episodes[0] - move.copies[0] + venv.num_envs, n_episodes)
    return Evaluation(dict(zip(driver.roster.agents, returns[:finished].T.copy(), strict=True)), lengths[:finished])


class Move(NamedTuple):
    """Internal: one step of all copies."""

    #: The copies whose episodes count, and the numbers of those episodes.
    copies: np.ndarray
    episodes: np.ndarray
    observation: JointObservation
    #: In the env's units.
    actions: np.ndarray
    step: Step


def moves(
    model: Any,
    driver: EnvDriver,
    n_episodes: int,
    deterministic: bool,
    seed: int | None,
    before_step: Callable[[], bool] = lambda: True,
) -> Generator[Move, None, None]:
    """Internal. Every copy plays one episode per round, so that short episodes are not favoured."""
    seed = None if seed is None else check_count("seed", seed, 0)
    venv = driver.venv
    controllers = _controllers(model, driver, deterministic)
    for policy in (controller.policy for controller in controllers):
        if isinstance(policy, MultiAgentAlgorithm) and policy.env is not None and _roots(policy.env) & _roots(venv):
            policy.collector.last_obs = None  # Its episodes end here, so training must not go on from them.
    collector = Collector(controllers, driver)
    with sampling_from(seed):
        for first in range(0, n_episodes, venv.num_envs):
            if seed is not None:
                venv.seed(seed + first)
            collector.reset()
            playing = np.arange(min(venv.num_envs, n_episodes - first))
            while len(playing):
                if not before_step():
                    return
                transition = collector.step()
                yield Move(playing, first + playing, transition.observation, transition.actions, transition.step)
                playing = playing[~transition.step.dones[playing]]


def _roots(venv: VecEnv) -> set[int]:
    """The identities of what holds the worlds' state."""
    held = [getattr(env, "env", env) for env in getattr(venv.unwrapped, "envs", ())]
    return {id(venv.unwrapped), *(id(innermost(env)) for env in held)}


def _controllers(model: Any, driver: EnvDriver, deterministic: bool) -> list[Controller]:
    roster = driver.roster
    if not isinstance(model, Mapping):
        return [Controller(model, roster, roster.agents, deterministic, driver.venv.num_envs)]
    controllers = make_controllers(model, roster, deterministic, driver.venv.num_envs, "model")
    driven = {agent for controller in controllers for agent in controller.agents}
    if idle := [agent for agent in roster.agents if agent not in driven]:
        raise ValueError(f"No model drives {listing(idle)}. Add an entry for them.")
    return controllers
