"""Plays episodes, and scores each agent."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.diagnostics.infos import Successes, as_number
from sb3_marl.diagnostics.limits import Limit
from sb3_marl.diagnostics.numbers import SUMMARY_HEADER, EpisodeNumbers, NumberReader, NumberSummary
from sb3_marl.envs.batched import LazyInfos
from sb3_marl.envs.driver import EnvDriver, Step
from sb3_marl.envs.learned_reward import without_learned_reward
from sb3_marl.envs.make import BATCHED_TASKS, as_vec_env, is_factory
from sb3_marl.players.limits import limits_of
from sb3_marl.players.lineup import load_policies, make_players
from sb3_marl.spaces.roster import AgentID, JointObservation
from sb3_marl.training.collector import Collector
from sb3_marl.training.scoring.eval_envs import warn_if_endless
from sb3_marl.utils.seeds import sampling_from
from sb3_marl.utils.text import format_table
from sb3_marl.utils.validation import check_count

_MOST_COPIES = 100


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of ``evaluate_agents``. It prints as a table."""

    #: For each agent, its undiscounted return in each episode.
    returns: dict[AgentID, np.ndarray]
    #: The number of steps of each episode.
    lengths: np.ndarray
    #: The ``is_success`` of each episode that reported one, such as whether a battle was won.
    successes: np.ndarray = field(default_factory=lambda: np.zeros(0))
    #: By the key of a number in the infos, for each agent that reports it: its sum in each episode, and its largest
    #: value in each episode. Both are 0 in an episode without it.
    infos: dict[Any, dict[AgentID, np.ndarray]] = field(default_factory=dict)
    info_maxima: dict[Any, dict[AgentID, np.ndarray]] = field(default_factory=dict)
    #: Those of the model's ``cost_limits``.
    limits: Sequence[Limit] = ()

    @property
    def mean(self) -> float:
        """The return, averaged over agents and episodes."""
        return float(np.mean(list(self.returns.values())))

    @property
    def success_rate(self) -> float | None:
        """The mean of ``successes``, or None if the env reports none."""
        return float(self.successes.mean()) if len(self.successes) else None

    @property
    def keeps_limits(self) -> bool:
        """Whether the team has kept all of the model's ``cost_limits`` in these episodes."""
        return not self.excess()

    def excess(self) -> float:
        """Internal: the largest share of its bound by which a limit is exceeded, or 0."""
        return max((limit.excess(self.cost_under(limit)) for limit in self.limits), default=0.0)

    def summaries(self) -> dict[Any, NumberSummary]:
        """Internal."""
        return {
            key: NumberSummary.of(np.transpose([*sums.values()]), np.transpose([*self.info_maxima[key].values()]))
            for key, sums in self.infos.items()
        }

    def verdicts(self) -> list[str]:
        """Internal: a sentence for each limit."""
        return [limit.verdict(self.cost_under(limit)) for limit in self.limits]

    def cost_under(self, limit: Limit) -> float:
        """Internal: what the limit bounds, or NaN if none of its agents reports the cost."""
        sums = [own for agent, own in self.infos.get(limit.key, {}).items() if agent in limit.agents]
        return float(np.mean(sums)) if sums else math.nan

    def __repr__(self) -> str:
        lines = [
            format_table(*self._rows()),
            f"{len(self.lengths)} episodes of {self.lengths.mean():.1f} steps on average",
        ]
        if self.success_rate is not None:
            lines.append(f"Success rate: {self.success_rate:.2%}")
        if self.infos:
            rows = [[str(key), *summary.cells()] for key, summary in self.summaries().items()]
            lines += ["", format_table(["info", *SUMMARY_HEADER], rows)]
        return "\n".join(lines + self.verdicts())

    def _rows(self) -> tuple[list[str], list[list[str | float]]]:
        mean_over_agents = np.mean(list(self.returns.values()), axis=0)
        rows: list[list[str | float]] = []
        for name, returns in [*self.returns.items(), ("mean over agents", mean_over_agents)]:
            statistics = [returns.mean(), returns.std(), returns.min(), returns.max()]
            rows.append([str(name), *(float(value) for value in statistics)])
        return ["agent", "return", "std", "min", "max"], rows


def evaluate_agents(
    model: Any, env: Any, n_eval_episodes: int = 10, deterministic: bool = True, seed: int | None = None
) -> Evaluation:
    """Play episodes, and return each agent's returns, with the numbers in its infos.

    :param model: a model, a checkpoint's path, ``"random"``, or a function from ``{agent: observation}`` to
        ``{agent: action}``. ``(model, "player_0")`` lets that agent of the model play.
        For cross-play, a dict of those by agent or pattern: ``{"adversary_*": first, "agent_*": second}``.
    :param env: anything that an algorithm takes as its env.
    :param n_eval_episodes: the number of episodes.
    :param deterministic: take the likeliest discrete actions and not samples.
    :param seed: episode ``i`` starts from ``reset(seed=seed + i)``, and sampled actions repeat.
    """
    with opened(env) as venv:
        return play(model, venv, check_count("n_eval_episodes", n_eval_episodes), deterministic, seed)


