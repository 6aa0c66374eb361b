"""``check_env`` names each fault with its fix."""

import re

import numpy as np
import pytest
from gymnasium.spaces import Box, Text

from sb3_marl import check_env
from tests.games import LINE, UNIT, Game, team
from tests.helpers import ONE


def test_a_sound_env_gets_a_table_and_its_algorithms(capsys):
    report = check_env("mpe/simple_speaker_listener-v4", 60)
    assert report.errors == report.warnings == []
    assert {"MADDPG", "ITD3"} <= set(report.algorithms)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("'speaker_0'", "(11,)", "Discrete(5)", "14 numbers", "No problems found"))


def test_lists_the_algorithms_that_take_the_actions():
    assert check_env(Game(team("a", action=LINE)), verbose=False).algorithms == ["MAPPO", "IPPO", "HAPPO"]


@pytest.mark.parametrize(
    ("script", "errors"),
    [
        ({"spaces_by_agent": {"a": (Text(3), UNIT), "b": (LINE, Text(3))}}, ["'a' holds Text", "'b' holds Text"]),
        ({"observe": lambda game, agent: {"a": ONE * np.nan, "b": np.ones(2)}[agent]}, ["'a'.*NaN", "'b'.*has shape"]),
        ({"pay": lambda game, agent: {"a": np.inf, "b": "lots"}[agent]}, ["'a'.*is inf", "'b'.*one number"]),
        ({"pay": lambda game, agent: 1 / 0}, ["raised ZeroDivisionError"]),
    ],
)
def test_errors_of_all_agents_are_listed(script, errors):
    report = check_env(Game(**script), verbose=False)
    assert len(report.errors) == len(errors)
    for found, expected in zip(report.errors, errors, strict=True):
        assert re.search(expected, found)


class Silent(Game):
    def step(self, actions):
        observations, _, terminated, _, infos = super().step(actions)
        return observations, {}, terminated, terminated, infos


class Lingering(Game):
    """Agent "a" is reported as ended at step 2, and stays."""

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = super().step(actions)
        return observations, rewards, terminated | {"a": self.t == 2}, truncated, infos


class FragileState(Game):
    def state(self):
        return np.array([1 / (2 - self.t)])


@pytest.mark.parametrize(
    ("game", "warnings"),
    [
        (Game(terminal=True), ["report it as a truncation"]),
        (Game(length=10**6), ["No episode ended within 60 steps"]),
        (Game(observe=lambda game, agent: np.random.rand(1)), ["same seed gave different observations"]),
        (Game(team("a", observed=UNIT), observe=lambda game, agent: ONE * 2), ["outside its Box"]),
        (FragileState(), ["state() at step 2 of an episode raised ZeroDivisionError"]),
        (Lingering(), ["'a' has ended but is still in env.agents, so it may respawn"]),
        (Silent(), ["got no reward", "neither a termination nor a truncation"]),
    ],
)
def test_warnings(game, warnings):
    report = check_env(game, 60, verbose=False)
    assert not report.errors
    assert all(expected in found for found, expected in zip(report.warnings, warnings, strict=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_largest_float_counts_as_no_bound(dtype):
    largest = np.finfo(dtype).max
    anything = Box(-largest, largest, (1,), dtype)
    game = Game(team("a", observed=anything, action=anything), pay=lambda game, agent: game.actions[agent][0] ** 2)
    report = check_env(game, verbose=False)
    assert report.errors == report.warnings == []
    assert 0.5 < np.abs(game.actions_of("a")).max() <= 1
