"""A model card's ``README.md``: the Hub's metadata, and the text."""

import re
import shlex
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sb3_marl.cards.markdown import code, code_block, table
from sb3_marl.cards.paths import PLACEHOLDER
from sb3_marl.evaluation.evaluate import Evaluation
from sb3_marl.experiments.baselines import RANDOM_NAME
from sb3_marl.experiments.scores import FIRST_SCORING_SEED, plain_returns, roles
from sb3_marl.hub.download import MODEL_FILE
from sb3_marl.utils.yaml_writer import to_yaml
from sb3_marl.version import __version__

FILM_FILE = "replay.gif"
_TASK = "reinforcement-learning"


class CardScores(NamedTuple):
    team: Evaluation
    #: By name: a random team, and the user's rules.
    baselines: dict[str, Evaluation]
    #: Whether the team has played each side in turn, against random agents.
    against_random: bool
    deterministic: bool


@dataclass(frozen=True)
class Card:
    """What a card says. It holds no path of the user's machine."""

    repo_id: str
    license: str | None
    algorithm: str
    #: The ``module.Class`` of a user's subclass.
    subclass: str | None
    n_agents: int
    n_timesteps: int | None
    seed: int | None
    settings: dict[str, Any]
    #: The env of the scores. A model from logs may have none.
    env: str | None
    env_kwargs: dict[str, Any]
    #: The env of training and its arguments, if those are known and were others.
    trained_on: tuple[str, dict[str, Any]] | None
    from_logs: bool
    scores: CardScores | None
    has_film: bool


def readme(card: Card) -> str:
    where = f" on {code(card.env)}" if card.env else ""
    parts = [
        f"---\n{to_yaml(_metadata(card))}---",
        f"# {code(card.algorithm)}{where}",
        _introduction(card),
        *([f"![The team's first episodes]({FILM_FILE})"] if card.has_film else []),
        "## Scores",
        *(_scores(card.scores) if card.scores else ["The team has not been scored in an env."]),
        "## Use it",
        *_usage(card),
        "## Settings",
        code_block("yaml", to_yaml(card.settings)),
    ]
    return "\n\n".join(parts) + "\n"