def copies_for(env: str, n_episodes: int) -> int:
    """Internal. Our batched tasks play many episodes in the time of one. Other envs may be costly to build."""
    is_batched = env in BATCHED_TASKS or env.startswith(("openspiel/", "jaxmarl/"))
    return min(n_episodes, _MOST_COPIES) if is_batched else 1


@contextmanager
def opened(env: object) -> Iterator[VecEnv]:
    """Internal: ``env`` as a ``VecEnv``, which is closed afterwards if it was built here."""
    venv = as_vec_env(env)
    try:
        yield venv
    finally:
        if isinstance(env, str) or is_factory(env):
            venv.close()


def play(
    model: object,
    venv: VecEnv,
    n_episodes: int,
    deterministic: bool,
    seed: int | None,
    before_step: Callable[[], bool] = lambda: True,
    most_steps: int | None = None,
) -> Evaluation:
    """Internal: ``evaluate_agents`` on a ``VecEnv``.

    :param before_step: returns False to stop early, with the rounds that are complete.
    :param most_steps: an episode that takes more is an error.
    """
    driver = EnvDriver(without_learned_reward(venv))
    returns = np.zeros((n_episodes, len(driver.roster)))
    lengths = np.zeros(n_episodes, int)
    successes = np.full(n_episodes, np.nan)
    running_successes = Successes()
    model = load_policies(model)
    limits = limits_of(model, driver.roster)
    reader = NumberReader(driver.roster, [limit.key for limit in limits])
    numbers = EpisodeNumbers({}, {})
    n_finished = 0
    with closing(moves(model, driver, n_episodes, deterministic, seed, before_step)) as played:
        for move in played:
            returns[move.episodes] += move.step.rewards[move.env_indices]
            lengths[move.episodes] += 1
            numbers.add(reader.read(move.observation, move.step.infos), move.env_indices, move.episodes, n_episodes)
            _note_successes(move, running_successes, successes)
            if most_steps is not None and lengths[move.episodes[0]] > most_steps:
                raise ValueError(f"An episode has not ended after {most_steps:,} steps. Give the env a time limit.")
            round_is_over = move.step.dones[move.env_indices].all()
            if round_is_over:
                n_finished = min(n_finished + venv.num_envs, n_episodes)
    by_agent = {agent: returns[:n_finished, index].copy() for agent, index in driver.roster.index.items()}
    successes = successes[:n_finished]
    sums, maxima = numbers.by_agent(driver.roster.agents, n_finished)
    return Evaluation(by_agent, lengths[:n_finished], successes[~np.isnan(successes)], sums, maxima, limits)


def _note_successes(move: "Move", running: Successes, successes: np.ndarray) -> None:
    """Write the verdicts on the episodes that this move has ended into ``successes``."""
    infos = move.step.infos
    if not isinstance(infos, LazyInfos):  # A batched task's agents have no infos of their own.
        for env_index in move.env_indices.tolist():
            running.add(env_index, infos[env_index])
    ended = move.step.dones[move.env_indices]
    for env_index, episode in zip(move.env_indices[ended].tolist(), move.episodes[ended].tolist(), strict=True):
        success = as_number(running.end_episode(env_index, infos[env_index]))
        if success is not None:
            successes[episode] = success


class Move(NamedTuple):
    """Internal: one step of all env copies."""

    #: The env copies whose episodes count, and the numbers of those episodes.
    env_indices: np.ndarray
    episodes: np.ndarray
    observation: JointObservation
    #: In the env's units.
    actions: np.ndarray
    step: Step


def moves(
    model: object,
    driver: EnvDriver,
    n_episodes: int,
    deterministic: bool,
    seed: int | None,
    before_step: Callable[[], bool] = lambda: True,
) -> Generator[Move, None, None]:
    """Internal: the steps of these episodes. Each env plays one per round, so short episodes are not favoured."""
    seed = None if seed is None else check_count("seed", seed, 0)
    venv = driver.venv
    players = make_players(model, driver.roster, deterministic, venv.num_envs)
    driver.report_waiting(any(player.policy.hears_others for player in players))
    collector = Collector(players, driver)
    with sampling_from(seed):
        for first in range(0, n_episodes, venv.num_envs):
            if seed is not None:
                venv.seed(seed + first)
            collector.reset()
            playing = np.arange(min(venv.num_envs, n_episodes - first))
            n_steps = 0
            while len(playing):
                warn_if_endless(n_steps)
                n_steps += 1
                if not before_step():
                    return
                transition = collector.step()
                yield Move(playing, first + playing, transition.observation, transition.actions, transition.step)
                playing = playing[~transition.step.dones[playing]]
    driver.report_waiting(True)  # The user's own loop may be next, with a team that hears waiting agents.
