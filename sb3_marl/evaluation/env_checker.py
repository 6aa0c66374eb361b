"""``check_env`` and its report."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.algorithms import ALGORITHMS
from sb3_marl.envs.batched import BatchedTask
from sb3_marl.envs.contract import StateError
from sb3_marl.envs.driver import EnvDriver
from sb3_marl.envs.forms.detect import one_agent_warning, read_form
from sb3_marl.envs.forms.masks import unread_action_lists
from sb3_marl.envs.forms.unsupported import refuse_foreign_vector_env
from sb3_marl.envs.local import LocalVecEnv
from sb3_marl.envs.make import make_env
from sb3_marl.envs.openspiel import OpenSpielTask
from sb3_marl.envs.vectorize import adapted
from sb3_marl.evaluation.checking_wrapper import CheckingWrapper, Findings, check_spaces
from sb3_marl.networks.grids import find_grids
from sb3_marl.spaces.roster import ACTING, JointObservation, Roster
from sb3_marl.spaces.sets.sizes import MAX_EDGES, MAX_LENGTH, MAX_NODES, picks_of, set_name
from sb3_marl.spaces.tensors import ActionScale
from sb3_marl.training.action_noise import random_actions
from sb3_marl.utils.text import format_table
from sb3_marl.utils.validation import check_count, listing, suggest

_SEED = 0
_EPISODES_TO_SUSPECT_A_LIMIT = 3
_MOST_EPISODES = 10


@dataclass(frozen=True, repr=False)
class EnvReport:
    """The result of ``check_env``. It prints as the env's form and a table, followed by the findings."""

    #: What stops training. Each entry names the cause and the fix.
    errors: list[str]
    #: What trains, but perhaps not on what was meant.
    warnings: list[str]
    #: The names of the algorithms that take this env's spaces.
    algorithms: list[str]
    _summary: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        findings = [f"error: {text}" for text in self.errors] + [f"warning: {text}" for text in self.warnings]
        return "\n".join([*self._summary, "", *(findings or ["No problems found."])]).strip()


def check_env(env: Any, n_steps: int = 1000, verbose: bool = True) -> EnvReport:
    """Check an env against what training needs, by playing it with random actions.

    :param env: anything that an algorithm takes as its env.
    :param n_steps: play this many steps at most; ten episodes are enough.
    :param verbose: print the report.
    """
    n_steps = check_count("n_steps", n_steps)
    findings = Findings()
    summary: list[str] = []
    fitting: list[str] = []
    try:
        env = make_env(env)
        form_name, driver = _open(env, findings)
        summary.append(f"Form: {form_name}\n")
        if driver is not None:
            fitting, lines = _algorithms(driver.roster)
            summary += [*_describe(driver.roster), *_mask_hints(env), *lines]
            try:
                _play(driver, n_steps, findings)
            except StateError as error:
                findings.warn("state", str(error))
                driver.report_state(False)
                _play(driver, n_steps, findings)
    except Exception as error:
        # Training stops at the first of the wrapper's errors, which is on the list already.
        if not findings.refusal_expected:
            if isinstance(error, ValueError):
                findings.error("raised", str(error))
            else:
                findings.error("raised", f"The env raised {error!r}. Step it yourself to see where.")
    report = EnvReport(list(findings.errors.values()), list(findings.warnings.values()), fitting, summary)
    if verbose:
        print(report)
    return report


def _open(env: Any, findings: Findings) -> tuple[str, EnvDriver | None]:
    """The name of the env's form, and its driver unless its spaces are unusable."""
    refuse_foreign_vector_env(env)
    if isinstance(env, VecEnv):
        form_name = _vec_env_form(env)
        venv = env
    else:
        form = read_form(env)
        form_name = form.name
        if not form.solo:
            if not check_spaces(form.parallel_env, findings):
                return form_name, None
            form = form._replace(parallel_env=CheckingWrapper(form.parallel_env, findings))
        venv = LocalVecEnv([partial(adapted, env, form)])
    driver = EnvDriver(venv)
    driver.report_state(True)
    driver.report_waiting(False)
    warning = one_agent_warning(driver.roster)
    if warning:
        findings.warn("one agent", warning)
    _check_sets(driver.roster, getattr(env, "metadata", None) or {}, findings)
    return form_name, driver


def _check_sets(roster: Roster, metadata: Mapping[str, Any], findings: Findings) -> None:
    """Sizes and picks go by the names of the Sequences and Graphs, so a slip there has no effect."""
    names: set[str] = set()
    for block in roster.blocks:
        picks = picks_of(block.observation.space, block.action.space)
        names.update(map(set_name, picks))
        for path, space in block.observation.padding.sets.items():
            if not any(picks.values()) and not {space.size, space.size + 1}.isdisjoint(block.action.categories):
                findings.warn(
                    "pick",
                    f"An action has about as many options as {set_name(path)!r} has items, but does not pick from it. "
                    f"If it should, make it Dict({{'pick_{set_name(path)}': Discrete({space.size})}}).",
                )
    for setting in (MAX_LENGTH, MAX_NODES, MAX_EDGES):
        if names and isinstance(metadata.get(setting), Mapping):
            for key in metadata[setting].keys() - names:
                findings.warn(
                    setting, f"The metadata's {setting} names no Sequence or Graph {key!r}. {suggest(key, names)}"
                )