def hub_name(text: str) -> str:
    """A text as a tag or a repository's name, which take few kinds of character."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:90].strip("-") or "env"


def _metadata(card: Card) -> dict[str, Any]:
    tags = [_TASK, "deep-reinforcement-learning", "multi-agent-reinforcement-learning", hub_name(card.algorithm)]
    metadata: dict[str, Any] = {"library_name": "sb3_marl", "pipeline_tag": _TASK, "tags": tags}
    if card.license:
        metadata["license"] = card.license
    if card.env and card.scores:
        tags.append(hub_name(card.env))
        metrics = [
            {"type": "mean_reward", "name": f"Return per agent ({hub_name(role)})", "value": _rounded(returns.mean())}
            for role, returns in _by_role(card.scores.team).items()
        ]
        dataset = {"name": hub_name(card.env), "type": hub_name(card.env)}
        result = {"task": {"type": _TASK}, "dataset": dataset, "metrics": metrics}
        metadata["model-index"] = [{"name": card.repo_id.partition("/")[2], "results": [result]}]
    return metadata


def _introduction(card: Card) -> str:
    agents = "One agent" if card.n_agents == 1 else f"A team of {card.n_agents} agents"
    training = "trained from logs" if card.from_logs else "trained"
    length = f" for {card.n_timesteps:,} timesteps" if card.n_timesteps else ""
    seed = "" if card.seed is None else f", from seed {card.seed:d}"
    sentences = [f"{agents}, {training} with sb3_marl{length}{seed}."]
    if card.trained_on:
        sentences.append(f"It was trained on {_env_with(*card.trained_on)}.")
    if card.env:
        sentences.append(f"It is shown here on {_env_with(card.env, card.env_kwargs)}.")
    return " ".join(sentences)


def _env_with(env: str, env_kwargs: dict[str, Any]) -> str:
    arguments = ", ".join(code(f"{name}={value!r}") for name, value in env_kwargs.items())
    return f"{code(env)}, with {arguments or 'its default arguments'}"


def _by_role(result: Evaluation) -> dict[str, np.ndarray]:
    """For each role, the mean return of its agents in each episode. A mean over opposed roles would say nothing."""
    returns = plain_returns(result)
    return {role: np.mean([returns[agent] for agent in agents], axis=0) for role, agents in roles(returns).items()}


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")


def _mean_and_spread(values: np.ndarray) -> str:
    return f"{_rounded(values.mean()):g} ± {_rounded(values.std()):g}"


def _scores(scores: CardScores) -> list[str]:
    teams = {"This team": scores.team}
    for name, result in scores.baselines.items():
        teams["A random team" if name == RANDOM_NAME else f"The rule {code(name)}"] = result
    returns = [_by_role(result) for result in teams.values()]
    rows = [[f"Return of {code(role)}", *(_mean_and_spread(own[role]) for own in returns)] for role in returns[0]]
    rows.append(["Episode length", *(_mean_and_spread(result.lengths) for result in teams.values())])
    summaries = [result.summaries() for result in teams.values()]
    for key in summaries[0]:
        sums = [f"{own[key].per_episode:.4g}" if key in own else "" for own in summaries]
        rows.append([f"Mean sum of the info {code(key)}", *sums])
    rates = [result.success_rate for result in teams.values()]
    if rates[0] is not None:
        rows.append(["Success rate", *("" if rate is None else f"{rate:.0%}" for rate in rates)])

    method = [
        f"An entry is the mean ± the standard deviation over {len(scores.team.lengths)} episodes, whose reset seeds "
        f"start at {FIRST_SCORING_SEED}. A return is the undiscounted sum of rewards, averaged over a role's agents.",
        f"The team is that of `{MODEL_FILE}`, from one training run, and it "
        + ("takes its likeliest actions." if scores.deterministic else "samples its actions."),
    ]
    if scores.against_random:
        method.append("The sides are opposed, so it plays each in turn against random agents.")
    elif scores.baselines and len(returns[0]) > 1:
        method.append("Each column's team drives all agents, so a role's partners and opponents differ between them.")
    verdicts = scores.team.verdicts()  # They hold users' keys.
    limits = [code_block("text", "\n".join(verdicts))] if verdicts else []
    return [table(["", *teams], rows), " ".join(method), *limits]


def _usage(card: Card) -> list[str]:
    address = f"hf://{card.repo_id}"
    notes = [
        f"Install sb3_marl {__version__} or later, with its extra `hub`. `{MODEL_FILE}` holds the actors and their "
        "observation statistics, and no critics or stored steps. Loading it runs no code from the file."
    ]
    if card.subclass:
        notes.append(f"Import the class {code(card.subclass)} first.")
    if card.env is None:
        program = f"import sb3_marl\n\nmodel = sb3_marl.load({address!r})\nactions, _ = model.predict(observations)"
        return [" ".join(notes), code_block("python", program)]
    if ":" in card.env:
        notes.append("This env's name imports its author's module, which is not part of this repository.")
    if PLACEHOLDER in repr(card.env_kwargs):
        notes.append(f"`{PLACEHOLDER}` stands for a location on the author's machine: put your own there.")

    env_kwargs = f", env_kwargs={card.env_kwargs!r}" if card.env_kwargs else ""
    program = (
        f"import sb3_marl\n\nmodel = sb3_marl.load({address!r})\n"
        f"env = sb3_marl.make_vec_env({card.env!r}{env_kwargs})\nprint(sb3_marl.evaluate_agents(model, env))"
    )
    command = ["sb3-marl", "eval", address, "--env", card.env]
    if card.env_kwargs:
        command += ["--env-kwargs", *(f"{name}:{value!r}" for name, value in card.env_kwargs.items())]
    if card.subclass:
        command += ["--import", card.subclass.rpartition(".")[0]]
    if card.scores:
        command += ["--episodes", str(len(card.scores.team.lengths)), "--seed", str(FIRST_SCORING_SEED)]
    return [
        " ".join(notes),
        code_block("python", program),
        "To measure the scores again:",
        code_block("sh", shlex.join(command)),
    ]
