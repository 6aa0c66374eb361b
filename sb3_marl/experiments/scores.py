"""How a model is scored, what runs have scored, and the summary over their seeds."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.contests.league import League
from sb3_marl.diagnostics.limits import Limit
from sb3_marl.envs.contract import roster_of
from sb3_marl.envs.make import make_vec_env
from sb3_marl.evaluation.evaluate import Evaluation, copies_for, play
from sb3_marl.experiments.folders import RunFolder
from sb3_marl.experiments.infos import PlainInfos, broken_limits, in_words, info_table
from sb3_marl.experiments.intervals import bootstrap_interval, interquartile_mean
from sb3_marl.experiments.tables import Table
from sb3_marl.players.lineup import RANDOM
from sb3_marl.spaces.groups import role_of
from sb3_marl.spaces.roster import AgentID
from sb3_marl.training.scoring.opposed_sides import OpposedSides, Sides
from sb3_marl.utils.text import printable
from sb3_marl.utils.validation import listing

#: Sweeps and the zoo score the episodes from this reset seed on, which tuning does not see.
FIRST_SCORING_SEED = 10_000
#: Keeps the episodes of evaluations apart from those of the training envs, which start at the run's seed.
EVAL_SEED_OFFSET = 1_000_000

#: It is called before each step of an env, and may raise an exception to end the episodes early.
BeforeStep = Callable[[], bool]


class Scores(NamedTuple):
    """The returns of one run's model, or of a baseline."""

    run: str
    algo: str
    env: str
    variant: str
    seed: int | None
    #: For each agent, its return in each episode.
    returns: dict[str, list[float]]
    infos: PlainInfos = {}

    @classmethod
    def read(cls, folder: RunFolder) -> "Scores":
        arguments = folder.arguments()
        returns = json.loads(folder.scores.read_bytes())
        variant = arguments.get("variant", "")
        infos = json.loads(folder.infos.read_bytes()) if folder.infos.is_file() else {}
        return cls(str(folder.path), arguments["algo"], arguments["env"], variant, arguments["seed"], returns, infos)

    def record(self) -> dict[str, Any]:
        """Its entry in a JSON file."""
        return {name: value for name, value in self._asdict().items() if name != "infos" or value}

    def by_role(self) -> dict[str, float]:
        return {role: float(np.mean([self.returns[a] for a in agents])) for role, agents in roles(self.returns).items()}

    def __str__(self) -> str:
        returns = ", ".join(f"{printable(role)} {score:.2f}" for role, score in self.by_role().items())
        return returns + in_words(self.infos)


def plain_returns(result: Evaluation) -> dict[str, list[float]]:
    return {str(agent): returns.tolist() for agent, returns in result.returns.items()}


def scoring_env(name: str, n_episodes: int, env_kwargs: Mapping[str, Any] | None, n_workers: int = 0) -> VecEnv:
    """An env to play these episodes in. A batched task gets an env for each, up to a limit."""
    return make_vec_env(name, copies_for(name, n_episodes), env_kwargs=env_kwargs, n_workers=n_workers)


def score_model(
    model: object,
    env: VecEnv,
    n_episodes: int,
    seed: int | None,
    deterministic: bool = True,
    sides: Sides | None = None,
    before_step: BeforeStep = lambda: True,
) -> Evaluation:
    """Each agent's returns. In a zero-sum game, the model takes each side in turn against random agents.

    :param deterministic: a league samples its actions anyway, as it has in training.
    :param sides: those of ``sides_of``, if they are known already.
    """
    sides = sides_of(model, env, seed) if sides is None else sides
    if not sides:
        return play(model, env, n_episodes, deterministic, seed, before_step)
    agents = roster_of(env).agents
    if isinstance(model, League):
        deterministic = False
        if set(agents) != set(model.agents):
            raise ValueError(
                f"This env's agents are {listing(agents)}, and the league's {listing(model.agents)}. Build the env as "
                "it was built for training, or use sb3-marl tournament, which can give a league other agents."
            )
    returns: dict[AgentID, np.ndarray] = {}
    lengths = []
    sums: dict[Any, dict[AgentID, np.ndarray]] = {}
    maxima: dict[Any, dict[AgentID, np.ndarray]] = {}
    limits: list[Limit] = []
    for side in sides:
        others = tuple(agent for agent in agents if agent not in side)
        result = play({side: model, others: RANDOM}, env, n_episodes, deterministic, seed, before_step)
        returns |= {agent: result.returns[agent] for agent in side}
        lengths.append(result.lengths)
        limits += result.limits
        for gathered, own in ((sums, result.infos), (maxima, result.info_maxima)):
            for key, by_agent in own.items():
                for agent in filter(by_agent.__contains__, side):
                    gathered.setdefault(key, {})[agent] = by_agent[agent]
    mean_lengths = np.mean(lengths, axis=0).round().astype(int)
    by_agent = {agent: returns[agent] for agent in agents}
    return Evaluation(by_agent, mean_lengths, infos=sums, info_maxima=maxima, limits=limits)


def sides_of(model: object, env: VecEnv, seed: int | None) -> Sides:
    """The sides that a model is scored on one at a time: a league's, or those of a zero-sum game."""
    if seed is not None:
        env.seed(seed)
    return OpposedSides(env).for_model(model)


def roles(agents: Iterable[str]) -> dict[str, list[str]]:
    members: dict[str, list[str]] = {}
    for agent in agents:
        members.setdefault(role_of(agent) or "agent", []).append(agent)
    return members


def summary(runs: Sequence[Scores]) -> Table:
    """A row for each env, algorithm, variant and role. A mean over opposed roles would say nothing."""
    groups: dict[tuple[str, ...], list[float]] = {}
    for run in runs:
        for role, score in run.by_role().items():
            groups.setdefault((run.env, run.algo, run.variant, role), []).append(score)
    rows = []
    for names, scores in sorted(groups.items(), key=lambda group: group[0][0]):
        interval = bootstrap_interval(np.array(scores)).tolist() if len(scores) > 1 else [None, None]
        rows.append([*names, len(scores), float(interquartile_mean(np.array(scores))), *interval])
    note = "iqm is the interquartile mean, over runs, of the return per agent; low and high bound its 95% interval."
    return Table(["env", "algo", "variant", "role", "runs", "iqm", "low", "high"], rows, note)


def info_summary(teams: Sequence[Scores]) -> Table:
    """The env's own numbers for the same groups. Its note names each team that has not kept a limit."""
    table = info_table(((team.env, team.algo or team.run, team.variant), team.infos) for team in teams)
    lines = [f"{printable(team.run)}: {sentence}" for team in teams for sentence in broken_limits(team.infos)]
    has_limits = any(team.infos.get("limits") for team in teams)
    return replace(table, note="\n".join(lines) or ("All limits were kept." if has_limits else ""))