def _vec_env_form(venv: VecEnv) -> str:
    if isinstance(venv.unwrapped, OpenSpielTask):
        return "an OpenSpiel game, stepped a move at a time"
    if isinstance(venv.unwrapped, BatchedTask):
        return "a batched task with turns" if venv.unwrapped.sb3_marl_roster.has_turns else "a batched task"
    return "a VecEnv"


def _describe(roster: Roster) -> list[str]:
    rows = []
    for block in roster.blocks:
        cells = [block.index, len(block), listing(block.agents), block.observation.space, block.action.space]
        rows.append([_brief(cell) for cell in cells])
    table = format_table(["block", "size", "agents", "observation", "action"], rows)
    state = f"{roster.state_size} numbers" if roster.state_size else "none, or an image"
    return [table, "", f"Global state: {state}"]


def _mask_hints(env: Any) -> list[str]:
    names = unread_action_lists(env)
    if not names:
        return []
    return [f"Not read as action masks: {listing(names)}. To forbid actions, give an 'action_mask' in the info."]


def _brief(cell: object) -> str:
    """A Box prints all of its bounds, over several lines."""
    text = " ".join(str(cell).split())
    if isinstance(cell, gymnasium.spaces.Box) and len(text) > 50:
        return f"Box({cell.low.min():g}, {cell.high.max():g}, {cell.shape}, {cell.dtype})"
    return text if len(text) <= 100 else text[:97] + "..."


def _algorithms(roster: Roster) -> tuple[list[str], list[str]]:
    """The names of the algorithms that fit, and the report's lines about all algorithms."""
    fitting = []
    refusals: dict[str, list[str]] = {}
    for algorithm in ALGORITHMS.values():
        reason = algorithm.unsupported_reason(roster)
        if reason:
            refusals.setdefault(reason, []).append(algorithm.algorithm_name)
        else:
            fitting.append(algorithm.algorithm_name)
    lines = [f"Not {', '.join(names)}: {reason}" for reason, names in refusals.items()]
    return fitting, [f"Algorithms that fit, with {_policy_advice(roster)}: {', '.join(fitting)}", *lines]


def _policy_advice(roster: Roster) -> str:
    layouts = [block.observation for block in roster.blocks]
    if roster.has_sets:
        return "EntityPolicy"
    if any(layout.image_shapes for layout in layouts):
        return "CnnPolicy"
    # A Box with two axes is as often a list of things, such as the nearest cars, where a convolution makes no sense.
    if any(find_grids(layout) for layout in layouts):
        return "MlpPolicy, or CnnPolicy if the Box is a grid of cells"
    return "MlpPolicy"


def _play(driver: EnvDriver, n_steps: int, findings: Findings) -> None:
    roster = driver.roster
    rng = np.random.default_rng(_SEED)
    observation = _check_seeding(driver, findings)
    scale = ActionScale(roster)
    #: Each episode's length, and whether it was truncated.
    endings: list[tuple[int, bool]] = []
    length = 0
    agents_wait = roster.has_turns
    for timestep in range(1, n_steps + 1):
        scaled = random_actions(roster, observation, len(observation[ACTING]), rng)
        acting = observation[ACTING].copy()
        step = driver.step(driver.to_env(scale.to_env(scaled)), timestep)
        goes_on = acting & ~step.terminated & ~step.truncated
        agents_wait = agents_wait or bool((goes_on & ~step.outcome[ACTING]).any())
        observation = driver.read(step.new_obs)
        length += 1
        if step.dones[0]:
            endings.append((length, bool(step.truncated[0].any())))
            length = 0
        if len(endings) == _MOST_EPISODES:
            break
    if not endings:
        findings.warn(
            "endless",
            f"No episode ended within {n_steps} steps. Evaluation waits for an end: if there is none, "
            "truncate all agents after a time limit.",
        )
    elif len(endings) >= _EPISODES_TO_SUSPECT_A_LIMIT and len(set(endings)) == 1:
        length, truncated = endings[0]
        # Many games of turns have a fixed number of moves.
        if length > 1 and not truncated and not agents_wait:
            findings.warn(
                "time limit",
                f"Every episode ended by termination after exactly {length} steps. If that is a time limit that the "
                "agents cannot observe, report it as a truncation, so that values are bootstrapped.",
            )


def _check_seeding(driver: EnvDriver, findings: Findings) -> JointObservation:
    """Reset twice with one seed, and return the second observation."""
    driver.venv.seed(_SEED)
    first = copy.deepcopy(driver.read(driver.reset()))
    driver.venv.seed(_SEED)
    second = driver.read(driver.reset())
    if any(not np.array_equal(first[key], second[key]) for key in first):
        findings.warn(
            "seed",
            "Two resets with the same seed gave different observations, so runs cannot be repeated. "
            "Draw all randomness from a generator that reset(seed=...) seeds.",
        )
    return second
