"""A released file gets the former value of an option that it lacks."""

from pathlib import Path

import pytest

import sb3_marl
from sb3_marl import MAPPO
from sb3_marl.storage.upgrades import checkpoints as upgrades
from tests.storage.released_subclass import Counting, game

FIXTURES = Path(__file__).parent / "fixtures" / "v1"


def test_only_options_that_the_file_lacks_and_the_class_takes_are_filled_in(monkeypatch):
    former_settings = {"value_stats_decay": 0.5, "gamma": 0.125, "tau": 0.5}
    monkeypatch.setattr(upgrades, "FORMER_SETTINGS", upgrades.FORMER_SETTINGS | former_settings)
    model = sb3_marl.load(FIXTURES / "mappo.zip")
    assert model.value_stats_decay == 0.5
    assert model.gamma != 0.125
    assert MAPPO.load(FIXTURES / "mappo.zip", value_stats_decay=0.75).value_stats_decay == 0.75


def test_policy_options_are_filled_in_alike(monkeypatch):
    monkeypatch.setattr(upgrades, "FORMER_POLICY_KWARGS", {"lacked": 1, "saved": 2, "foreign": 3})
    settings = upgrades.upgraded({"policy_kwargs": {"saved": 0}}, [], ["lacked", "saved"])
    assert settings == {"policy_kwargs": {"lacked": 1, "saved": 0}}


def test_a_released_subclass_keeps_its_attributes_and_bootstraps_its_full_rollout():
    """It was saved between its rollout's last step and the update, when every value was 0."""
    model = sb3_marl.load(FIXTURES / "subclass.zip", game())
    assert (type(model), model.start, model.count) == (Counting, 3, 7)
    model.policy.value_moments.shift.fill_(8.0)
    model.learn(0, reset_num_timesteps=False)
    # Two rewards of 1, and then a value of 8, with gamma = 0.5 and lambda = 1.
    assert sorted(model.seen_returns) == pytest.approx([1 + 0.5 + 0.25 * 8, 1 + 0.5 * 8])
