"""A released file gets the former value of an option that it lacks."""

from pathlib import Path

import sb3_marl
from sb3_marl import MAPPO
from sb3_marl.storage.upgrades import checkpoints as upgrades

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
